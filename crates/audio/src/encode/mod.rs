//! Mono samples to the bytes of each format, as they come.

mod flac;
mod mp3;
mod opus;
mod wav;

use std::{io, path::Path};

/// A way to store mono audio.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase")]
pub enum AudioFormat {
    /// 16-bit samples in a WAV file.
    Wav,
    /// 16-bit samples, compressed without loss.
    Flac,
    /// MP3 at 96 kbit/s.
    Mp3,
    /// Opus at 48 kbit/s, in Ogg.
    Opus,
    /// 16-bit little-endian samples with no header.
    Pcm,
}

impl AudioFormat {
    /// The format that a file's extension names.
    pub fn of_path(path: &Path) -> Option<Self> {
        match path.extension()?.to_str()?.to_ascii_lowercase().as_str() {
            "ogg" | "oga" => Some(Self::Opus),
            "raw" => Some(Self::Pcm),
            name => name.parse().ok(),
        }
    }

    /// The rate at which it stores audio of `rate` Hz.
    pub(crate) fn stored_rate(self, rate: u32) -> u32 {
        match self {
            // Above these, the encoder holds back the whole stream to share out its bits.
            Self::Mp3 if ![16_000, 22_050].contains(&rate) => 24_000,
            Self::Opus if ![8_000, 12_000, 16_000, 24_000].contains(&rate) => opus::CLOCK,
            _ => rate,
        }
    }

    /// Appends the stream's first bytes to `out`.
    pub(crate) fn encoder(self, rate: u32, out: &mut Vec<u8>) -> io::Result<Box<dyn Encoder>> {
        Ok(match self {
            Self::Wav => Box::new(wav::Wav::new(rate, out)),
            Self::Flac => Box::new(flac::Flac::new(rate, out)?),
            Self::Mp3 => Box::new(mp3::Mp3::new(rate)?),
            Self::Opus => Box::new(opus::Opus::new(rate, out)?),
            Self::Pcm => Box::new(wav::Pcm),
        })
    }
}

pub(crate) trait Encoder: Send {
    /// Appends to `out` the bytes that `samples` complete.
    fn push(&mut self, samples: &[i16], out: &mut Vec<u8>) -> io::Result<()>;

    /// Appends the rest. Returns bytes to put over the stream's first, now that its length is known.
    fn finish(&mut self, out: &mut Vec<u8>) -> io::Result<Vec<u8>>;
}

fn fault(cause: impl ToString) -> io::Error {
    io::Error::other(cause.to_string())
}
