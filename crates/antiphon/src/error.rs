//! The library's one error type.

/// Why something failed. Each message is one line that names the cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A recording cannot be read.
    #[error("{0}")]
    Audio(String),
    /// A codec's codes are damaged or out of range.
    #[error("{0}")]
    Codes(String),
    /// A model cannot be downloaded.
    #[error("{0}")]
    Download(String),
    /// A model is unknown, damaged or not supported.
    #[error("{0}")]
    Model(String),
    /// A device is missing, out of memory or failed.
    #[error("{0}")]
    Device(String),
    /// A setting is out of range, or asks for something that the model cannot do.
    #[error("{0}")]
    Options(String),
    /// A prompt leaves no room for a reply in the model's context.
    #[error("{0}")]
    Context(String),
}

impl From<antiphon_audio::Error> for Error {
    fn from(error: antiphon_audio::Error) -> Self {
        Self::Audio(error.to_string())
    }
}

impl From<antiphon_hub::Error> for Error {
    fn from(error: antiphon_hub::Error) -> Self {
        Self::Download(error.to_string())
    }
}

impl From<antiphon_weights::Error> for Error {
    fn from(error: antiphon_weights::Error) -> Self {
        Self::Model(error.to_string())
    }
}

impl From<antiphon_models::Error> for Error {
    fn from(error: antiphon_models::Error) -> Self {
        match error {
            antiphon_models::Error::Request(cause) => Self::Options(cause),
            error => Self::Model(error.to_string()),
        }
    }
}

impl From<antiphon_text::Error> for Error {
    fn from(error: antiphon_text::Error) -> Self {
        match error {
            antiphon_text::Error::Request(cause) => Self::Options(cause),
            error @ antiphon_text::Error::TooLong { .. } => Self::Context(error.to_string()),
            error => Self::Model(error.to_string()),
        }
    }
}

impl From<antiphon_graph::Error> for Error {
    fn from(error: antiphon_graph::Error) -> Self {
        match error {
            antiphon_graph::Error::Device(cause) => Self::Device(cause),
            // The library's calls follow from a model's configs, so a refused one means that they are inconsistent.
            error => Self::Model(error.to_string()),
        }
    }
}
