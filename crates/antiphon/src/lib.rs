//! Fast local voice AI. This release turns speech into text, runs language models and speaks, on CPUs and GPUs.
//!
//! ```no_run
//! use antiphon::{Audio, ChatOptions, DEFAULT_CHAT_MODEL, Engine, Message, TranscribeOptions};
//!
//! // The model is downloaded on first use.
//! let mut transcriber = Engine::default().transcriber("whisper-base")?;
//! let transcript = transcriber.transcribe(Audio::file("talk.m4a"), &TranscribeOptions::default())?;
//! for segment in &transcript.segments {
//!     println!("{:7.2}  {}", segment.start, segment.text);
//! }
//!
//! let mut model = Engine::default().chat_model(DEFAULT_CHAT_MODEL)?;
//! let messages = [Message::system("Summarise the talk."), Message::user(transcript.text)];
//! println!("{}", model.chat(&messages, &ChatOptions::default())?.message.text);
//! # Ok::<(), antiphon::Error>(())
//! ```
//!
//! An [`Engine`] says where and how models run. A [`Transcriber`], [`ChatModel`] or [`Speaker`] is one loaded model:
//! keep it and reuse it. Every call blocks, and no async runtime is involved.

mod audio;
mod budget;
mod catalog;
mod chat;
mod codec;
mod depth;
mod device;
mod engine;
mod error;
mod inspect;
mod speak;
mod transcribe;

pub use antiphon_audio::{AudioFormat, AudioWriter, Player, SPEECH_RATE, check_writable, replace_file};
pub use antiphon_graph::ExpertCounts;
pub use antiphon_text::{Message, Role, Tool, ToolCall};
pub use audio::Audio;
pub use catalog::{
    DEFAULT_CHAT_MODEL, DEFAULT_CODEC_MODEL, DEFAULT_SPEECH_MODEL, DEFAULT_TRANSCRIPTION_MODEL, Download, Job,
    KNOWN_MODELS, KnownModel,
};
pub use chat::{Adapter, ChatEvent, ChatModel, ChatOptions, Finish, MAX_PROMPTS, Reply, Route, SamplingOptions};
pub use codec::{Codec, Codes, Decoder, Encoded, Encoder};
pub use depth::DepthDecoder;
pub use device::{Device, DeviceInfo, Precision};
pub use engine::{Engine, MAX_THREADS};
pub use error::Error;
pub use inspect::{ModelInfo, TensorInfo};
pub use speak::{Cut, MAX_TEXTS, SpeakEvent, SpeakOptions, Speaker, Speech, SpeechReport, Turn, Voice, Voices};
pub use transcribe::{Event, MAX_BATCH, Segment, Timestamps, TranscribeOptions, Transcriber, Transcript, Word};
