use std::io;

use crate::resample::RATES;

/// Why audio could not be read. Each message is one line; the caller adds the file's name.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The operating system refused to open or read the input.
    #[error("cannot read the audio: {0}; check the path and its permissions")]
    Io(io::Error),
    /// A piped container that needs seeking could not be copied to a temporary file.
    #[error("cannot copy the piped audio to a temporary file: {0}; free some space or pass a file instead")]
    Spool(io::Error),
    /// The input has no bytes.
    #[error("the input is empty; check the program that wrote it")]
    Empty,
    /// The bytes match no known container.
    #[error("not audio in a known format; use WAV, FLAC, MP3, AAC, M4A, MP4, Ogg, Opus or WebM")]
    UnknownFormat,
    /// The container holds only video or subtitles.
    #[error("the file has no audio track; record or export it with sound")]
    NoAudioTrack,
    /// The container is known, but its codec or one of its features is not.
    #[error("this kind of audio is not supported ({0}); convert it to WAV or FLAC")]
    Unsupported(String),
    /// The container is known, but none of its audio can be read.
    #[error("the file is damaged ({0}); copy or export it again")]
    Damaged(String),
    /// The file's sample rate, or the one asked for, is out of range.
    #[error("a sample rate of {0} Hz is not supported; use {min} to {max} Hz", min = RATES.start(), max = RATES.end())]
    SampleRate(u32),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => Self::Damaged("it ends before its audio starts".into()),
            _ => Self::Io(error),
        }
    }
}
