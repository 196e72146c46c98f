//! What a caller is told of speech.

use std::{fmt, time::Duration};

use antiphon_models::{Family, VoiceModel};

/// News from [`Speaker::stream`](super::Speaker::stream).
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum SpeakEvent<'a> {
    /// The audio that follows says this piece of the text.
    Text(&'a str),
    /// The next mono samples.
    Audio(&'a [f32]),
    /// The model did not end this piece properly. Speech goes on with the next.
    Cut(&'a str, Cut),
}

/// Why a piece of speech was ended for the model.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cut {
    /// It went on for longer than the slowest speech would.
    TooLong,
    /// It fell silent, and stayed so.
    Silent,
    /// It filled the model's context.
    Context,
    /// It ended before any sound, at each of several tries.
    Empty,
}

impl fmt::Display for Cut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::TooLong => "it went on far too long for its text",
            Self::Silent => "it fell silent without ending",
            Self::Context => "it filled the model's context",
            Self::Empty => "the model said nothing",
        })
    }
}

/// How a text was spoken.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct SpeechReport {
    /// Give it again for the same audio.
    pub seed: u64,
    /// Whether the caller stopped it.
    pub is_cancelled: bool,
    /// The pieces that were begun. A text with no letter or digit has none.
    pub pieces: usize,
    /// Those of them that were [`Cut`].
    pub cuts: usize,
    /// The codec's frames that were given out.
    pub frames: usize,
    /// The samples in those.
    pub samples: usize,
    /// The rows of the longest prompt.
    pub longest_prompt: usize,
    /// From when the first piece of text was whole until its first samples.
    pub first_audio: Option<Duration>,
    /// In the model, on each piece's prompt and first frame.
    pub prompt_time: Duration,
    /// In the model, on the other frames.
    pub frame_time: Duration,
    /// In the codec.
    pub codec_time: Duration,
}

/// A whole text, spoken.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Speech {
    /// Mono, at the speaker's [`rate`](super::Speaker::rate).
    pub samples: Vec<f32>,
    /// How it went.
    pub report: SpeechReport,
}

/// The ways in which a model can be told how to sound.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Voices {
    /// Its preset voices, the default first.
    pub names: Vec<String>,
    /// The languages and dialects that can be named.
    pub languages: Vec<String>,
    /// Whether it takes the voice of a sample.
    pub clones: bool,
    /// Whether it follows an instruction, or a description of a voice.
    pub instructions: bool,
    /// Whether it takes the earlier turns of a conversation.
    pub context: bool,
}

impl Voices {
    pub(super) fn of(model: &VoiceModel) -> Self {
        Self {
            names: model.abilities.speakers.clone(),
            languages: model.abilities.languages.clone(),
            clones: model.abilities.clones,
            instructions: model.abilities.instructions,
            context: model.family == Family::Csm,
        }
    }
}
