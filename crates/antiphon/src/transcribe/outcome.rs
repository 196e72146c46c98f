//! What becomes of a piece once decoding stops: its text is kept and timed, dropped, or heard again.

use antiphon_audio::{Piece, SPEECH_RATE};
use antiphon_graph::{Call, Input, Segment};
use antiphon_models::FrontEnd;

use super::{
    Timestamps, TranscribeOptions, Transcriber, Word,
    align::{self, Gaze},
    batch::{Job, Stop, Stream},
    feed::Work,
    review::{self, Mark, Repetition},
    words::{self, Spelled},
};
use crate::Error;

/// Whisper's authors take a piece for silence above this probability of no speech, unless its text is likely.
const NO_SPEECH_PROBABILITY: f32 = 0.6;
const LIKELY_LOG_PROBABILITY: f32 = -1.0;
/// Samples under which a doubted piece that does not sound like a voice is not halved again. Music would otherwise
/// be halved down to single notes.
const SHORTEST_MUSIC: usize = 8 * SPEECH_RATE as usize;

/// The text of a piece that lies from `start` to `end` seconds in its recording.
pub struct Part {
    pub start: f64,
    pub end: f64,
    pub words: Vec<Word>,
    pub language: usize,
    pub tokens: usize,
}

pub enum Outcome {
    Heard(Part),
    /// These shorter pieces take its place.
    Again(Vec<Job>),
}

impl Stream {
    fn is_silence(&self) -> bool {
        let unlikely = self.log_probability / (self.text().len() + 1) as f32 <= LIKELY_LOG_PROBABILITY;
        let silent = self.no_speech > NO_SPEECH_PROBABILITY;
        // What once threw the model may be music or a cough, so its text must convince on both counts.
        if self.doubted { silent || unlikely } else { silent && unlikely }
    }

    /// Asks for `pieces` of this one to be heard, each with whether it is doubted.
    fn again(&self, front_end: FrontEnd, pieces: impl IntoIterator<Item = (Piece, bool)>) -> Outcome {
        let (mut extractor, language) = (front_end.extractor(), Some(self.language));
        let job =
            |(piece, doubted)| Job { input: self.input, language, doubted, work: Work::new(piece, &mut extractor) };
        Outcome::Again(pieces.into_iter().map(job).collect())
    }

    fn in_halves(&self, front_end: FrontEnd) -> Option<Outcome> {
        let len = self.piece.samples().len();
        if self.doubted && len < SHORTEST_MUSIC && !self.piece.has_syllables(0..len) {
            return None;
        }
        Some(self.again(front_end, <[Piece; 2]>::from(self.piece.split()?).map(|half| (half, true))))
    }

    /// What to hear instead, if `peaks` show an invented repeat or skipped speech.
    fn review(&self, front_end: FrontEnd, words: &[Spelled], peaks: &[usize]) -> Option<Outcome> {
        let piece = &self.piece;
        if review::has_invented_repeat(self.text(), peaks, piece) {
            return self.in_halves(front_end);
        }
        let marks = words.iter().flat_map(|word| {
            let numeral = word.text.contains(char::is_numeric);
            peaks[word.tokens.clone()].iter().map(move |&sample| Mark { sample, numeral })
        });
        let cuts = review::cuts_around_skips(marks.clone().collect(), piece);
        let edges = [&[0], &cuts[..], &[piece.samples().len()]].concat();
        let pieces = edges
            .array_windows()
            .map(|&[from, to]| (piece.excerpt(from..to), !marks.clone().any(|mark| (from..to).contains(&mark.sample))));
        (!cuts.is_empty()).then(|| self.again(front_end, pieces))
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
        stream.tokens.truncate(stream.prompt_len);
    } else if guarded && stream.stop == Some(Stop::Cut) {
        if let Some(outcome) = stream.in_halves(model.front_end) {
            return Ok(outcome);
        }
        // Nothing is left to try, and more than could have been said is the model's own.
        let invented = Repetition::runaway(stream.text()).map_or(0, |repetition| repetition.run);
        stream.tokens.truncate(stream.tokens.len() - invented);
    }

    let (piece, text) = (&stream.piece, stream.text());
    let mut words = words::spell(text.iter().map(|&token| vocabulary.bytes(token)));
    let bytes = words.iter().map(|word| review::spoken_len(&word.text)).sum();
    // Without curated heads a look at the attention costs several times as much, so it needs a reason.
    let reviewed = guarded && (model.alignment.curated || review::is_suspicious(text, bytes, piece));
    let (timed, mut starts) = (options.timestamps != Timestamps::Pieces, None);
    if (reviewed || timed) && !words.is_empty() {
        // The row that reads a token attends to the next one, and the last row to the end.
        let position = stream.prompt_len - 1;
        let tokens = &stream.tokens[position..];
        let segments = [Segment { slot: stream.slot, position, len: tokens.len() }];
        let heads = &session.run(&Call::new(model.programs.align, &segments, Input::Tokens(tokens)))?.values;
        let gaze = Gaze::new(heads, model.alignment, piece.samples().len());
        if reviewed && let Some(outcome) = stream.review(model.front_end, &words, &gaze.peaks(piece)) {
            return Ok(outcome);
        }
        starts = timed.then(|| gaze.starts());
    }
    if stream.doubted && review::is_stock_phrase(bytes, piece) {
        words.clear();
    }
    let (start, end) = (piece.file_time(0), piece.file_time(piece.samples().len()));
    let (tokens, words) =
        (if words.is_empty() && guarded { 0 } else { text.len() }, align::time(words, starts.as_deref(), piece));
    Ok(Outcome::Heard(Part { start, end, words, language: stream.language, tokens }))
}
