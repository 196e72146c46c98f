//! Encoded audio to a file or a pipe.

use std::{
    fs::File,
    io::{self, Seek, Write},
    path::{Path, PathBuf},
};

use crate::{
    AudioFormat,
    encode::Encoder,
    file::{is_special, replace_file, scratch_beside},
    resample::Resampler,
};

/// Encodes mono samples as they come, in constant memory.
pub struct AudioWriter {
    target: Target,
    resampler: Resampler,
    encoder: Box<dyn Encoder>,
    /// Encoded, and not yet written.
    bytes: Vec<u8>,
}

enum Target {
    Pipe(Box<dyn Write + Send>),
    File { scratch: File, path: PathBuf },
}

impl AudioWriter {
    /// Writes samples of `rate` Hz to a file, which is not touched until [`finish`](Self::finish). A FIFO or a device
    /// is written as a [`pipe`](Self::pipe).
    pub fn create(path: &Path, format: AudioFormat, rate: u32) -> io::Result<Self> {
        if is_special(path) {
            Self::pipe(File::create(path)?, format, rate)
        } else {
            Self::new(Target::File { scratch: scratch_beside(path)?, path: path.into() }, format, rate)
        }
    }

    /// Writes and flushes each block at once. The header cannot give the length, so MP3 keeps its padding.
    pub fn pipe(pipe: impl Write + Send + 'static, format: AudioFormat, rate: u32) -> io::Result<Self> {
        Self::new(Target::Pipe(Box::new(pipe)), format, rate)
    }

    fn new(target: Target, format: AudioFormat, rate: u32) -> io::Result<Self> {
        let (stored_rate, mut bytes) = (format.stored_rate(rate), Vec::new());
        let resampler = Resampler::new(rate, stored_rate).map_err(io::Error::other)?;
        Ok(Self { target, resampler, encoder: format.encoder(stored_rate, &mut bytes)?, bytes })
    }

    /// Adds samples. Those beyond -1 and 1 are clipped.
    pub fn write(&mut self, samples: &[f32]) -> io::Result<()> {
        let mut resampled = Vec::new();
        self.resampler.push(samples, &mut resampled);
        self.encoder.push(&to_16_bits(&resampled), &mut self.bytes)?;
        self.target.take(&mut self.bytes)
    }

    /// Ends the stream, and puts a file in its place.
    pub fn finish(self) -> io::Result<()> {
        let (Self { mut target, resampler, mut encoder, mut bytes }, mut rest) = (self, Vec::new());
        resampler.finish(&mut rest);
        encoder.push(&to_16_bits(&rest), &mut bytes)?;
        let header = encoder.finish(&mut bytes)?;
        target.take(&mut bytes)?;
        let Target::File { mut scratch, path } = target else { return Ok(()) };
        scratch.rewind()?;
        scratch.write_all(&header)?;
        scratch.rewind()?;
        replace_file(&path, scratch)
    }
}

impl Target {
    fn take(&mut self, bytes: &mut Vec<u8>) -> io::Result<()> {
        let stream: &mut dyn Write = match self {
            Self::Pipe(pipe) => pipe,
            Self::File { scratch, .. } => scratch,
        };
        stream.write_all(&std::mem::take(bytes))?;
        stream.flush()
    }
}

/// The cast saturates, and makes NaN silent.
pub(crate) fn to_16_bits(samples: &[f32]) -> Vec<i16> {
    samples.iter().map(|sample| (sample * 32_768.0).round() as i16).collect()
}
