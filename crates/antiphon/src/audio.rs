//! Where a recording comes from.

use std::{io::Read, path::PathBuf};

use antiphon_audio::{AudioReader, SPEECH_RATE};

use crate::Error;

/// A recording. Nothing is read until it is used. Encoded audio may be WAV, FLAC, MP3, AAC, M4A, MP4, Ogg, Opus or
/// WebM, at any rate and with any number of channels; the bytes decide which, never the name.
pub struct Audio(Source);

enum Source {
    File(PathBuf),
    Reader(Box<dyn Read + Send>),
    Bytes(Vec<u8>),
    Samples(Vec<f32>, u32),
}

impl Audio {
    /// An encoded file.
    pub fn file(path: impl Into<PathBuf>) -> Self {
        Self(Source::File(path.into()))
    }

    /// An encoded stream, such as standard input.
    pub fn reader(reader: impl Read + Send + 'static) -> Self {
        Self(Source::Reader(Box::new(reader)))
    }

    /// The contents of an encoded file.
    pub fn bytes(bytes: Vec<u8>) -> Self {
        Self(Source::Bytes(bytes))
    }

    /// Mono samples from -1 to 1, at `rate` Hz.
    pub fn samples(samples: Vec<f32>, rate: u32) -> Self {
        Self(Source::Samples(samples, rate))
    }

    /// Decodes all of it to mono samples at [`SPEECH_RATE`].
    pub fn into_samples(self) -> Result<Vec<f32>, Error> {
        self.into_samples_at(SPEECH_RATE)
    }

    /// Decodes all of it to mono samples at `rate` Hz.
    pub fn into_samples_at(self, rate: u32) -> Result<Vec<f32>, Error> {
        let (mut reader, mut samples) = (self.open_at(rate)?, Vec::new());
        while let Some(block) = reader.read()? {
            samples.extend_from_slice(block);
        }
        Ok(samples)
    }

    pub(crate) fn open(self) -> Result<AudioReader, Error> {
        self.open_at(SPEECH_RATE)
    }

    pub(crate) fn open_at(self, rate: u32) -> Result<AudioReader, Error> {
        Ok(match self.0 {
            Source::File(path) => AudioReader::open(&path, rate),
            Source::Reader(reader) => AudioReader::from_reader(reader, rate),
            Source::Bytes(bytes) => AudioReader::from_bytes(bytes, rate),
            Source::Samples(samples, own_rate) => AudioReader::from_samples(samples, own_rate, rate),
        }?)
    }
}
