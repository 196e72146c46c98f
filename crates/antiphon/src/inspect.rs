//! What is in a model's files.

use std::path::PathBuf;

use antiphon_models::{Family, LanguageModel};
use antiphon_weights::Checkpoint;

use crate::{Error, catalog::Job, transcribe::language_codes};

/// A model whose tensors match its config.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct ModelInfo {
    /// Its folder or GGUF file.
    pub path: PathBuf,
    /// Its architecture, such as `whisper` or `qwen3_5`.
    pub family: &'static str,
    /// What it does.
    pub job: Job,
    /// The most tokens in a conversation, if it chats.
    pub context: Option<usize>,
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
    pub(crate) fn read(path: PathBuf) -> Result<Self, Error> {
        let (family, checkpoint) = (Family::of(&path)?, Checkpoint::open(&path)?);
        let (job, context, languages, translates) = if family.is_language_model() {
            (Job::Chat, Some(LanguageModel::describe(&path, &checkpoint)?.context), Vec::new(), false)
        } else {
            let model = family.recognizer(&path, &checkpoint)?;
            let languages = language_codes(&model).into_iter().map(String::from).collect();
            (Job::Transcribe, None, languages, model.prompts.is_some_and(|prompts| prompts.translate.is_some()))
        };
        let used = checkpoint.requested();
        let tensors = checkpoint.entries().iter().map(|(name, entry)| TensorInfo {
            name: name.clone(),
            shape: entry.shape.clone(),
            dtype: entry.dtype.clone(),
            used: used.contains_key(name),
        });
        Ok(Self { path, family: family.name(), job, context, languages, translates, tensors: tensors.collect() })
    }
}
