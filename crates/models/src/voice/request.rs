//! What to say, in which voice, and how to sample it.

use antiphon_graph::Sampling;

use crate::{Error, settings::Settings};

/// Gives the ids of plain text, with no special token added or recognised.
pub type Tokenize<'a> = &'a dyn Fn(&str) -> Result<Vec<u32>, String>;

/// One stretch of speech to make. [`Abilities`](super::Abilities) says which fields a model accepts.
#[derive(Debug, Clone, Copy, Default)]
pub struct VoiceRequest<'a> {
    /// What to say.
    pub text: &'a str,
    /// A preset voice of Qwen3-TTS, in any case, or the number of CSM's speaker. The default is the first.
    pub speaker: Option<&'a str>,
    /// A language or dialect, in any case. Without one, or with `auto`, the model goes by the text.
    pub language: Option<&'a str>,
    /// How to speak, or what the voice is like.
    pub instruction: Option<&'a str>,
    /// The speaker encoder's output for a sample of the voice.
    pub speaker_vector: Option<&'a [f32]>,
    /// Speech to go on from, earliest first. Qwen3-TTS reads it as one sample to clone, and its codec should decode
    /// those frames, unheard, before the new ones. CSM reads it as a conversation, and its codec starts afresh.
    pub turns: &'a [Turn<'a>],
    /// The default is the one that the model's makers use. CSM always reads the whole text first.
    pub layout: Option<TextLayout>,
}

/// Earlier speech.
#[derive(Debug, Clone, Copy, Default)]
pub struct Turn<'a> {
    /// Who spoke, for CSM.
    pub speaker: u32,
    /// What was said.
    pub text: &'a str,
    /// Frame by frame, a code for each codebook.
    pub codes: &'a [u32],
}

/// When Qwen3-TTS reads its text.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TextLayout {
    /// All of it before the first frame.
    Whole,
    /// A token with each frame.
    Streamed,
}

/// How the codes of a frame are drawn.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct VoiceSampling {
    /// For the first codebook.
    pub first: Draw,
    /// For the others.
    pub rest: Draw,
    /// Makes each first code that the utterance has had less likely. One does nothing.
    pub repetition_penalty: f32,
}

/// The settings of that name in [`Sampling`].
#[derive(Debug, Clone, Copy, PartialEq)]
#[allow(missing_docs, reason = "see `Sampling`")]
pub struct Draw {
    pub temperature: f32,
    pub top_k: u32,
    pub top_p: f32,
}

impl Draw {
    /// Reads the keys that start with `prefix`, and the `switch` that turns sampling off. Both families' makers use
    /// the same defaults.
    pub(super) fn read(generation: &Settings, prefix: &str, switch: &str) -> Result<Self, Error> {
        let key = |name| format!("{prefix}{name}");
        let samples = generation.get(&key(switch))?.unwrap_or(true);
        Ok(Self {
            temperature: if samples { generation.positive(&key("temperature"), Some(0.9))? } else { 0.0 },
            top_k: generation.get(&key("top_k"))?.unwrap_or(50),
            top_p: generation.positive(&key("top_p"), Some(1.0))?.min(1.0),
        })
    }

    pub(super) fn with_seed(self, seed: u64) -> Sampling<'static> {
        Sampling { temperature: self.temperature, top_k: self.top_k, top_p: self.top_p, seed, ..Sampling::default() }
    }
}
