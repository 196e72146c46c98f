use std::fs::File;
use std::io::{Cursor, Read};
use std::path::Path;

use crate::Error;
use crate::decode::{Block, Decoder, Source};
use crate::downmix::Downmix;
use crate::resample::{Resampler, check_rate};
use crate::warnings::{Damage, Warnings};

/// Samples beyond this are damage. It is far above 1 because some programs write floats on the 16-bit scale.
const LARGEST_SAMPLE: f32 = 65_536.0;
/// Samples taken from memory at a time.
const MEMORY_BLOCK: usize = 1 << 14;

/// Decodes audio, block by block, to finite mono samples at the rate asked for.
///
/// The format is told from the bytes, never from a name. Encoder delay is removed and lost stretches become silence,
/// so sample `n` lies `n / rate` seconds into the file.
pub struct AudioReader {
    /// `None` after the end or an error.
    input: Option<Input>,
    rate: u32,
    duration_hint: Option<f64>,
    block: Block,
    downmix: Downmix,
    /// Made for the first block, and again whenever a chained stream changes its rate.
    resampler: Option<Resampler>,
    output: Vec<f32>,
    warnings: Warnings,
}

enum Input {
    Encoded(Box<Decoder>),
    Samples { rest: std::vec::IntoIter<f32>, rate: u32 },
}

impl AudioReader {
    /// Reads a file, a FIFO or a device such as `/dev/stdin`.
    pub fn open(path: &Path, rate: u32) -> Result<Self, Error> {
        let file = File::open(path)?;
        if file.metadata()?.is_file() {
            Self::decode(Source::seekable(file)?, rate)
        } else {
            Self::from_reader(file, rate)
        }
    }

    /// Reads a pipe. MP4 and CAF may keep their index last, so they are first copied to a temporary file.
    pub fn from_reader(reader: impl Read + Send + 'static, rate: u32) -> Result<Self, Error> {
        Self::decode(Source::piped(reader)?, rate)
    }

    /// Reads an encoded file that is already in memory.
    pub fn from_bytes(bytes: Vec<u8>, rate: u32) -> Result<Self, Error> {
        Self::decode(Source::seekable(Cursor::new(bytes))?, rate)
    }

    /// Reads samples that are already decoded, at `from_rate` Hz.
    pub fn from_samples(mono: Vec<f32>, from_rate: u32, rate: u32) -> Result<Self, Error> {
        check_rate(from_rate)?;
        let duration = mono.len() as f64 / f64::from(from_rate);
        Self::new(Input::Samples { rest: mono.into_iter(), rate: from_rate }, Some(duration), rate)
    }

    fn decode(source: Source, rate: u32) -> Result<Self, Error> {
        let decoder = Decoder::new(source)?;
        let duration = decoder.duration_hint();
        Self::new(Input::Encoded(Box::new(decoder)), duration, rate)
    }

    fn new(input: Input, duration_hint: Option<f64>, rate: u32) -> Result<Self, Error> {
        check_rate(rate)?;
        Ok(Self {
            input: Some(input),
            rate,
            duration_hint,
            block: Block::default(),
            downmix: Downmix::default(),
            resampler: None,
            output: Vec::new(),
            warnings: Warnings::default(),
        })
    }

    /// The next block, which is never empty, or `None` at the end and after an error.
    pub fn read(&mut self) -> Result<Option<&[f32]>, Error> {
        self.output.clear();
        while self.output.is_empty() {
            let Some(mut input) = self.input.take() else { return Ok(None) };
            if input.next(&mut self.block, &mut self.warnings)? {
                self.convert_block()?;
                self.input = Some(input);
            } else {
                self.finish_resampling();
            }
        }
        Ok(Some(&self.output))
    }

    /// The length in seconds that the header claims. It may be wrong: use it only to show progress.
    pub fn duration_hint(&self) -> Option<f64> {
        self.duration_hint
    }

    /// One line for each kind of damage met so far.
    pub fn warnings(&self) -> &[String] {
        self.warnings.messages()
    }

    fn convert_block(&mut self) -> Result<(), Error> {
        let mut any_bad = false;
        for channel in &mut self.block.channels {
            for sample in channel {
                let good = sample.abs() <= LARGEST_SAMPLE;
                any_bad |= !good;
                *sample = if good { *sample } else { 0.0 };
            }
        }
        if any_bad {
            self.warnings.note(Damage::BadSamples, || "NaN, infinite or huge samples were replaced by silence".into());
        }
        if self.resampler.as_ref().is_some_and(|resampler| resampler.input_rate() != self.block.rate) {
            self.finish_resampling();
        }
        let resampler = match &mut self.resampler {
            Some(resampler) => resampler,
            none => none.insert(Resampler::new(self.block.rate, self.rate)?),
        };
        resampler.push(self.downmix.mix(&mut self.block.channels, self.block.rate), &mut self.output);
        Ok(())
    }

    fn finish_resampling(&mut self) {
        if let Some(resampler) = self.resampler.take() {
            resampler.finish(&mut self.output);
        }
    }
}

impl Input {
    /// Fills `block`; false at the end.
    fn next(&mut self, block: &mut Block, warnings: &mut Warnings) -> Result<bool, Error> {
        match self {
            Self::Encoded(decoder) => decoder.next(block, warnings),
            Self::Samples { rest, rate } => {
                *block = Block { rate: *rate, channels: vec![rest.take(MEMORY_BLOCK).collect()] };
                Ok(block.frames() > 0)
            }
        }
    }
}
