//! What a caller asks of speech.

use std::sync::Arc;

use antiphon_models::{Draw, VoiceSampling};

use crate::{Error, SamplingOptions};

/// The codes that transcription uses, and the names that Qwen3-TTS does.
const LANGUAGES: [(&str, &str); 10] = [
    ("de", "german"),
    ("en", "english"),
    ("es", "spanish"),
    ("fr", "french"),
    ("it", "italian"),
    ("ja", "japanese"),
    ("ko", "korean"),
    ("pt", "portuguese"),
    ("ru", "russian"),
    ("zh", "chinese"),
];
/// Several paragraphs. It is read again with every piece.
const LONGEST_INSTRUCTION: usize = 4096;

/// Who speaks.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Voice {
    /// A preset voice of Qwen3-TTS, in any case, or the number of a speaker in CSM's context.
    Named(String),
    /// The voice of a recording, from [`Speaker::hear`](super::Speaker::hear). To CSM it is speaker 0.
    Sample(Turn),
}

/// Recorded speech with its text, encoded for the model that [heard](super::Speaker::hear) it. Cloning one is cheap.
#[derive(Debug, Clone)]
pub struct Turn {
    pub(super) text: String,
    /// Frame by frame.
    pub(super) codes: Arc<[u32]>,
    pub(super) codebooks: usize,
    pub(super) speaker_vector: Option<Arc<[f32]>>,
}

impl Turn {
    /// What is said in it.
    pub fn text(&self) -> &str {
        &self.text
    }

    pub(super) fn by(&self, speaker: u32) -> antiphon_models::Turn<'_> {
        antiphon_models::Turn { speaker, text: &self.text, codes: &self.codes }
    }
}

/// How to speak. Start from the default and set the fields that you need.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct SpeakOptions {
    /// By default, the model's first preset. A model without presets makes up a voice by the seed, and keeps to it.
    pub voice: Option<Voice>,
    /// A name such as `german` or a code such as `de`. By default the model goes by the text.
    pub language: Option<String>,
    /// How to speak, or for voice design what the voice is like.
    pub instruction: Option<String>,
    /// For CSM: the conversation so far, each turn with its speaker's number. The oldest are left out if need be.
    pub context: Vec<(u32, Turn)>,
    /// Fixes the draws. By default each call has a new one.
    pub seed: Option<u64>,
    /// Divides the logits of every codebook, from 0 to 100. This and the next two default to the model's own.
    pub temperature: Option<f32>,
    /// Keeps this many of the likeliest codes. 0 keeps all.
    pub top_k: Option<u32>,
    /// Keeps the fewest likeliest codes whose probabilities add up to this, from 0 to 1.
    pub top_p: Option<f32>,
    /// For benchmarks: make exactly this many frames of each piece, whether or not the model ends it.
    pub exact_frames: Option<usize>,
}

impl SpeakOptions {
    /// Finds the faults that do not depend on the model, so that they need not wait for it to load.
    pub fn check(&self) -> Result<(), Error> {
        SamplingOptions { temperature: self.temperature, top_p: self.top_p, ..SamplingOptions::default() }.check()?;
        if self.instruction.as_ref().is_some_and(|text| text.len() > LONGEST_INSTRUCTION) {
            return Err(Error::Options(format!("an instruction can have {LONGEST_INSTRUCTION} bytes")));
        }
        if self.exact_frames == Some(0) {
            return Err(Error::Options("the frames must be at least 1".into()));
        }
        Ok(())
    }

    pub(super) fn name(&self) -> Option<&str> {
        if let Some(Voice::Named(name)) = &self.voice { Some(name) } else { None }
    }

    pub(super) fn sample(&self) -> Option<&Turn> {
        if let Some(Voice::Sample(sample)) = &self.voice { Some(sample) } else { None }
    }

    pub(super) fn language_name(&self) -> Option<&str> {
        let language = self.language.as_deref()?;
        Some(LANGUAGES.iter().find(|(code, _)| code.eq_ignore_ascii_case(language)).map_or(language, |(_, name)| name))
    }

    pub(super) fn sampling(&self, usual: VoiceSampling) -> VoiceSampling {
        let draw = |usual: Draw| Draw {
            temperature: self.temperature.unwrap_or(usual.temperature),
            top_k: self.top_k.unwrap_or(usual.top_k),
            top_p: self.top_p.unwrap_or(usual.top_p),
        };
        VoiceSampling { first: draw(usual.first), rest: draw(usual.rest), ..usual }
    }
}
