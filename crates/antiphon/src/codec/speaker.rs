//! From a recording to a vector for its voice.

use std::path::Path;

use antiphon_models::SpeakerEncoder;
use antiphon_weights::Checkpoint;

use super::runner::{Runner, exact_by_default};
use crate::{DeviceInfo, Engine, Error};

/// The speaker encoder of a Qwen3-TTS Base model.
pub(crate) struct Speaker {
    model: SpeakerEncoder,
    runner: Runner,
}

impl Speaker {
    pub fn load(engine: &Engine, device: &DeviceInfo, folder: &Path, checkpoint: &Checkpoint) -> Result<Self, Error> {
        let model = SpeakerEncoder::describe(folder, checkpoint)?;
        let runner = Runner::load(engine, device, (&model.graph, model.program), exact_by_default(engine.precision))?;
        Ok(Self { model, runner })
    }

    /// `samples` are at 24 kHz. They pass through the model all at once, so memory grows with their length.
    pub fn embed(&mut self, samples: &[f32]) -> Result<Vec<f32>, Error> {
        if samples.len() < self.model.least_samples {
            let least = (1000 * self.model.least_samples).div_ceil(self.model.rate as usize);
            return Err(Error::Audio(format!("a sample of a voice must last at least {least} ms")));
        }
        let features = self.model.features(samples);
        self.runner.reset(0);
        Ok(self.runner.run([(0, features.len() / self.model.bins)], &features)?.values[0].clone())
    }
}
