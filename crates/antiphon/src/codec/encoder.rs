//! From samples to codes.

use std::time::Duration;

use antiphon_models::CodecModel;
use antiphon_weights::Checkpoint;

use super::{
    Codes,
    runner::{Runner, exact_by_default},
};
use crate::{Audio, DeviceInfo, Engine, Error, Precision};

/// Turns a stream of samples into codes. However the stream is cut up, the codes are the same but for near-ties.
pub struct Encoder {
    runner: Runner,
    codebooks: usize,
    frame_samples: usize,
    rate: u32,
    /// Samples that have not been encoded yet.
    pending: Vec<f32>,
}

/// A whole recording as codes.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Encoded {
    /// Its codes.
    pub codes: Codes,
    /// One line for each kind of damage in the recording.
    pub warnings: Vec<String>,
}

impl Encoder {
    pub(crate) fn load(
        engine: &Engine,
        device: &DeviceInfo,
        model: &CodecModel,
        checkpoint: &Checkpoint,
        codebooks: usize,
    ) -> Result<Self, Error> {
        if !(1..=model.codebooks).contains(&codebooks) {
            return Err(Error::Options(format!("this codec has 1 to {} codebooks, not {codebooks}", model.codebooks)));
        }
        let coder = model.encoder(checkpoint, codebooks)?;
        let runner = Runner::load(engine, device, (&coder.graph, coder.program), exact_by_default(engine.precision))?;
        Ok(Self { runner, codebooks, frame_samples: coder.frame_samples, rate: coder.rate, pending: Vec::new() })
    }

    /// Takes any number of mono samples at the codec's rate, and appends the codes of each frame that they complete.
    pub fn push(&mut self, samples: &[f32], codes: &mut Vec<u32>) -> Result<(), Error> {
        if !samples.iter().all(|sample| sample.is_finite()) {
            return Err(Error::Audio("a sample is NaN or infinite".into()));
        }
        self.feed(samples, codes)?;
        self.encode_pending(codes)
    }

    /// Fills any partial last frame with silence and appends its codes. The next samples start a new stream.
    pub fn finish(&mut self, codes: &mut Vec<u32>) -> Result<(), Error> {
        self.pending.resize(self.pending.len().next_multiple_of(self.frame_samples), 0.0);
        let result = self.encode_pending(codes);
        self.reset();
        result
    }

    /// Drops the stream, so that the next samples start a new one.
    pub fn reset(&mut self) {
        self.pending.clear();
        self.runner.reset(0);
    }

    /// Encodes a whole recording, as a new stream. Only its codes take memory in proportion to its length.
    pub fn encode(&mut self, audio: Audio) -> Result<Encoded, Error> {
        self.reset();
        let (mut reader, mut codes) = (audio.open_at(self.rate)?, Vec::new());
        while let Some(block) = reader.read().inspect_err(|_| self.reset())? {
            self.feed(block, &mut codes)?;
        }
        self.finish(&mut codes)?;
        Ok(Encoded { codes: Codes::new(codes, self.codebooks)?, warnings: reader.warnings().into() })
    }

    /// The format of its weights. [`Precision::Auto`] means f32 here, since rounding changes codes.
    pub fn precision(&self) -> Precision {
        self.runner.precision
    }

    /// The time that its model has run for.
    pub fn elapsed(&self) -> Duration {
        self.runner.elapsed()
    }

    /// Adds to the pending samples, and encodes them whenever they fill a call.
    fn feed(&mut self, mut samples: &[f32], codes: &mut Vec<u32>) -> Result<(), Error> {
        let full = self.runner.most_frames * self.frame_samples;
        while let Some(now) = samples.split_off(..full - self.pending.len()) {
            self.pending.extend_from_slice(now);
            self.encode_pending(codes)?;
        }
        self.pending.extend_from_slice(samples);
        Ok(())
    }

    fn encode_pending(&mut self, codes: &mut Vec<u32>) -> Result<(), Error> {
        let frames = self.pending.len() / self.frame_samples;
        let samples = self.pending.drain(..frames * self.frame_samples);
        if frames > 0 {
            let by_codebook = &self.runner.run([(0, samples.len())], samples.as_slice())?.values;
            codes.extend((0..frames).flat_map(|frame| by_codebook.iter().map(move |codes| codes[frame] as u32)));
        }
        Ok(())
    }
}
