//! One stretch of speech, from the rows of its prompt to the frame that ends it.

use std::collections::VecDeque;

use antiphon_graph::{Adjustment, Sampling};

use super::{Prompter, Tokenize, VoiceModel, VoiceRequest, VoiceSampling};
use crate::Error;

/// The channel of a token or code that a row does not have.
const ABSENT: f32 = -1.0;

/// The state of one stream between frames. Run [`rows`](Self::rows) at [`position`](Self::position) through the
/// `frame` program with [`sampling`](Self::sampling), and give the codes to [`advance`](Self::advance).
#[derive(Debug, Clone)]
pub struct Utterance {
    rows: Rows,
    position: usize,
    frames: usize,
    sequel: Sequel,
    settings: VoiceSampling,
    seed: u64,
    penalties: Vec<Adjustment>,
}

/// Rows of input.
#[derive(Debug, Clone)]
pub(super) struct Rows {
    values: Vec<f32>,
    codebooks: usize,
    width: usize,
}

/// What follows a prompt.
#[derive(Debug, Clone)]
pub(super) struct Sequel {
    /// The text that goes with the frames, a token each.
    pub queue: VecDeque<u32>,
    /// The token for frames after those.
    pub padding: Option<u32>,
    pub end: End,
}

/// The frame that ends an utterance.
#[derive(Debug, Clone, Copy)]
pub(super) enum End {
    /// One whose first code is `code`, which the first `fewest_frames` cannot have.
    First { code: u32, fewest_frames: usize },
    /// One with this code in every codebook.
    All(u32),
}

impl Rows {
    /// Adds a row with the first `codes` of a frame.
    pub fn push(&mut self, token: Option<u32>, codes: &[u32]) {
        let start = self.values.len();
        self.values.push(token.map_or(ABSENT, |token| token as f32));
        self.values.extend(codes.iter().map(|&code| code as f32));
        self.values.resize(start + 1 + self.codebooks, ABSENT);
        self.values.resize(start + self.width, 0.0);
    }

    pub fn push_speaker(&mut self, token: u32, vector: &[f32]) {
        self.push(Some(token), &[]);
        self.values.truncate(self.values.len() - vector.len());
        self.values.extend(vector);
    }

    fn len(&self) -> usize {
        self.values.len() / self.width
    }
}

impl VoiceModel {
    /// Lays out the prompt for `request`, or says what the model cannot do. The prompt may be longer than the
    /// model's [`context`](Self::context): the caller decides what to drop.
    pub fn utterance(
        &self,
        request: &VoiceRequest,
        tokenize: Tokenize,
        settings: VoiceSampling,
        seed: u64,
    ) -> Result<Utterance, Error> {
        self.check(request).map_err(Error::Request)?;
        let tokenize = |text: &str| {
            let tokens = tokenize(text)?;
            match tokens.iter().find(|&&token| token as usize >= self.text_tokens) {
                Some(token) => {
                    Err(format!("the tokenizer gives {token}, but the model has {} tokens", self.text_tokens))
                }
                None => Ok(tokens),
            }
        };
        let mut rows = Rows { values: Vec::new(), codebooks: self.codebooks, width: self.row_width };
        let sequel = match &self.prompter {
            Prompter::Csm(prompter) => prompter.write(self, request, &tokenize, &mut rows),
            Prompter::Qwen3Tts(prompter) => prompter.write(self, request, &tokenize, &mut rows),
        };
        let sequel = sequel.map_err(Error::Request)?;
        Ok(Utterance { rows, position: 0, frames: 0, sequel, settings, seed, penalties: Vec::new() })
    }

    fn check(&self, request: &VoiceRequest) -> Result<(), String> {
        let Self { abilities, codebooks, entries, .. } = self;
        let is_sound = |codes: &[u32]| {
            codes.len().is_multiple_of(*codebooks) && codes.iter().all(|&code| (code as usize) < *entries)
        };
        if request.instruction.is_some_and(|text| !text.trim().is_empty()) && !abilities.instructions {
            Err("this model takes no instruction; the 1.7B CustomVoice and VoiceDesign models of Qwen3-TTS do".into())
        } else if request.speaker_vector.is_some_and(|vector| Some(vector.len()) != abilities.speaker_vector) {
            Err("the speaker's vector does not come from this model's speaker encoder".into())
        } else if !request.turns.iter().all(|turn| is_sound(turn.codes)) {
            Err(format!("earlier speech must be whole frames of {codebooks} codes below {entries}"))
        } else {
            Ok(())
        }
    }
}

impl Utterance {
    /// What the model has yet to read: at first the prompt, and then the last frame.
    pub fn rows(&self) -> &[f32] {
        &self.rows.values
    }

    /// The position of the first of those rows.
    pub fn position(&self) -> usize {
        self.position
    }

    /// The position after the last of those rows. It must not pass the model's context.
    pub fn end(&self) -> usize {
        self.position + self.rows.len()
    }

    /// The frames of sound so far.
    pub fn frames(&self) -> usize {
        self.frames
    }

    /// The two settings of the next frame.
    pub fn sampling(&self) -> [Sampling<'_>; 2] {
        let banned = match self.sequel.end {
            End::First { code, fewest_frames } if self.frames < fewest_frames => [Some(code), None],
            _ => [None; 2],
        };
        let first = Sampling { banned, adjustments: &self.penalties, ..self.settings.first.with_seed(self.seed) };
        [first, self.settings.rest.with_seed(self.seed)]
    }

    /// Takes the codes that were drawn. False means that they are no sound, but the mark that the speech has ended.
    pub fn advance(&mut self, codes: &[u32]) -> bool {
        let has_ended = match self.sequel.end {
            End::First { code, .. } => codes[0] == code,
            End::All(end) => codes.iter().all(|&code| code == end),
        };
        if has_ended {
            return false;
        }
        let divisor = self.settings.repetition_penalty;
        if let Err(at) = self.penalties.binary_search_by_key(&codes[0], |penalty| penalty.token)
            && divisor != 1.0
        {
            self.penalties.insert(at, Adjustment { token: codes[0], divisor, term: 0.0 });
        }
        (self.position, self.frames) = (self.end(), self.frames + 1);
        self.rows.values.clear();
        self.rows.push(self.sequel.queue.pop_front().or(self.sequel.padding), codes);
        true
    }
}
