//! What is in a model's files.

use std::path::{Path, PathBuf};

use antiphon_models::{CODEC_FOLDER, CodecModel, Family, LanguageModel, SpeakerEncoder, VoiceModel};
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
    /// The codes that [`TranscribeOptions::language`](crate::TranscribeOptions::language) accepts, or the names of the
    /// languages that it can be told to speak.
    pub languages: Vec<String>,
    /// Its preset voices, the default first.
    pub voices: Vec<String>,
    /// Whether it can translate into English.
    pub translates: bool,
    /// Everything in its checkpoint, by name. Those of a codec in a subfolder follow, after that folder's name.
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
        let mut info = Self {
            path: path.clone(),
            family: family.name(),
            job: Job::of(family),
            context: None,
            languages: Vec::new(),
            voices: Vec::new(),
            translates: false,
            tensors: Vec::new(),
        };
        match info.job {
            Job::Transcribe => {
                let model = family.recognizer(&path, &checkpoint)?;
                info.languages = language_codes(&model).into_iter().map(String::from).collect();
                info.translates = model.prompts.is_some_and(|prompts| prompts.translate.is_some());
            }
            Job::Chat => info.context = Some(LanguageModel::describe(&path, &checkpoint)?.context),
            Job::Codec => describe_codec(&path, &checkpoint)?,
            Job::Speak => {
                let abilities = VoiceModel::describe(&path, &checkpoint)?.abilities;
                if abilities.speaker_vector.is_some() {
                    SpeakerEncoder::describe(&path, &checkpoint)?;
                }
                (info.languages, info.voices) = (abilities.languages, abilities.speakers);
                if family == Family::Csm {
                    describe_codec(&path, &checkpoint)?;
                }
            }
        }
        info.list(&checkpoint, "");
        if family == Family::Qwen3Tts {
            let folder = path.join(CODEC_FOLDER);
            let codec = Checkpoint::open(&folder)?;
            describe_codec(&folder, &codec)?;
            info.list(&codec, &format!("{CODEC_FOLDER}/"));
        }
        Ok(info)
    }

    fn list(&mut self, checkpoint: &Checkpoint, prefix: &str) {
        let used = checkpoint.requested();
        self.tensors.extend(checkpoint.entries().iter().map(|(name, entry)| TensorInfo {
            name: format!("{prefix}{name}"),
            shape: entry.shape.clone(),
            dtype: entry.dtype.clone(),
            used: used.contains_key(name),
        }));
    }
}

fn describe_codec(folder: &Path, checkpoint: &Checkpoint) -> Result<(), Error> {
    let codec = CodecModel::read(folder)?;
    codec.encoder(checkpoint, codec.codebooks)?;
    codec.decoder(checkpoint)?;
    Ok(())
}
