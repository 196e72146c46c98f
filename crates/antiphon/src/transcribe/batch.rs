//! The pieces that the model is working on. A piece joins when a slot is free and leaves when its text ends, so
//! each step reads the weights once for all of them.

use antiphon_audio::{Piece, SPEECH_RATE};
use antiphon_graph::{Call, Input, Sampling, Segment};
use antiphon_models::Prompts;

use super::{
    TranscribeOptions, Transcriber,
    feed::Work,
    language,
    outcome::{Outcome, conclude},
    review::{self, Repetition},
};
use crate::Error;

/// A piece that waits for a slot.
pub struct Job {
    pub input: usize,
    pub work: Work,
    /// Known if the caller gave it, or this is half of a piece that was already heard.
    pub language: Option<usize>,
    /// Whether the model skipped this audio, or lost its place in it, when it was part of a longer piece.
    pub doubted: bool,
}

/// A piece in a slot.
pub struct Stream {
    pub input: usize,
    pub piece: Piece,
    pub slot: usize,
    pub language: usize,
    pub doubted: bool,
    /// The model's probability that nobody speaks.
    pub no_speech: f32,
    /// The prompt, then the text.
    pub tokens: Vec<u32>,
    pub prompt_len: usize,
    /// Of all the choices so far.
    pub log_probability: f32,
    pub stop: Option<Stop>,
    /// Tokens that the model has read.
    position: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Stop {
    Ended,
    /// It ran on for too long, or kept repeating itself.
    Cut,
}

impl Stream {
    pub fn text(&self) -> &[u32] {
        &self.tokens[self.prompt_len..]
    }

    fn speech_seconds(&self) -> f32 {
        self.piece.speech_in(0..usize::MAX) as f32 / SPEECH_RATE as f32
    }
}

pub struct Batch {
    streams: Vec<Stream>,
    free_slots: Vec<usize>,
    // The arguments of a call, kept so that a step allocates nothing.
    segments: Vec<Segment>,
    tokens: Vec<u32>,
    sampling: Vec<Sampling<'static>>,
    features: Vec<f32>,
}

impl Batch {
    pub fn new(slots: usize) -> Self {
        let free_slots = (0..slots).rev().collect();
        Self {
            streams: Vec::new(),
            free_slots,
            segments: Vec::new(),
            tokens: Vec::new(),
            sampling: Vec::new(),
            features: Vec::new(),
        }
    }

    pub fn free(&self) -> usize {
        self.free_slots.len()
    }

    pub fn is_empty(&self) -> bool {
        self.streams.is_empty()
    }

    /// Encodes `jobs` into free slots. `detect` gives a language from an input's number, the logits after the
    /// start token, and the seconds of speech.
    pub fn admit(
        &mut self,
        transcriber: &mut Transcriber,
        options: &TranscribeOptions,
        jobs: Vec<Job>,
        mut detect: impl FnMut(usize, &Prompts, &[f32], f32) -> usize,
    ) -> Result<(), Error> {
        let (Transcriber { model, session, .. }, first) = (transcriber, self.streams.len());
        let known: Vec<_> = jobs.iter().map(|job| job.language).collect();
        self.segments.clear();
        self.features.clear();
        for Job { input, work, language, doubted } in jobs {
            let slot = self.free_slots.pop().expect("no more jobs than free slots");
            session.reset(slot);
            self.segments.push(Segment { slot, position: 0, len: work.features().len() / model.front_end.width() });
            self.features.extend_from_slice(work.features());
            self.streams.push(Stream {
                input,
                piece: work.piece,
                slot,
                language: language.unwrap_or(0),
                no_speech: 0.0,
                tokens: vec![model.start],
                prompt_len: 1,
                position: 0,
                log_probability: 0.0,
                doubted,
                stop: None,
            });
        }
        session.run(&Call::new(model.programs.encode, &self.segments, Input::Values(&self.features)))?;
        let Some(prompts) = &model.prompts else { return Ok(()) };

        self.segments.iter_mut().for_each(|segment| segment.len = 1);
        let starts = vec![model.start; known.len()];
        let logits = &session.run(&Call::new(model.programs.logits, &self.segments, Input::Tokens(&starts)))?.values[0];
        for ((stream, logits), known) in
            self.streams[first..].iter_mut().zip(logits.chunks(logits.len() / starts.len())).zip(known)
        {
            stream.no_speech =
                language::softmax(logits.iter().copied()).get(prompts.no_speech as usize).copied().unwrap_or(0.0);
            stream.language = known.unwrap_or_else(|| detect(stream.input, prompts, logits, stream.speech_seconds()));
            stream.tokens.extend(language::prompt(prompts, stream.language, options.translate));
            (stream.position, stream.prompt_len) = (1, stream.tokens.len());
        }
        Ok(())
    }

    /// Adds a token to every piece, and returns the input's number and the outcome of each that ended.
    pub fn step(
        &mut self,
        transcriber: &mut Transcriber,
        options: &TranscribeOptions,
    ) -> Result<Vec<(usize, Outcome)>, Error> {
        if self.streams.is_empty() {
            return Ok(Vec::new());
        }
        let Transcriber { model, session, .. } = transcriber;
        self.segments.clear();
        self.tokens.clear();
        self.sampling.clear();
        for stream in &self.streams {
            let unread = &stream.tokens[stream.position..];
            self.segments.push(Segment { slot: stream.slot, position: stream.position, len: unread.len() });
            self.tokens.extend_from_slice(unread);
            self.sampling.push(match (options.exact_tokens, stream.text()) {
                (Some(_), _) => Sampling { banned: [Some(model.end), None], ..Sampling::default() },
                (None, []) => Sampling { banned: model.banned_first, ..Sampling::default() },
                (None, _) => Sampling::default(),
            });
        }
        let call = Call {
            sampling: &self.sampling,
            ..Call::new(model.programs.decode, &self.segments, Input::Tokens(&self.tokens))
        };
        for (stream, choice) in self.streams.iter_mut().zip(&session.run(&call)?.choices) {
            if choice.log_probability.is_nan() {
                return Err(Error::Model(
                    "the model computed values that are not numbers; its weights may be damaged".into(),
                ));
            }
            stream.position = stream.tokens.len();
            stream.log_probability += choice.log_probability;
            stream.tokens.extend((choice.token != model.end).then_some(choice.token));
            let overlong = match options.exact_tokens {
                Some(exact) => stream.text().len() >= exact,
                None => {
                    !options.whole
                        && (stream.text().len() >= review::most_tokens(&stream.piece)
                            || Repetition::runaway(stream.text()).is_some())
                }
            };
            let cut = overlong || stream.tokens.len() >= model.max_positions;
            stream.stop = if choice.token == model.end { Some(Stop::Ended) } else { cut.then_some(Stop::Cut) };
        }
        let mut outcomes = Vec::new();
        for stream in self.streams.extract_if(.., |stream| stream.stop.is_some()) {
            self.free_slots.push(stream.slot);
            outcomes.push((stream.input, conclude(transcriber, options, stream)?));
        }
        Ok(outcomes)
    }
}
