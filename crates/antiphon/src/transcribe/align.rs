//! When each token was spoken, from where the decoder's cross-attention looked while predicting it.

use std::ops::Range;

use antiphon_audio::Piece;
use antiphon_models::Alignment;

use super::{Word, language::likeliest, words::Spelled};

/// How many heads to trust when the model's makers picked none.
const SHARPEST_HEADS: usize = 6;
/// Samples by which a word may stick out of the detected speech.
const SPEECH_MARGIN: usize = 2400;

/// The attention of a piece's tokens, and of the end token after them, over its frames.
pub struct Gaze<'a> {
    /// The heads that follow the audio, each with a row of `alignment.span` weights per token.
    heads: Vec<&'a [f32]>,
    alignment: Alignment,
    frames: usize,
}

impl<'a> Gaze<'a> {
    /// `samples` is the piece's length; frames beyond it are padding.
    pub fn new(heads: &'a [Vec<f32>], alignment: Alignment, samples: usize) -> Self {
        let mut gaze =
            Self { heads: Vec::new(), alignment, frames: (samples / alignment.hop).clamp(1, alignment.span) };
        let mut heads: Vec<_> = heads.iter().map(Vec::as_slice).collect();
        if !alignment.curated {
            // A head that follows the audio looks at few frames for each token, and at other frames for the next.
            let sharpness =
                |head| gaze.rows(head).zip(gaze.rows(head).skip(1)).map(|(a, b)| distance(a, b)).sum::<f32>();
            heads.sort_by_cached_key(|head| std::cmp::Reverse(sharpness(head).to_bits()));
            heads.truncate(SHARPEST_HEADS);
        }
        gaze.heads = heads;
        gaze
    }

    fn rows(&self, head: &'a [f32]) -> impl Iterator<Item = &'a [f32]> + use<'a> {
        let frames = self.frames;
        head.chunks_exact(self.alignment.span).map(move |row| &row[..frames])
    }

    fn tokens(&self) -> usize {
        self.heads[0].len() / self.alignment.span
    }

    /// The sample that each token attends to most. Unlike [`starts`](Self::starts), these may go backwards or
    /// leave gaps, which shows where the model lost its place.
    pub fn peaks(&self, piece: &Piece) -> Vec<usize> {
        // Heads rest on silence when they have nothing to look for, so only frames near speech count.
        let hop = self.alignment.hop;
        let near_speech = |frame: usize| {
            piece.speech_in((frame * hop).saturating_sub(SPEECH_MARGIN)..frame * hop + SPEECH_MARGIN) > 0
        };
        let handicaps: Vec<f32> =
            (0..self.frames).map(|frame| if near_speech(frame) { 0.0 } else { f32::NEG_INFINITY }).collect();
        let mut totals = handicaps.repeat(self.tokens());
        for head in &self.heads {
            for (totals, row) in totals.chunks_exact_mut(self.frames).zip(self.rows(head)) {
                totals.iter_mut().zip(row).for_each(|(total, weight)| *total += weight);
            }
        }
        let raw: Vec<_> =
            totals.chunks_exact(self.frames).map(|row| likeliest(row).unwrap_or(0) * self.alignment.hop).collect();
        // A lone token often glances somewhere else; the median with its neighbours ignores that.
        let mut peaks = raw.clone();
        for (peak, &[before, own, after]) in peaks.iter_mut().skip(1).zip(raw.array_windows()) {
            *peak = own.clamp(before.min(after), before.max(after));
        }
        peaks
    }

    /// The sample at which each token starts.
    pub fn starts(&self) -> Vec<usize> {
        let (tokens, frames) = (self.tokens(), self.frames);
        // Each frame votes for the tokens that attend to it more than the others do.
        let (mut votes, mut weights) = (vec![0.0; tokens * frames], Vec::new());
        for head in &self.heads {
            let (mut means, mut squares) = (vec![0.0; frames], vec![0.0; frames]);
            weights.clear();
            for row in self.rows(head) {
                let factor = row.iter().sum::<f32>().max(f32::MIN_POSITIVE).recip();
                weights.extend(row.iter().map(|weight| weight * factor));
                for ((mean, square), weight) in means.iter_mut().zip(&mut squares).zip(row) {
                    *mean += weight * factor / tokens as f32;
                    *square += (weight * factor).powi(2) / tokens as f32;
                }
            }
            let scales: Vec<f32> = squares
                .iter()
                .zip(&means)
                .map(|(square, mean)| (square - mean * mean).max(1e-20).sqrt().recip())
                .collect();
            for (votes, weights) in votes.chunks_exact_mut(frames).zip(weights.chunks_exact(frames)) {
                for (((vote, weight), mean), scale) in votes.iter_mut().zip(weights).zip(&means).zip(&scales) {
                    *vote += (weight - mean) * scale;
                }
            }
        }
        warp(votes, frames).into_iter().map(|frame| frame * self.alignment.hop).collect()
    }
}

/// The Euclidean distance, summed in lanes so that it vectorises.
fn distance(a: &[f32], b: &[f32]) -> f32 {
    let mut lanes = [0.0; 16];
    for (a, b) in a.chunks(16).zip(b.chunks(16)) {
        lanes.iter_mut().zip(a.iter().zip(b)).for_each(|(lane, (a, b))| *lane += (a - b) * (a - b));
    }
    lanes.iter().sum::<f32>().sqrt()
}

/// Dynamic time warping: the frame at which each row begins, on the monotonic path that gathers the most votes.
fn warp(mut votes: Vec<f32>, frames: usize) -> Vec<usize> {
    let rows = votes.len() / frames;
    let best_before = |totals: &[f32], row: usize, frame: usize| {
        let total = |row: usize, frame: usize| (totals[row * frames + frame], row, frame);
        match (row, frame) {
            (0, 0) => (0.0, 0, 0),
            (0, _) => total(0, frame - 1),
            (_, 0) => total(row - 1, 0),
            _ => [total(row - 1, frame), total(row, frame - 1)]
                .into_iter()
                .fold(total(row - 1, frame - 1), |a, b| if b.0 > a.0 { b } else { a }),
        }
    };
    for row in 0..rows {
        for frame in 0..frames {
            votes[row * frames + frame] += best_before(&votes, row, frame).0;
        }
    }
    let (mut starts, mut row, mut frame) = (vec![0; rows], rows - 1, frames - 1);
    while row > 0 {
        starts[row] = frame;
        (_, row, frame) = best_before(&votes, row, frame);
    }
    starts
}

/// Times the words of `piece`. Without the `starts` of their tokens, they become one long word.
pub fn time(words: Vec<Spelled>, starts: Option<&[usize]>, piece: &Piece) -> Vec<Word> {
    let word = |text, samples: Range<usize>| Word {
        start: piece.file_time(samples.start),
        end: piece.file_time(samples.end),
        text,
    };
    let Some(starts) = starts else {
        let spoken = piece.speech().iter().cloned().reduce(|first, last| first.start..last.end).unwrap_or(0..0);
        return Vec::from_iter(
            (!words.is_empty()).then(|| word(words.into_iter().map(|word| word.text).collect(), spoken)),
        );
    };
    let timed = words.into_iter().map(|Spelled { text, tokens }| {
        let (start, end) = (starts[tokens.start], starts[tokens.end]);
        // Warping gives every pause to some word, so keep only the stretch of speech that it overlaps most.
        let overlaps = piece.speech().iter().map(|speech| speech.start.max(start)..speech.end.min(end));
        word(text, overlaps.filter(|overlap| !overlap.is_empty()).max_by_key(Range::len).unwrap_or(start..end))
    });
    timed.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_start_where_their_attention_does() {
        let (starts, span) = ([0, 7, 9, 30, 40], 50);
        let row = |token: usize| {
            (0..span).map(move |frame| if (starts[token]..starts[token + 1]).contains(&frame) { 1.0 } else { 1e-3 })
        };
        let heads = [(0..4).flat_map(row).collect(), vec![0.02; 4 * span]];
        for curated in [true, false] {
            let gaze = Gaze::new(&heads, Alignment { span, hop: 10, curated }, 400);
            assert_eq!(
                (gaze.starts(), gaze.peaks(&Piece::whole(vec![0.0; 400]))),
                (vec![0, 70, 90, 300], vec![0, 70, 90, 300])
            );
        }
    }
}
