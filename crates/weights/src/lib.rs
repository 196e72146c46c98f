//! Checkpoints: named tensors, read from memory-mapped safetensors or GGUF files, or derived from a seed.
//!
//! Opening a checkpoint reads only its headers. A backend converts each [`Tensor`] to its own layout a few rows at
//! a time, so a model is never held in memory twice.

mod block;
mod checkpoint;
mod encoding;
mod gguf;
mod mapped;
mod seeded;
mod tensor;

use std::path::{Path, PathBuf};

pub use block::{BLOCK, Block, Coding};
pub use checkpoint::{Checkpoint, Entry, INDEX_FILE, SINGLE_FILE, is_index, shard_names, weight_files};
pub use gguf::{Metadata, gguf_parts, split_gguf_name};
pub use tensor::Tensor;

/// Why a checkpoint, or one tensor of it, cannot be used.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Error {
    #[error("cannot read {path}: {cause}")]
    Io { path: PathBuf, cause: std::io::Error },
    #[error("{path} is damaged ({cause}); download or copy it again")]
    Damaged { path: PathBuf, cause: String },
    #[error("cannot use {path}: {cause}")]
    Unusable { path: PathBuf, cause: String },
    #[error("{path} does not describe a supported model: {cause}")]
    Json { path: PathBuf, cause: serde_json::Error },
    #[error("{0} has no {SINGLE_FILE} or {INDEX_FILE}; only safetensors and GGUF files are supported")]
    NoWeights(PathBuf),
    #[error("the checkpoint has no tensor {0}; its weights and config do not belong together")]
    Missing(String),
    #[error("tensor {name} has shape {found:?}, but the config implies {expected:?}")]
    Shape { name: String, found: Vec<usize>, expected: Vec<usize> },
    #[error("tensor {name} is stored as {dtype}; the supported types are {:?}", encoding::Encoding::ALL)]
    Dtype { name: String, dtype: String },
}

/// Parses one of a model's JSON files.
pub fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T, Error> {
    let text = std::fs::read_to_string(path).map_err(|cause| Error::Io { path: path.into(), cause })?;
    serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|cause| Error::Json { path: path.into(), cause })
}
