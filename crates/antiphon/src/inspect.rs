//! What is in a model's folder.

use std::path::PathBuf;

use antiphon_models::Family;
use antiphon_weights::Checkpoint;

use crate::{Error, transcribe::language_codes};

/// A model whose tensors match its config.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct ModelInfo {
    /// Where its files are.
    pub folder: PathBuf,
    /// Its architecture: `whisper` or `moonshine`.
    pub family: &'static str,
    /// The codes that [`TranscribeOptions::language`](crate::TranscribeOptions::language) accepts.
    pub languages: Vec<String>,
    /// Whether it can translate into English.
    pub translates: bool,
    /// Everything in its checkpoint, by name.
    pub tensors: Vec<TensorInfo>,
}

/// One stored tensor.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct TensorInfo {
    /// Its name in the checkpoint.
    pub name: String,
    /// Its dimensions, outermost first.
    pub shape: Vec<usize>,
    /// Its stored type, such as `F32`.
    pub dtype: String,
    /// Whether the model reads it.
    pub used: bool,
}

impl ModelInfo {
    pub(crate) fn read(folder: PathBuf) -> Result<Self, Error> {
        let (family, checkpoint) = (Family::of(&folder)?, Checkpoint::open(&folder)?);
        let model = family.recognizer(&folder, &checkpoint)?;
        let used = checkpoint.requested();
        let tensors = checkpoint.entries().iter().map(|(name, entry)| TensorInfo {
            name: name.clone(),
            shape: entry.shape.clone(),
            dtype: entry.dtype.clone(),
            used: used.contains_key(name),
        });
        Ok(Self {
            folder,
            family: family.name(),
            languages: language_codes(&model).into_iter().map(String::from).collect(),
            translates: model.prompts.is_some_and(|prompts| prompts.translate.is_some()),
            tensors: tensors.collect(),
        })
    }
}
