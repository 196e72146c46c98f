//! The model families. Each is written once, under its checkpoint's own names, and knows nothing of devices,
//! precisions or batches.

mod blocks;
mod codec;
mod config;
mod language;
mod moonshine;
mod recognizer;
mod settings;
mod speaker;
mod voice;
mod whisper;

use std::path::PathBuf;

pub use blocks::DepthPrograms;
pub use codec::{CodecModel, Coder};
pub use config::{CONFIG_FILE, Family, GENERATION_FILE};
pub use language::{ADAPTER_FILES, LanguageModel, LanguagePrograms};
pub use recognizer::{Alignment, Extractor, FrontEnd, Programs, Prompts, Recognizer};
pub use speaker::SpeakerEncoder;
pub use voice::{
    Abilities, CODEC_FOLDER, DepthModel, Draw, TextLayout, Tokenize, Turn, Utterance, VoiceModel, VoicePrograms,
    VoiceRequest, VoiceSampling,
};

/// Why a model could not be described.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// One of its files is missing or damaged.
    #[error(transparent)]
    File(#[from] antiphon_weights::Error),
    /// Its weights do not match its config.
    #[error(transparent)]
    Graph(#[from] antiphon_graph::Error),
    /// It was asked for something that it cannot do.
    #[error("{0}")]
    Request(String),
    /// Its files ask for something that is impossible or not implemented.
    #[error("cannot use {path}: {cause}")]
    Unsupported {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong with it.
        cause: String,
    },
}
