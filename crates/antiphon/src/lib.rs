//! Fast local voice AI. This release turns speech into text with Whisper and Moonshine, on CPUs and GPUs.
//!
//! ```no_run
//! use antiphon::{Audio, Engine, TranscribeOptions};
//!
//! // The model is downloaded on first use.
//! let mut transcriber = Engine::default().transcriber("whisper-base")?;
//! let transcript = transcriber.transcribe(Audio::file("talk.m4a"), &TranscribeOptions::default())?;
//! for segment in &transcript.segments {
//!     println!("{:7.2}  {}", segment.start, segment.text);
//! }
//! # Ok::<(), antiphon::Error>(())
//! ```
//!
//! An [`Engine`] says where and how models run. A [`Transcriber`] is one loaded model: keep it and reuse it. Every
//! call blocks, and no async runtime is involved.

mod audio;
mod catalog;
mod device;
mod engine;
mod error;
mod inspect;
mod transcribe;

pub use antiphon_audio::SPEECH_RATE;
pub use audio::Audio;
pub use catalog::{DEFAULT_TRANSCRIPTION_MODEL, Download, KNOWN_MODELS, KnownModel};
pub use device::{Device, DeviceInfo, Precision};
pub use engine::{Engine, MAX_THREADS};
pub use error::Error;
pub use inspect::{ModelInfo, TensorInfo};
pub use transcribe::{Event, MAX_BATCH, Segment, Timestamps, TranscribeOptions, Transcriber, Transcript, Word};
