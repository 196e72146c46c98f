//! Telling families apart, and the checks that their configs share.

use std::{num::NonZero, path::Path};

use antiphon_graph::{Activation, Heads};
use antiphon_weights::{Checkpoint, Metadata, read_json};
use serde::Deserialize;

use crate::{Error, Recognizer, moonshine, whisper};

/// The file that names a model's family and sizes.
pub const CONFIG_FILE: &str = "config.json";
/// The file with a model's special tokens.
pub const GENERATION_FILE: &str = "generation_config.json";

/// An architecture.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Family {
    /// Moonshine Tiny and Base.
    Moonshine,
    /// Whisper, in any size.
    Whisper,
    /// Llama 2 and 3, and the many models of their shape.
    Llama,
    /// Qwen3 without experts.
    Qwen3,
    /// Qwen3.5 without experts.
    Qwen35,
    /// Qwen3.5 with experts.
    Qwen35Moe,
    /// Sesame's CSM.
    Csm,
    /// Qwen3-TTS at 12 Hz.
    Qwen3Tts,
    /// Kyutai's codec.
    Mimi,
    /// The codec of Qwen3-TTS.
    Qwen3TtsCodec,
}

impl Family {
    const ALL: [Self; 10] = [
        Self::Moonshine,
        Self::Whisper,
        Self::Llama,
        Self::Qwen3,
        Self::Qwen35,
        Self::Qwen35Moe,
        Self::Csm,
        Self::Qwen3Tts,
        Self::Mimi,
        Self::Qwen3TtsCodec,
    ];
    /// The families that GGUF files can hold, with their names there.
    const IN_GGUF: [(Self, &str); 4] =
        [(Self::Llama, "llama"), (Self::Qwen3, "qwen3"), (Self::Qwen35, "qwen35"), (Self::Qwen35Moe, "qwen35moe")];

    /// The family of the model in a folder or GGUF file.
    pub fn of(path: &Path) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Config {
            model_type: String,
        }
        if path.is_file()
            && let Some(metadata) = Checkpoint::open(path)?.metadata()
        {
            return Ok(Self::of_gguf(path, metadata)?.0);
        }
        let found = read_json::<Config>(&path.join(CONFIG_FILE))?.model_type;
        // A language model that is saved without its vision tower has this suffix.
        let name = found.strip_suffix("_text").unwrap_or(&found);
        Self::ALL.into_iter().find(|family| family.name() == name).ok_or_else(|| {
            unsupported(path, format!("model type {found:?} is not one of {}", Self::ALL.map(Self::name).join(", ")))
        })
    }

    /// The family of a GGUF file, and its name there.
    pub(crate) fn of_gguf(path: &Path, metadata: &Metadata) -> Result<(Self, &'static str), Error> {
        let found = metadata.string("general.architecture").unwrap_or_default();
        let refusal = |cause| Error::Unsupported { path: path.into(), cause };
        if let Some(kind) = metadata.string("general.type").filter(|&kind| kind != "model") {
            return Err(refusal(format!("it is of the type {kind:?}, not a model")));
        }
        Self::IN_GGUF.into_iter().find(|&(_, name)| name == found).ok_or_else(|| {
            refusal(format!("architecture {found:?} is not one of {}", Self::IN_GGUF.map(|(_, name)| name).join(", ")))
        })
    }

    /// Its `model_type`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Moonshine => "moonshine",
            Self::Whisper => "whisper",
            Self::Llama => "llama",
            Self::Qwen3 => "qwen3",
            Self::Qwen35 => "qwen3_5",
            Self::Qwen35Moe => "qwen3_5_moe",
            Self::Csm => "csm",
            Self::Qwen3Tts => "qwen3_tts",
            Self::Mimi => "mimi",
            Self::Qwen3TtsCodec => "qwen3_tts_tokenizer_12hz",
        }
    }

    /// Whether its models are [`LanguageModel`](crate::LanguageModel)s.
    pub fn is_language_model(self) -> bool {
        matches!(self, Self::Llama | Self::Qwen3 | Self::Qwen35 | Self::Qwen35Moe)
    }

    /// Whether its models are [`VoiceModel`](crate::VoiceModel)s.
    pub fn is_voice(self) -> bool {
        matches!(self, Self::Csm | Self::Qwen3Tts)
    }

    /// Whether its models only turn sound into codes and back.
    pub fn is_codec(self) -> bool {
        matches!(self, Self::Mimi | Self::Qwen3TtsCodec)
    }

    /// Whether it is Qwen3.5, with or without experts.
    pub fn is_qwen35(self) -> bool {
        matches!(self, Self::Qwen35 | Self::Qwen35Moe)
    }

    /// Whether it needs [`GENERATION_FILE`].
    pub fn reads_generation_file(self) -> bool {
        self == Self::Whisper
    }

    /// Describes the model that the configs in `folder` define, over the weights of `checkpoint`.
    pub fn recognizer(self, folder: &Path, checkpoint: &Checkpoint) -> Result<Recognizer, Error> {
        match self {
            Self::Moonshine => moonshine::describe(folder, checkpoint),
            Self::Whisper => whisper::describe(folder, checkpoint),
            _ => Err(self.wrong_job(folder, "transcribe")),
        }
    }

    /// The error for using the model at `path` for a job that it `cannot` do.
    pub fn wrong_job(self, path: &Path, cannot: &str) -> Error {
        let does = match self {
            _ if self.is_language_model() => "chats",
            _ if self.is_voice() => "speaks",
            _ if self.is_codec() => "encodes and decodes sound",
            _ => "transcribes",
        };
        Error::Unsupported { path: path.into(), cause: format!("a {} model {does}; it cannot {cannot}", self.name()) }
    }
}

pub(crate) fn unsupported(folder: &Path, cause: String) -> Error {
    Error::Unsupported { path: folder.join(CONFIG_FILE), cause }
}

/// A size from a config, from 1 to `MOST`. The bound keeps a damaged file from exhausting memory.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "NonZero<usize>")]
pub(crate) struct Size<const MOST: usize = { 1 << 20 }>(pub usize);

/// A count of layers or heads.
pub(crate) type Count = Size<256>;

impl<const MOST: usize> TryFrom<NonZero<usize>> for Size<MOST> {
    type Error = String;

    fn try_from(size: NonZero<usize>) -> Result<Self, String> {
        if size.get() <= MOST { Ok(Self(size.get())) } else { Err(format!("{size} is above the limit of {MOST}")) }
    }
}

/// An activation as transformers names it.
#[derive(Deserialize)]
#[serde(remote = "Activation", rename_all = "lowercase")]
pub(crate) enum ActivationName {
    Gelu,
    Silu,
    Tanh,
}

/// Divides `width` among heads.
pub(crate) fn heads(folder: &Path, width: Size, query: Count, key_value: Option<Count>) -> Result<Heads, Error> {
    let (width, query, key_value) = (width.0, query.0, key_value.unwrap_or(query).0);
    if width.is_multiple_of(query) && query.is_multiple_of(key_value) {
        Ok(Heads { query, key_value, dim: width / query })
    } else {
        Err(unsupported(
            folder,
            format!("{query} query and {key_value} key/value heads do not divide a width of {width}"),
        ))
    }
}
