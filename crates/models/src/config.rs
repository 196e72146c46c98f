//! Telling families apart, and the checks that their configs share.

use std::{num::NonZero, path::Path};

use antiphon_graph::{Activation, Heads};
use antiphon_weights::{Checkpoint, read_json};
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
}

impl Family {
    /// The family of the model in `folder`.
    pub fn of(folder: &Path) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Config {
            model_type: String,
        }
        match read_json::<Config>(&folder.join(CONFIG_FILE))?.model_type.as_str() {
            "moonshine" => Ok(Self::Moonshine),
            "whisper" => Ok(Self::Whisper),
            other => Err(unsupported(folder, format!("model type {other:?} is neither whisper nor moonshine"))),
        }
    }

    /// Its `model_type`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Moonshine => "moonshine",
            Self::Whisper => "whisper",
        }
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
        }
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
