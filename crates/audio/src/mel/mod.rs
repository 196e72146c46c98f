//! Spectrogram front ends. Each one frames and scales in its own way, over a shared transform and filterbank.

mod filterbank;
mod speaker;
mod stft;
mod whisper;

pub use speaker::SpeakerMel;
pub(crate) use stft::{Stft, periodic_hann};
pub use whisper::LogMel;
