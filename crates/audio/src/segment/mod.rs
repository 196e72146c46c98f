//! From a stream of samples to pieces of speech, in three steps.
//!
//! 1. [`activity`] marks the frames that stand out from the steady background, whatever its level or colour.
//! 2. [`voice`] groups them into bursts and keeps those in which a neural detector hears a voice.
//! 3. [`segmenter`] copies the speech with generous margins and cuts it to length where [`cut`] finds a pause.
//!
//! The neural detector is not enough alone: it hears a voice in loud noise and in hum, and misses very quiet speech.
//! Asking it only where a burst starts, at a fixed level, avoids both faults and most of its cost.

mod activity;
mod cut;
mod piece;
mod segmenter;
mod tape;
mod voice;

pub use piece::Piece;
pub use segmenter::{Segmenter, SegmenterSettings};

/// Samples in a second.
const SECOND: usize = crate::SPEECH_RATE as usize;

/// The energy of the differences between samples, which ignores an offset and rumble and makes a faint `s` count.
fn energy(samples: &[f32]) -> f32 {
    samples.windows(2).map(|pair| (pair[1] - pair[0]).powi(2)).sum()
}
