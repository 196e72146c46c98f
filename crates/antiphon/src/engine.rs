//! Settings that apply to every model, and the way to load one.

use std::{num::NonZero, path::PathBuf, sync::Arc};

use antiphon_hub::Hub;
use antiphon_models::{Family, Vocabulary};
use antiphon_weights::Checkpoint;

use crate::{
    Device, Download, Error, ModelInfo, Precision, Transcriber,
    catalog::{self, Need},
};

/// The most threads that an [`Engine`] accepts.
pub const MAX_THREADS: usize = 1024;
/// Beyond this, handing out a small model's steps costs more than further threads gain.
const DEFAULT_THREADS: usize = 16;

/// Where and how models run. The default chooses everything itself.
///
/// A model is named by an [alias](crate::KNOWN_MODELS), a Hub id (`owner/name` or `owner/name@revision`) or a
/// folder. Downloads go to the standard Hugging Face cache and follow its environment variables.
#[derive(Clone)]
pub struct Engine {
    device: Device,
    precision: Precision,
    threads: usize,
    random_weights: bool,
    hub: Hub,
    on_download: Arc<dyn Fn(Download) + Send + Sync>,
}

impl Default for Engine {
    fn default() -> Self {
        Self {
            device: Device::Auto,
            precision: Precision::Auto,
            threads: std::thread::available_parallelism().map_or(1, NonZero::get).min(DEFAULT_THREADS),
            random_weights: false,
            hub: Hub::from_env(),
            on_download: Arc::new(|_| {}),
        }
    }
}

impl Engine {
    /// Runs models on `device`. Loading fails if there is none.
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// Holds weights in `precision`.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Computes on this many CPU threads, from 1 to [`MAX_THREADS`]. The default is one per core, up to 16.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// For benchmarks: makes up the weights, so that a model needs only its configs. Its output means nothing.
    pub fn random_weights(self, random_weights: bool) -> Self {
        Self { random_weights, ..self }
    }

    /// Calls `report` as files download.
    pub fn on_download(self, report: impl Fn(Download) + Send + Sync + 'static) -> Self {
        Self { on_download: Arc::new(report), ..self }
    }

    /// Loads a speech-to-text model, downloading it first if need be.
    pub fn transcriber(&self, model: &str) -> Result<Transcriber, Error> {
        if !(1..=MAX_THREADS).contains(&self.threads) {
            return Err(Error::Options(format!("threads must be from 1 to {MAX_THREADS}, not {}", self.threads)));
        }
        let device = self.device.find()?;
        let folder = self.locate(model, if self.random_weights { Need::Configs } else { Need::Everything })?;
        let family = Family::of(&folder)?;
        let checkpoint = if self.random_weights { Checkpoint::random(0) } else { Checkpoint::open(&folder)? };
        let recognizer = family.recognizer(&folder, &checkpoint)?;
        let vocabulary = if self.random_weights { Vocabulary::default() } else { Vocabulary::read(&folder)? };
        Transcriber::new(recognizer, vocabulary, device, self.precision, self.threads)
    }

    /// Downloads the newest revision of a model, and returns its folder.
    pub fn pull(&self, model: &str) -> Result<PathBuf, Error> {
        self.locate(model, Need::Newest)
    }

    /// Whether a model's weights are on this machine.
    pub fn is_downloaded(&self, model: &str) -> bool {
        catalog::is_downloaded(&self.hub, model)
    }

    /// Describes a model and checks its tensors against its config, downloading it first if need be.
    pub fn inspect(&self, model: &str) -> Result<ModelInfo, Error> {
        ModelInfo::read(self.locate(model, Need::Everything)?)
    }

    fn locate(&self, model: &str, need: Need) -> Result<PathBuf, Error> {
        catalog::locate(&self.hub, model, need, &*self.on_download)
    }
}
