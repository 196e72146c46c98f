//! From audio as people have it to what a speech model takes, and back.
//!
//! An [`AudioReader`] decodes a file or a pipe to mono samples, a [`Segmenter`] turns them into [`Piece`]s of speech
//! that fit a model's window, and [`LogMel`] makes Whisper's spectrogram of a piece. The first two stream, so a
//! recording of any length takes the same memory. On the way out, an [`AudioWriter`] encodes samples and a
//! [`Player`] plays them.
//!
//! ```
//! use antiphon_audio::{AudioReader, SPEECH_RATE, Segmenter, SegmenterSettings};
//!
//! let mut reader = AudioReader::open("../../samples/hello.m4a".as_ref(), SPEECH_RATE)?;
//! let mut segmenter = Segmenter::new(SegmenterSettings::default());
//! let mut pieces = Vec::new();
//! while let Some(block) = reader.read()? {
//!     segmenter.push(block);
//!     pieces.extend(std::iter::from_fn(|| segmenter.pop()));
//! }
//! segmenter.finish();
//! pieces.extend(std::iter::from_fn(|| segmenter.pop()));
//! assert_eq!(pieces.len(), 1);
//! # Ok::<(), antiphon_audio::Error>(())
//! ```

mod decode;
mod downmix;
mod encode;
mod error;
mod file;
mod mel;
mod play;
mod reader;
mod resample;
mod segment;
mod warnings;
mod writer;

pub use encode::AudioFormat;
pub use error::Error;
pub use file::{check_writable, replace_file};
pub use mel::{LogMel, SpeakerMel};
pub use play::Player;
pub use reader::AudioReader;
pub use segment::{Piece, Segmenter, SegmenterSettings};
pub use writer::AudioWriter;

/// The sample rate, in Hz, that [`Segmenter`] and [`LogMel`] work at.
pub const SPEECH_RATE: u32 = 16_000;
