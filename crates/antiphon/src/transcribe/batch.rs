//! The pieces that the model is working on. A piece joins when a slot is free and leaves when its text ends, so
//! each step reads the weights once for all of them.

use antiphon_audio::{Piece, SPEECH_RATE};
use antiphon_graph::{Call, Input, Sampling, Segment};
use antiphon_models::Prompts;

use super::{Timestamps, TranscribeOptions, Transcriber, Word, align, feed::Work, language, review, words};
use crate::Error;

/// Whisper's authors take a piece for silence above this probability of no speech, unless its text is likely.
const NO_SPEECH_PROBABILITY: f32 = 0.6;
const LIKELY_LOG_PROBABILITY: f32 = -1.0;

/// A piece that waits for a slot.
pub struct Job {
    pub input: usize,
    pub work: Work,
    /// Known if the caller gave it, or this is half of a piece that was already heard.
    pub language: Option<usize>,
}

/// The text of one piece.
pub struct Part {
    /// Where the piece ends in its recording, in seconds.
    pub end: f64,
    pub words: Vec<Word>,
    pub language: usize,
    pub tokens: usize,
}

pub enum Outcome {
    Heard(Part),
    /// Its text was doubtful; these halves replace it.
    Again([Job; 2]),
}

/// A piece in a slot.
struct Stream {
    input: usize,
    piece: Piece,
    slot: usize,
    language: usize,
    no_speech: f32,
    /// The prompt, then the text.
    tokens: Vec<u32>,
    prompt_len: usize,
    /// Tokens that the model has read.
    position: usize,
    log_probability: f32,
    /// Whether to listen again in halves, should the text be doubtful.
    may_retry: bool,
    stop: Option<Stop>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stop {
    Ended,
    Repeating,
    TooLong,
}

fn seconds(samples: usize) -> f32 {
    samples as f32 / SPEECH_RATE as f32
}

impl Stream {
    fn text(&self) -> &[u32] {
        &self.tokens[self.prompt_len..]
    }

    fn speech_seconds(&self) -> f32 {
        seconds(self.piece.speech().iter().map(|range| range.len()).sum())
    }
}

pub struct Batch {
    streams: Vec<Stream>,
    free_slots: Vec<usize>,
    // The arguments of a call, kept so that a step allocates nothing.
    segments: Vec<Segment>,
    tokens: Vec<u32>,
    sampling: Vec<Sampling>,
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
        for Job { input, work: Work { piece, features }, language } in jobs {
            let slot = self.free_slots.pop().expect("no more jobs than free slots");
            session.reset(slot);
            self.segments.push(Segment { slot, position: 0, len: features.len() / model.front_end.width() });
            self.features.extend(features);
            self.streams.push(Stream {
                input,
                piece,
                slot,
                language: language.unwrap_or(0),
                no_speech: 0.0,
                tokens: vec![model.start],
                prompt_len: 1,
                position: 0,
                log_probability: 0.0,
                may_retry: !options.whole && options.exact_tokens.is_none(),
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

    /// Adds a token to every piece, and returns what became of those that ended, with their input's number.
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
                (Some(_), _) => Sampling { banned: [Some(model.end), None] },
                (None, []) => Sampling { banned: model.banned_first },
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
            let most = options
                .exact_tokens
                .or((!options.whole).then(|| review::most_tokens(seconds(stream.piece.samples().len()))));
            stream.stop = if choice.token == model.end {
                Some(Stop::Ended)
            } else if stream.tokens.len() >= model.max_positions || most.is_some_and(|most| stream.text().len() >= most)
            {
                Some(Stop::TooLong)
            } else if stream.may_retry && review::repetition(stream.text()).is_some() {
                stream.may_retry = stream.piece.split().is_some();
                stream.may_retry.then_some(Stop::Repeating)
            } else {
                None
            };
        }
        let mut outcomes = Vec::new();
        for stream in self.streams.extract_if(.., |stream| stream.stop.is_some()) {
            self.free_slots.push(stream.slot);
            outcomes.push((stream.input, conclude(transcriber, options, stream)?));
        }
        Ok(outcomes)
    }
}

/// Judges and times the text of a piece whose slot still holds its state.
fn conclude(transcriber: &mut Transcriber, options: &TranscribeOptions, mut stream: Stream) -> Result<Outcome, Error> {
    let Transcriber { model, session, vocabulary, .. } = transcriber;
    if !options.whole && options.exact_tokens.is_none() {
        let likely = stream.log_probability / (stream.text().len() + 1) as f32 > LIKELY_LOG_PROBABILITY;
        let bytes = stream.text().iter().map(|&token| vocabulary.bytes(token).len()).sum();
        let doubtful = stream.stop != Some(Stop::Ended) || review::is_sparse(bytes, stream.speech_seconds());
        if stream.no_speech > NO_SPEECH_PROBABILITY && !likely {
            stream.tokens.truncate(stream.prompt_len);
        } else if let Some(halves) = doubtful.then(|| stream.piece.split()).flatten() {
            let mut extract = model.front_end.extractor();
            let job = |piece: Piece| Job {
                input: stream.input,
                language: Some(stream.language),
                work: Work { features: extract(piece.samples()), piece },
            };
            return Ok(Outcome::Again(<[Piece; 2]>::from(halves).map(job)));
        } else if let (Some(Stop::TooLong), Some((_, run))) = (stream.stop, review::repetition(stream.text())) {
            // More than could have been said, so the repeats are the model's own.
            stream.tokens.truncate(stream.tokens.len() - run);
        }
    }

    let (piece, text) = (&stream.piece, stream.text());
    let spelled = words::spell(text.iter().map(|&token| vocabulary.bytes(token)));
    let words = if options.timestamps == Timestamps::Pieces || spelled.is_empty() {
        let speech =
            piece.speech().first().zip(piece.speech().last()).map_or(0..0, |(first, last)| first.start..last.end);
        let text: String = spelled.into_iter().map(|word| word.text).collect();
        Vec::from_iter((!text.is_empty()).then(|| Word {
            start: piece.file_time(speech.start),
            end: piece.file_time(speech.end),
            text,
        }))
    } else {
        // The row that reads a token attends to the next one, and the last row to the end.
        let position = stream.prompt_len - 1;
        let tokens = &stream.tokens[position..];
        let segments = [Segment { slot: stream.slot, position, len: tokens.len() }];
        let heads = &session.run(&Call::new(model.programs.align, &segments, Input::Tokens(tokens)))?.values;
        let starts = align::token_starts(heads, model.alignment, tokens.len(), piece.samples().len());
        let time = |word: words::Spelled| {
            let (start, end) = align::file_times(piece, starts[word.tokens.start]..starts[word.tokens.end]);
            Word { start, end, text: word.text }
        };
        spelled.into_iter().map(time).collect()
    };
    Ok(Outcome::Heard(Part {
        end: piece.file_time(piece.samples().len()),
        words,
        language: stream.language,
        tokens: text.len(),
    }))
}
