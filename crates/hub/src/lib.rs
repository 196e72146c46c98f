//! Fetches model files from Hugging Face into the cache that Python's `huggingface_hub` uses.
//!
//! ```no_run
//! let repo = antiphon_hub::Hub::from_env().repo("openai/whisper-tiny")?;
//! let weights = repo.get("model.safetensors", &mut |p| eprint!("\r{}: {} of {}", p.file, p.done, p.total))?;
//! # Ok::<(), antiphon_hub::Error>(())
//! ```
//!
//! The cache is trusted: a file that it holds, or records as absent, costs no request. A model therefore stays at the
//! commit it was first fetched from until [`Repo::refresh`] moves it.

mod cache;
mod download;
mod error;
mod http;
mod names;
mod remote;
mod repo;
mod settings;

use std::path::Path;
use std::sync::Arc;

pub use error::Error;
pub use repo::Repo;
pub use settings::Settings;

/// How far a download has come.
#[derive(Clone, Copy, Debug)]
pub struct Progress<'a> {
    /// The file's name in its repository.
    pub file: &'a str,
    /// Bytes on disk. Starts above zero on a resume, and falls if the download has to start over.
    pub done: u64,
    /// The file's size in bytes.
    pub total: u64,
}

/// A server and the local cache of its files. Clones share their connections.
#[derive(Clone, Debug)]
pub struct Hub {
    client: Arc<http::Client>,
}

impl Hub {
    /// A hub with [`Settings::from_env`].
    pub fn from_env() -> Hub {
        Hub::new(Settings::from_env())
    }

    /// A hub with the given settings. Certificates are not loaded until the first request.
    pub fn new(settings: Settings) -> Hub {
        Hub { client: Arc::new(http::Client::new(settings)) }
    }

    /// The folder that holds the cache. It may not exist yet.
    pub fn cache_dir(&self) -> &Path {
        &self.client.settings.cache_dir
    }

    /// Opens `owner/name` or `owner/name@revision` (a branch, a tag or a full commit hash), without any request.
    pub fn repo(&self, id: &str) -> Result<Repo, Error> {
        Ok(Repo::open(self.client.clone(), id.parse()?))
    }
}
