//! Prompts every piece of a text in the same voice.
//!
//! A preset or a sample fixes the voice. Without either, the model makes one up, and its first seconds of speech then
//! serve as the sample. Later speech is never added, so the voice cannot drift and the prompt does not grow.

use antiphon_models::{CodecModel, Family, Utterance, VoiceModel, VoiceRequest};
use antiphon_text::Tokenizer;

use super::{SpeakOptions, Turn, cloning::cannot_clone};
use crate::Error;

/// Pieces are kept as the sample until they last this long.
const OWN_SAMPLE_SECONDS: f64 = 4.0;
/// About that of English.
const BYTES_PER_TOKEN: usize = 4;

/// What a prompt is made with.
pub(super) struct Models {
    pub voice: VoiceModel,
    pub codec: CodecModel,
    /// `None` with random weights.
    pub tokenizer: Option<Tokenizer>,
}

impl Models {
    pub fn frames_per_second(&self) -> f64 {
        f64::from(self.codec.rate) / self.codec.frame_samples as f64
    }

    fn tokenize(&self, text: &str) -> Result<Vec<u32>, String> {
        match &self.tokenizer {
            Some(tokenizer) => tokenizer.encode(text).map_err(|error| error.to_string()),
            None => Ok(text.bytes().step_by(BYTES_PER_TOKEN).map(u32::from).collect()),
        }
    }
}

pub(super) struct Prompter<'a> {
    models: &'a Models,
    options: &'a SpeakOptions,
    /// To CSM.
    speaker: u32,
    own_sample: Vec<Turn>,
}

impl<'a> Prompter<'a> {
    /// Refuses options that the model cannot honour, even if there turns out to be nothing to say.
    pub fn new(models: &'a Models, options: &'a SpeakOptions) -> Result<Self, Error> {
        let mut turns = options.sample().into_iter().chain(options.context.iter().map(|(_, turn)| turn));
        if options.sample().is_some() && !models.voice.abilities.clones {
            return Err(cannot_clone());
        } else if !options.context.is_empty() && models.voice.family != Family::Csm {
            return Err(Error::Options("only CSM takes the earlier turns of a conversation".into()));
        } else if turns.any(|turn| turn.codebooks != models.voice.codebooks) {
            return Err(Error::Options("the recording was encoded for another model".into()));
        }
        let speaker = options.name().and_then(|name| name.parse().ok()).unwrap_or(0);
        let prompter = Self { models, options, speaker, own_sample: Vec::new() };
        prompter.utterance("a", 1, 0).map(|_| prompter)
    }

    /// Frames that the codec should decode, unheard, before the first.
    pub fn primer(&self) -> &'a [u32] {
        self.options.sample().filter(|_| self.models.voice.family != Family::Csm).map_or(&[], |sample| &sample.codes)
    }

    /// The prompt of a piece. Turns of the conversation are left out, the oldest first, to make room for `frames`.
    pub fn utterance(&self, text: &str, frames: usize, seed: u64) -> Result<Utterance, Error> {
        let (Self { models, options, .. }, model) = (self, &self.models.voice);
        let voice = self.given_sample();
        let mut context = options.context.as_slice();
        let mut rows = 0;
        let fitting = context.iter().rev().take_while(|(_, turn)| {
            rows += turn.codes.len() / turn.codebooks;
            rows < model.context
        });
        context = &context[context.len() - fitting.count()..];
        loop {
            let is_in_context = |sample: &Turn| context.iter().any(|(_, turn)| std::ptr::eq(turn, sample));
            let turns: Vec<_> = (voice.filter(|sample| !is_in_context(sample)).map(|sample| sample.by(self.speaker)))
                .into_iter()
                .chain(context.iter().map(|(speaker, turn)| turn.by(*speaker)))
                .chain(self.own_sample.iter().map(|turn| turn.by(self.speaker)))
                .collect();
            let request = VoiceRequest {
                text,
                speaker: options.name(),
                language: options.language_name(),
                instruction: options.instruction.as_deref(),
                speaker_vector: options.sample().and_then(|sample| sample.speaker_vector.as_deref()),
                turns: &turns,
                layout: None,
            };
            let utterance =
                model.utterance(&request, &|text| models.tokenize(text), options.sampling(model.sampling), seed)?;
            match context {
                [_, later @ ..] if utterance.end().saturating_add(frames) > model.context => context = later,
                _ if utterance.end() <= model.context => return Ok(utterance),
                _ => {
                    let (rows, most) = (utterance.end(), model.context);
                    let cause = format!("the voice and one piece of text take {rows} rows, but the context has {most}");
                    return Err(Error::Context(format!("{cause}; use a shorter sample or instruction")));
                }
            }
        }
    }

    /// Takes a piece that the model ended properly.
    pub fn remember(&mut self, text: String, codes: Vec<u32>) {
        let VoiceModel { abilities, codebooks, context, .. } = &self.models.voice;
        let frames = self.own_sample.iter().map(|turn| turn.codes.len() / codebooks).sum::<usize>();
        let has_voice = !abilities.speakers.is_empty() || self.given_sample().is_some();
        let is_enough = frames as f64 >= OWN_SAMPLE_SECONDS * self.models.frames_per_second();
        // No text has more tokens than bytes.
        let bytes = text.len() + self.own_sample.iter().map(|turn| turn.text.len()).sum::<usize>();
        let leaves_room = frames + codes.len() / codebooks + bytes <= context / 2;
        if !has_voice && !is_enough && leaves_room {
            self.own_sample.push(Turn { text, codes: codes.into(), codebooks: *codebooks, speaker_vector: None });
        }
    }

    /// The caller's recording of this voice, which is never left out: the sample, or the speaker's last turn.
    fn given_sample(&self) -> Option<&'a Turn> {
        let last_turn = self.options.context.iter().rfind(|(speaker, _)| *speaker == self.speaker);
        self.options.sample().or(last_turn.map(|(_, turn)| turn))
    }
}
