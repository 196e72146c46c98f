//! When each token was spoken, from where the decoder's cross-attention looked while predicting it.

use std::ops::Range;

use antiphon_audio::Piece;
use antiphon_models::Alignment;

/// How many heads to trust when the model's makers picked none.
const SHARPEST_HEADS: usize = 6;

/// The sample at which each of `rows` tokens starts. Each head has a row of weights for each token.
pub fn token_starts(heads: &[Vec<f32>], alignment: Alignment, rows: usize, samples: usize) -> Vec<usize> {
    let frames = (samples / alignment.hop).clamp(1, alignment.span);
    let rows_of = |head: usize| heads[head].chunks_exact(alignment.span).map(move |row| &row[..frames]);
    let mut chosen: Vec<usize> = (0..heads.len()).collect();
    if !alignment.curated {
        // A head that follows the audio looks at few frames for each token, and at other frames for the next.
        let sharpness = |head: usize| {
            let pairs = rows_of(head).zip(rows_of(head).skip(1));
            pairs.map(|(a, b)| a.iter().zip(b).map(|(a, b)| (a - b) * (a - b)).sum::<f32>().sqrt()).sum::<f32>()
        };
        chosen.sort_by_cached_key(|&head| std::cmp::Reverse(sharpness(head).to_bits()));
        chosen.truncate(SHARPEST_HEADS);
    }
    // Each frame votes for the tokens that attend to it more than the others do.
    let (mut votes, mut weights) = (vec![0.0; rows * frames], Vec::new());
    for head in chosen {
        let (mut means, mut squares) = (vec![0.0; frames], vec![0.0; frames]);
        weights.clear();
        for row in rows_of(head) {
            let factor = row.iter().sum::<f32>().max(f32::MIN_POSITIVE).recip();
            weights.extend(row.iter().map(|weight| weight * factor));
            for ((mean, square), weight) in means.iter_mut().zip(&mut squares).zip(row) {
                *mean += weight * factor / rows as f32;
                *square += (weight * factor).powi(2) / rows as f32;
            }
        }
        let scales: Vec<f32> =
            squares.iter().zip(&means).map(|(square, mean)| (square - mean * mean).max(1e-20).sqrt().recip()).collect();
        for (votes, weights) in votes.chunks_exact_mut(frames).zip(weights.chunks_exact(frames)) {
            for (((vote, weight), mean), scale) in votes.iter_mut().zip(weights).zip(&means).zip(&scales) {
                *vote += (weight - mean) * scale;
            }
        }
    }
    warp(votes, frames).into_iter().map(|frame| frame * alignment.hop).collect()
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

/// A word's start and end in the file. Warping gives every pause to some word, so this keeps only the stretch of
/// speech that `samples` overlaps most.
pub fn file_times(piece: &Piece, samples: Range<usize>) -> (f64, f64) {
    let overlaps = piece.speech().iter().map(|speech| speech.start.max(samples.start)..speech.end.min(samples.end));
    let spoken = overlaps.filter(|overlap| !overlap.is_empty()).max_by_key(Range::len).unwrap_or(samples);
    (piece.file_time(spoken.start), piece.file_time(spoken.end))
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
            assert_eq!(token_starts(&heads, Alignment { span, hop: 10, curated }, 4, 400), [0, 70, 90, 300]);
        }
    }
}
