//! Whether to trust what the model made of a piece.
//!
//! These models fail in two ways: they repeat themselves, and they skip speech. Their attention shows both. A real
//! repeat moves on through the audio and an invented one does not; skipped speech is a stretch that no token
//! attends to. Either way the piece is cut up and heard again. The parts never overlap, so a false alarm costs time
//! but cannot double a word.

use std::ops::Range;

use antiphon_audio::{Piece, SPEECH_RATE};

const SECOND: usize = SPEECH_RATE as usize;
/// A stretch of tokens must go on repeating itself for this many to count.
const LEAST_RUN: usize = 3;
/// Decoding stops once a stretch has been repeated this often, and for this many tokens.
const RUNAWAY_REPEATS: usize = 3;
const RUNAWAY_RUN: usize = 16;
/// Samples that the quickest speaker takes for a token.
const QUICKEST_TOKEN: usize = SECOND / 20;
/// Samples that an ordinary speaker takes for a token.
const ORDINARY_TOKEN: usize = SECOND / 4;
/// Tokens on each side of a gap that may belong in it.
const NEIGHBOURS: usize = 4;
/// Samples of silence that set an utterance apart. However short, one that no token attends to was skipped.
const UTTERANCE_PAUSE: usize = SECOND * 3 / 2;
/// A gap with speech enough for this many tokens was skipped.
const SKIPPED_TOKENS: usize = 5;
/// Ordinary speech, without its pauses, has more than this. A script of syllables takes three bytes for each.
const ORDINARY_BYTES_PER_SECOND: usize = 13;

/// A stretch of `period` tokens that the last `run` tokens go on repeating.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Repetition {
    pub period: usize,
    pub run: usize,
}

impl Repetition {
    /// Those that `tokens` end in, with at least one whole repeat.
    fn ending(tokens: &[u32]) -> impl Iterator<Item = Self> {
        let run =
            |period| tokens.iter().rev().zip(tokens.iter().rev().skip(period)).take_while(|(a, b)| a == b).count();
        (1..=tokens.len() / 2)
            .map(move |period| Self { period, run: run(period) })
            .filter(|found| found.run >= found.period.max(LEAST_RUN))
    }

    /// One that `tokens` end in and that shows no sign of stopping.
    pub fn runaway(tokens: &[u32]) -> Option<Self> {
        Self::ending(tokens).find(|found| found.run >= RUNAWAY_RUN.max(RUNAWAY_REPEATS * found.period))
    }
}

/// Every repeat in `tokens`, as the range of its second saying.
fn repeats(tokens: &[u32]) -> impl Iterator<Item = Range<usize>> {
    (1..=tokens.len()).filter_map(|end| Repetition::ending(&tokens[..end]).next().map(|found| end - found.period..end))
}

/// The bytes of `text`, were its digits written out.
pub fn spoken_len(text: &str) -> usize {
    text.len() + text.matches(char::is_numeric).count() * " seven".len()
}

/// Whether the text alone gives reason to look at its attention: it repeats itself, or is short for its speech.
pub fn is_suspicious(tokens: &[u32], bytes: usize, piece: &Piece) -> bool {
    bytes * SECOND < ORDINARY_BYTES_PER_SECOND * piece.speech_in(0..usize::MAX) || repeats(tokens).next().is_some()
}

/// Whether a text of this [`spoken_len`] is the stock phrase that these models give for music: far too short for
/// the sound in `piece`, which is not like a voice either.
pub fn is_stock_phrase(bytes: usize, piece: &Piece) -> bool {
    let all = 0..piece.samples().len();
    2 * bytes * SECOND < ORDINARY_BYTES_PER_SECOND * piece.speech_in(all.clone()) && !piece.has_syllables(all)
}

/// Whether some repeat in `tokens` does not come after what it repeats. `peaks` has each token's place in samples.
pub fn has_invented_repeat(tokens: &[u32], peaks: &[usize], piece: &Piece) -> bool {
    repeats(tokens).any(|second| {
        let period = second.len();
        let moved_on =
            second.filter(|&at| piece.speech_in(peaks[at - period]..peaks[at]) >= period * QUICKEST_TOKEN).count();
        3 * moved_on < 2 * period
    })
}

/// Where a spoken token was heard.
#[derive(Clone, Copy)]
pub struct Mark {
    pub sample: usize,
    /// Part of a number, which may take far longer to say than to write.
    pub numeral: bool,
}

/// Where to cut `piece` so that the speech that no token accounts for stands alone, in order.
pub fn cuts_around_skips(mut marks: Vec<Mark>, piece: &Piece) -> Vec<usize> {
    let len = piece.samples().len();
    marks.iter_mut().for_each(|mark| mark.sample = mark.sample.max(1));
    marks.extend([0, len].map(|sample| Mark { sample, numeral: false }));
    marks.sort_by_key(|mark| mark.sample);
    let speech_between = |first: usize, last: usize| piece.speech_in(marks[first].sample..marks[last].sample);
    let mut strides: Vec<usize> = (1..marks.len()).map(|at| speech_between(at - 1, at)).collect();
    let pace = (*strides.select_nth_unstable((marks.len() - 2) / 2).1).clamp(ORDINARY_TOKEN, 2 * ORDINARY_TOKEN);

    let mut cuts = Vec::new();
    for (at, [before, after]) in marks.array_windows().enumerate() {
        let (gap, speech) = (before.sample..after.sample, speech_between(at, at + 1));
        // Attention sometimes bunches a few tokens together, and then they account for the gap beside them.
        let (first, last) = (at.saturating_sub(NEIGHBOURS), (at + 1 + NEIGHBOURS).min(marks.len() - 1));
        let unexplained = speech_between(first, last).saturating_sub((last - first) * pace);
        let least = SKIPPED_TOKENS * pace * if before.numeral || after.numeral { 3 } else { 1 };
        let is_long = speech >= least && unexplained >= least / 2;
        if (is_long || holds_utterance(piece, &gap)) && piece.has_syllables(gap.clone()) {
            // Only a great deal of lost speech is worth the risk of cutting a word.
            let cut = |within: Range<usize>| {
                piece.pause_in(within.clone()).or_else(|| (speech >= 2 * least).then(|| piece.quietest_in(within)))
            };
            let reach = (gap.len() / 2).min(UTTERANCE_PAUSE);
            cuts.extend(
                (gap.start > 0).then(|| cut(gap.start.saturating_sub(ORDINARY_TOKEN)..gap.start + reach)).flatten(),
            );
            cuts.extend((gap.end < len).then(|| cut(gap.end - reach..gap.end + ORDINARY_TOKEN)).flatten());
        }
    }
    cuts.sort_unstable();
    cuts.dedup_by(|later, earlier| piece.speech_in(*earlier..*later) == 0);
    cuts.retain(|&cut| piece.speech_in(0..cut) > 0 && piece.speech_in(cut..len) > 0);
    cuts
}

/// Whether `gap` holds speech, however short, that long pauses set apart from the rest.
fn holds_utterance(piece: &Piece, gap: &Range<usize>) -> bool {
    let (len, margin) = (piece.samples().len(), UTTERANCE_PAUSE / 2);
    piece.speech().chunk_by(|a, b| b.start - a.end < UTTERANCE_PAUSE).any(|run| {
        let (start, end) = (run[0].start, run[run.len() - 1].end);
        end - start >= ORDINARY_TOKEN
            && (gap.start == 0 || gap.start + margin < start)
            && (gap.end == len || end + margin < gap.end)
    })
}

/// The most tokens that anybody can say in a piece.
pub fn most_tokens(piece: &Piece) -> usize {
    8 + piece.samples().len() / QUICKEST_TOKEN
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Places `count` tokens evenly from `start` seconds, four to a second.
    fn paced(start: f32, count: usize) -> Vec<usize> {
        (0..count).map(|token| (start * SECOND as f32) as usize + token * ORDINARY_TOKEN).collect()
    }

    fn speech(seconds: usize) -> Piece {
        Piece::whole((0..seconds * SECOND).map(|at| if at % ORDINARY_TOKEN < 2800 { 0.1 } else { 0.0 }).collect())
    }

    #[test]
    fn a_repeat_is_real_only_if_attention_moves_on() {
        let (tokens, piece) = ([9, 1, 2, 3, 1, 2, 3, 8], speech(3));
        assert!(!has_invented_repeat(&tokens, &paced(0.0, 8), &piece));
        assert!(has_invented_repeat(&tokens, &[paced(0.0, 4), paced(0.25, 4)].concat(), &piece));
    }

    #[test]
    fn only_a_long_run_is_a_runaway() {
        assert_eq!(Repetition::runaway(&[1, 2].repeat(8)), None);
        assert_eq!(Repetition::runaway(&[1, 2].repeat(9)), Some(Repetition { period: 2, run: 16 }));
    }

    #[test]
    fn a_gap_is_cut_out_unless_something_else_explains_it() {
        let cuts = |places: &[Vec<usize>], numeral, piece: &Piece| {
            cuts_around_skips(places.concat().into_iter().map(|sample| Mark { sample, numeral }).collect(), piece)
        };
        let gap = [paced(0.0, 8), paced(5.0, 12)];
        assert!(matches!(cuts(&gap, false, &speech(8))[..], [from, to] if from < 3 * SECOND && to > 3 * SECOND));
        assert_eq!(cuts(&gap, true, &speech(8)), [0; 0], "a number");
        assert_eq!(cuts(&gap, false, &Piece::whole(vec![0.1; 8 * SECOND])), [0; 0], "music");
        assert_eq!(
            cuts(&[paced(0.0, 16), vec![4 * SECOND; 4], paced(5.3, 10)], false, &speech(8)),
            [0; 0],
            "bunched tokens"
        );
    }

    #[test]
    fn any_marks_give_cuts_that_leave_speech_in_every_part() {
        let mut rng = fastrand::Rng::with_seed(4);
        for _ in 0..300 {
            let piece = speech(12).excerpt(0..rng.usize(1..12 * SECOND));
            let len = piece.samples().len();
            let marks =
                (0..rng.usize(1..9)).map(|_| Mark { sample: rng.usize(..len), numeral: rng.u8(..8) == 0 }).collect();
            let edges = [vec![0], cuts_around_skips(marks, &piece), vec![len]].concat();
            assert!(edges.array_windows().all(|&[from, to]| piece.speech_in(from..to) > 0), "{edges:?}");
        }
    }
}
