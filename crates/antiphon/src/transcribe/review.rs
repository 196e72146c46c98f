//! Whether to trust what the model made of a piece.
//!
//! These models fail in two ways: they repeat themselves, and they skip speech. Their attention shows both. A real
//! repeat moves on through the audio and an invented one does not, so that piece is cut in two and heard again.
//! Skipped speech is a stretch that no token attends to, and it is heard on its own.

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
/// Samples of speech that no one token can account for.
const SKIPPED_SPEECH: usize = SECOND * 12 / 10;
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

/// Whether the text alone gives reason to look at its attention: it repeats itself, or is short for its speech.
pub fn is_suspicious(tokens: &[u32], bytes: usize, piece: &Piece) -> bool {
    bytes * SECOND < ORDINARY_BYTES_PER_SECOND * piece.speech_in(0..usize::MAX) || repeats(tokens).next().is_some()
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

/// The stretches of `piece` whose speech no token accounts for. `peaks` has each spoken token's place in samples.
pub fn skipped(peaks: &[usize], piece: &Piece) -> Vec<Range<usize>> {
    let len = piece.samples().len();
    let mut marks: Vec<usize> = peaks.iter().map(|&peak| peak.max(1)).chain([0, len]).collect();
    marks.sort_unstable();
    let is_skipped = |at: usize| {
        // Attention sometimes bunches a few tokens together, and then they account for the gap beside them.
        let around = at.saturating_sub(NEIGHBOURS)..(at + 1 + NEIGHBOURS).min(marks.len() - 1);
        let unexplained =
            piece.speech_in(marks[around.start]..marks[around.end]).saturating_sub(around.len() * ORDINARY_TOKEN);
        piece.speech_in(marks[at]..marks[at + 1]) >= SKIPPED_SPEECH && unexplained >= SKIPPED_SPEECH / 2
    };
    let utterances = || {
        piece
            .speech()
            .chunk_by(|a, b| b.start - a.end < UTTERANCE_PAUSE)
            .map(|run| run[0].start..run[run.len() - 1].end)
    };
    let holds_utterance = |gap: Range<usize>| {
        let is_inside = |utterance: Range<usize>| {
            (gap.start == 0 || gap.start + UTTERANCE_PAUSE / 2 < utterance.start)
                && (gap.end == len || utterance.end + UTTERANCE_PAUSE / 2 < gap.end)
        };
        gap.len() > UTTERANCE_PAUSE && utterances().filter(|utterance| utterance.len() >= ORDINARY_TOKEN).any(is_inside)
    };
    let gaps = (0..marks.len() - 1).filter(|&at| is_skipped(at) || holds_utterance(marks[at]..marks[at + 1]));
    gaps.map(|at| piece.between_words(marks[at]..marks[at + 1]))
        .filter(|gap| piece.speech_in(gap.clone()) >= ORDINARY_TOKEN)
        .collect()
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
        Piece::whole(vec![0.1; seconds * SECOND])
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
    fn a_gap_is_skipped_speech_unless_its_neighbours_are_bunched() {
        let gaps = skipped(&[paced(0.0, 8), paced(6.0, 8)].concat(), &speech(8));
        assert!(
            matches!(&gaps[..], [gap] if gap.start > SECOND * 7 / 4 && gap.len() > 3 * SECOND && gap.end < 6 * SECOND)
        );
        assert!(skipped(&[vec![0; 4], paced(1.5, 10)].concat(), &speech(4)).is_empty());
    }
}
