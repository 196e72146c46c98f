//! What becomes of a piece once decoding stops: its text is kept and timed, dropped, or heard again.

use std::ops::Range;

use antiphon_audio::Piece;
use antiphon_graph::{Call, Input, Segment};
use antiphon_models::FrontEnd;

use super::{
    Timestamps, TranscribeOptions, Transcriber, Word,
    align::{self, Gaze},
    batch::{Job, Stop, Stream},
    feed::Work,
    review::{self, Repetition},
    words::{self, Spelled},
};
use crate::Error;

/// Whisper's authors take a piece for silence above this probability of no speech, unless its text is likely.
const NO_SPEECH_PROBABILITY: f32 = 0.6;
const LIKELY_LOG_PROBABILITY: f32 = -1.0;
/// How many times skipped speech is heard again.
const MOST_SKIPS: usize = 4;

/// The text of a stretch of a recording, from `start` to `end` seconds.
pub struct Part {
    pub start: f64,
    pub end: f64,
    pub words: Vec<Word>,
    pub language: usize,
}

#[derive(Default)]
pub struct Outcome {
    pub input: usize,
    pub parts: Vec<Part>,
    /// The tokens of those parts.
    pub tokens: usize,
    /// What must be heard again.
    pub again: Vec<Job>,
}

impl Stream {
    fn is_silence(&self) -> bool {
        let unlikely = self.log_probability / (self.text().len() + 1) as f32 <= LIKELY_LOG_PROBABILITY;
        let silent = self.no_speech > NO_SPEECH_PROBABILITY;
        // What the model once passed over may be music or noise, so its text must convince on both counts.
        if self.skips > 0 { silent || unlikely } else { silent && unlikely }
    }

    /// Asks for `pieces` of this one to be heard.
    fn again(&self, front_end: FrontEnd, pieces: impl IntoIterator<Item = Piece>, skips: usize) -> Outcome {
        let mut extract = front_end.extractor();
        let job = |piece: Piece| Job {
            input: self.input,
            language: Some(self.language),
            skips,
            work: Work { features: extract(piece.samples()), piece },
        };
        Outcome { input: self.input, again: pieces.into_iter().map(job).collect(), ..Outcome::default() }
    }

    fn in_halves(&self, front_end: FrontEnd) -> Option<Outcome> {
        Some(self.again(front_end, <[Piece; 2]>::from(self.piece.split()?), self.skips))
    }

    /// Its words, split where speech was skipped so that what is heard there can go in between.
    fn parts(
        &self,
        mut words: &[Spelled],
        gaps: &[Range<usize>],
        peaks: &[usize],
        starts: Option<&[usize]>,
    ) -> Vec<Part> {
        let (piece, mut from) = (&self.piece, 0);
        let part = |gap: Option<&Range<usize>>| {
            let is_after = |word: &Spelled| gap.is_some_and(|gap| peaks[word.tokens.start] >= gap.end);
            let before;
            (before, words) = words.split_at(words.iter().position(is_after).unwrap_or(words.len()));
            let bounds = from..gap.map_or(piece.samples().len(), |gap| gap.start);
            from = gap.map_or(0, |gap| gap.end);
            let (start, end) = (piece.file_time(bounds.start), piece.file_time(bounds.end));
            Part { start, end, words: align::time(before, starts, bounds, piece), language: self.language }
        };
        gaps.iter().map(Some).chain([None]).map(part).collect()
    }
}

/// The stream's slot must still hold its state.
pub fn conclude(
    transcriber: &mut Transcriber,
    options: &TranscribeOptions,
    mut stream: Stream,
) -> Result<Outcome, Error> {
    let Transcriber { model, session, vocabulary, .. } = transcriber;
    let guarded = !options.whole && options.exact_tokens.is_none();
    if guarded && stream.is_silence() {
        return Ok(Outcome { input: stream.input, ..Outcome::default() });
    }
    if guarded && stream.stop == Some(Stop::Cut) {
        if let Some(outcome) = stream.in_halves(model.front_end) {
            return Ok(outcome);
        }
        // More than could have been said in so short a piece, so the repeats are the model's own.
        let invented = Repetition::runaway(stream.text()).map_or(0, |repetition| repetition.run);
        stream.tokens.truncate(stream.tokens.len() - invented);
    }

    let (piece, text) = (&stream.piece, stream.text());
    let words = words::spell(text.iter().map(|&token| vocabulary.bytes(token)));
    let bytes = words.iter().map(|word| word.text.len()).sum();
    // Without curated heads a look at the attention costs several times as much, so it needs a reason.
    let reviewed = guarded && (model.alignment.curated || review::is_suspicious(text, bytes, piece));
    let timed = options.timestamps != Timestamps::Pieces;
    let (mut peaks, mut gaps, mut starts) = (Vec::new(), Vec::new(), None);
    if (reviewed || timed) && !words.is_empty() {
        // The row that reads a token attends to the next one, and the last row to the end.
        let position = stream.prompt_len - 1;
        let tokens = &stream.tokens[position..];
        let segments = [Segment { slot: stream.slot, position, len: tokens.len() }];
        let heads = &session.run(&Call::new(model.programs.align, &segments, Input::Tokens(tokens)))?.values;
        let gaze = Gaze::new(heads, model.alignment, piece.samples().len());
        if reviewed {
            peaks = gaze.peaks(piece);
            if review::has_invented_repeat(text, &peaks, piece)
                && let Some(outcome) = stream.in_halves(model.front_end)
            {
                return Ok(outcome);
            }
            if stream.skips < MOST_SKIPS {
                let spoken: Vec<_> = words.iter().flat_map(|word| &peaks[word.tokens.clone()]).copied().collect();
                gaps = review::skipped(&spoken, piece);
            }
        }
        starts = timed.then(|| gaze.starts());
    }
    let skipped = stream.again(model.front_end, gaps.iter().map(|gap| piece.excerpt(gap.clone())), stream.skips + 1);
    Ok(Outcome { parts: stream.parts(&words, &gaps, &peaks, starts.as_deref()), tokens: text.len(), ..skipped })
}
