//! Settings that apply to every model, and the way to load one.

use std::{
    num::NonZero,
    path::{Path, PathBuf},
    sync::Arc,
};

use antiphon_hub::Hub;
use antiphon_models::Family;
use antiphon_text::Vocabulary;
use antiphon_weights::Checkpoint;

use crate::{
    ChatModel, Device, DeviceInfo, Download, Error, Job, ModelInfo, Precision, Transcriber,
    catalog::{self, Need},
};

/// The most threads that an [`Engine`] accepts.
pub const MAX_THREADS: usize = 1024;
/// Beyond this, handing out a small model's steps costs more than further threads gain.
const DEFAULT_THREADS: usize = 16;

/// Where and how models run. The default chooses everything itself.
///
/// A model is named by an [alias](crate::KNOWN_MODELS), a Hub id (`owner/name` or `owner/name@revision`, with `:Q4_K_M`
/// or the like for a GGUF file), a folder or a GGUF file. Downloads go to the standard Hugging Face cache and follow
/// its environment variables.
#[derive(Clone)]
pub struct Engine {
    pub(crate) device: Device,
    pub(crate) precision: Precision,
    pub(crate) threads: usize,
    pub(crate) memory_budget: Option<u64>,
    pub(crate) context: Option<usize>,
    pub(crate) random_weights: bool,
    hub: Hub,
    on_download: Arc<dyn Fn(Download) + Send + Sync>,
}

impl Default for Engine {
    fn default() -> Self {
        Self {
            device: Device::Auto,
            precision: Precision::Auto,
            threads: std::thread::available_parallelism().map_or(1, NonZero::get).min(DEFAULT_THREADS),
            memory_budget: None,
            context: None,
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

    /// Keeps a language model within this much memory: the process's on a CPU, and the device's on a GPU. Experts that
    /// do not fit are read from the file as they are needed. The default is the memory that is free.
    pub fn memory_budget(self, bytes: u64) -> Self {
        Self { memory_budget: Some(bytes), ..self }
    }

    /// Limits a language model's prompt and reply to this many tokens. The default is the model's own limit, or as
    /// many as fit in memory. Memory is taken only as the context fills.
    pub fn context(self, tokens: usize) -> Self {
        Self { context: Some(tokens), ..self }
    }

    /// For benchmarks: makes up the weights, so that a model needs only its configs. Its output means nothing. A
    /// GGUF file keeps its own.
    pub fn random_weights(self, random_weights: bool) -> Self {
        Self { random_weights, ..self }
    }

    /// Calls `report` as files download.
    pub fn on_download(self, report: impl Fn(Download) + Send + Sync + 'static) -> Self {
        Self { on_download: Arc::new(report), ..self }
    }

    /// Loads a speech-to-text model, downloading it first if need be.
    pub fn transcriber(&self, model: &str) -> Result<Transcriber, Error> {
        let (device, folder) = self.prepare(model, Job::Transcribe)?;
        let family = Family::of(&folder)?;
        let recognizer = family.recognizer(&folder, &self.checkpoint(&folder)?)?;
        let vocabulary = if self.random_weights { Vocabulary::default() } else { Vocabulary::read(&folder)? };
        Transcriber::new(recognizer, vocabulary, device, self.precision, self.threads)
    }

    /// Loads a language model, downloading it first if need be.
    pub fn chat_model(&self, model: &str) -> Result<ChatModel, Error> {
        let (device, path) = self.prepare(model, Job::Chat)?;
        ChatModel::load(self, &path, &self.checkpoint(&path)?, device)
    }

    /// Downloads the newest revision of a model, and returns its folder or GGUF file.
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

    /// The device and the model's files. The checks come first, so that a mistake costs no large download.
    pub(crate) fn prepare(&self, model: &str, job: Job) -> Result<(DeviceInfo, PathBuf), Error> {
        let (device, path) = (self.find_device()?, self.locate(model, Need::Configs)?);
        catalog::check_job(&path, job)?;
        Ok((device, if self.random_weights { path } else { self.locate(model, Need::Everything)? }))
    }

    pub(crate) fn find_device(&self) -> Result<DeviceInfo, Error> {
        if !(1..=MAX_THREADS).contains(&self.threads) {
            return Err(Error::Options(format!("threads must be from 1 to {MAX_THREADS}, not {}", self.threads)));
        }
        self.device.find()
    }

    /// The weights in a folder or file, or random ones in place of a folder's.
    pub(crate) fn checkpoint(&self, path: &Path) -> Result<Checkpoint, Error> {
        Ok(if self.random_weights && path.is_dir() { Checkpoint::random(0) } else { Checkpoint::open(path)? })
    }

    pub(crate) fn locate_adapter(&self, adapter: &str) -> Result<PathBuf, Error> {
        catalog::locate_adapter(&self.hub, adapter, &*self.on_download)
    }

    pub(crate) fn locate(&self, model: &str, need: Need) -> Result<PathBuf, Error> {
        catalog::locate(&self.hub, model, need, &*self.on_download)
    }
}
