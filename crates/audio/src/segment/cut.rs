//! Chooses where to cut speech.

use std::ops::Range;

use super::{Piece, SECOND, energy};

/// A pause of this many samples surely ends a phrase; a longer one is no better.
const FULL_PAUSE: usize = SECOND;
/// Quietness is measured over `QUIET_STEPS` of `STEP` samples: 120 ms, longer than the hush before a `p` or a `t`.
const STEP: usize = SECOND / 100;
const QUIET_STEPS: usize = 12;

/// A cut inside the best pause that reaches into `allowed`. `preference` weighs a position, from 0 to 1.
pub(super) fn at_best_pause(piece: &Piece, allowed: Range<usize>, preference: impl Fn(usize) -> f64) -> Option<usize> {
    let speech = piece.speech();
    let next_starts = speech.iter().skip(1).map(|range| range.start).chain([piece.samples().len()]);
    let candidates = speech.iter().zip(next_starts).filter_map(|(before, next_start)| {
        // The edges of a pause may hold the faint end of a word.
        let len = next_start - before.end;
        let middle = (before.end + len / 4).max(allowed.start)..(next_start - len / 4).min(allowed.end);
        let score = len.min(FULL_PAUSE) as f64 * preference(middle.start.midpoint(middle.end));
        (!middle.is_empty()).then_some((score, middle))
    });
    let (_, middle) = candidates.max_by(|a, b| a.0.total_cmp(&b.0))?;
    Some(at_quietest(piece, middle))
}

/// The quietest point of `within`, which must not be empty.
pub(super) fn at_quietest(piece: &Piece, within: Range<usize>) -> usize {
    const REACH: usize = STEP * QUIET_STEPS / 2;
    let samples = piece.samples();
    let first = within.start.saturating_sub(REACH);
    let steps: Vec<f32> =
        samples[first..samples.len().min(within.end + REACH)].chunks_exact(STEP).map(energy).collect();
    let centre = within.start.midpoint(within.end);
    let points =
        steps.windows(QUIET_STEPS).enumerate().map(|(i, steps)| (first + i * STEP + REACH, steps.iter().sum()));
    points
        .filter(|(point, _)| within.contains(point))
        .min_by(|a: &(usize, f32), b| a.1.total_cmp(&b.1).then(a.0.abs_diff(centre).cmp(&b.0.abs_diff(centre))))
        .map_or(centre, |(point, _)| point)
}
