//! Narrowing down logits, and drawing a token from them.

use antiphon_graph::Sampling;

use crate::{math::largest, panels::Aligned, simd::Simd};

/// Logits are searched a stretch at a time, which keeps the scalar search short.
const STRETCH: usize = 64;
/// A token whose logit is this many temperatures below the best cannot win a draw, nor do all such matter to a sum.
const HOPELESS: f32 = 28.0;

/// Applies the adjustments, and takes every forbidden token's logit to minus infinity.
pub fn restrict(logits: &mut [f32], suppressed: &[u32], sampling: &Sampling) {
    for change in sampling.adjustments {
        logits[change.token as usize] = change.apply(logits[change.token as usize]);
    }
    for (logits, &word) in logits.chunks_mut(32).zip(sampling.allowed.unwrap_or_default()) {
        for (bit, logit) in logits.iter_mut().enumerate() {
            *logit = if word >> bit & 1 == 0 { f32::NEG_INFINITY } else { *logit };
        }
    }
    for &token in suppressed.iter().chain(sampling.banned.iter().flatten()) {
        logits.get_mut(token as usize).into_iter().for_each(|logit| *logit = f32::NEG_INFINITY);
    }
}

/// Writes the first places where `values` reach `floor`, as many as fit in `found`, and returns their number.
#[inline(always)]
pub fn at_least<S: Simd>(simd: S, values: &[f32], floor: f32, found: &mut [u32]) -> usize {
    let mut count = 0;
    for (stretch, start) in values.chunks(STRETCH).zip((0..).step_by(STRETCH)) {
        if count < found.len() && largest(simd, stretch) >= floor {
            let places = (start..).zip(stretch).filter(|&(_, &value)| value >= floor);
            count += found[count..].iter_mut().zip(places).map(|(slot, (place, _))| *slot = place).count();
        }
    }
    count
}

/// Draw `number` of the row at `position` from `logits`, whose largest is `top`, at a temperature above zero.
#[inline(always)]
pub fn draw<S: Simd>(
    simd: S,
    logits: &[f32],
    top: f32,
    sampling: &Sampling,
    (position, number): (usize, usize),
    scratch: &mut Aligned,
) -> usize {
    let (mut floor, count) = (top - HOPELESS * sampling.temperature, sampling.top_k as usize);
    // At least k tokens reach the kth largest of the stretches' peaks.
    let peaks = scratch.take::<f32>(logits.len().div_ceil(STRETCH));
    if (1..=peaks.len()).contains(&count) {
        for (peak, stretch) in peaks.iter_mut().zip(logits.chunks(STRETCH)) {
            *peak = largest(simd, stretch);
        }
        floor = floor.max(*peaks.select_nth_unstable_by(count - 1, |a, b| b.total_cmp(a)).1);
    }
    let tokens = scratch.take::<u32>(logits.len());
    let found = at_least(simd, logits, floor, tokens);
    draw_among(&mut tokens[..found], logits, top, sampling, (position, number))
}

fn draw_among(
    mut tokens: &mut [u32],
    logits: &[f32],
    top: f32,
    sampling: &Sampling,
    (position, number): (usize, usize),
) -> usize {
    let logit = |token: u32| logits[token as usize];
    let likelier = |a: &u32, b: &u32| logit(*b).total_cmp(&logit(*a));
    let weight = |token: u32| ((logit(token) - top) / sampling.temperature).exp();
    let mut floor = top + sampling.min_p.ln() * sampling.temperature;
    if (1..tokens.len()).contains(&(sampling.top_k as usize)) {
        let last = logit(*tokens.select_nth_unstable_by(sampling.top_k as usize - 1, likelier).1);
        let dropped = tokens.iter().filter(|&&token| logit(token) < last).count();
        if dropped > 0 {
            tokens.select_nth_unstable_by(tokens.len() - dropped, likelier);
        }
        tokens = tokens.split_at_mut(tokens.len() - dropped).0;
    }
    if sampling.top_p < 1.0 && !tokens.is_empty() {
        let mass = |tokens: &[u32]| tokens.iter().map(|&token| f64::from(weight(token))).sum::<f64>();
        // Halving finds the token that completes the share without sorting the rest.
        let (mut wanted, mut open) = (f64::from(sampling.top_p) * mass(tokens), &mut *tokens);
        while open.len() > 1 {
            open.select_nth_unstable_by(open.len() / 2, likelier);
            let (likely, unlikely) = open.split_at_mut(open.len() / 2);
            let share = mass(likely);
            (wanted, open) = if share >= wanted { (wanted, likely) } else { (wanted - share, unlikely) };
        }
        floor = floor.max(logit(open[0]));
    }
    let (key, mut best, mut best_ratio) = (sampling.key(position), tokens.first().copied().unwrap_or(0), 0.0);
    for &token in tokens.iter().filter(|&&token| logit(token) >= floor) {
        let (weight, uniform) = (weight(token), Sampling::uniform(key, token + number as u32 * Sampling::DRAW_STRIDE));
        // Most tokens lose even to the shortest wait that their draw allows, which spares the logarithm.
        if weight > best_ratio * uniform && weight / Sampling::wait(uniform) > best_ratio {
            (best, best_ratio) = (token, weight / Sampling::wait(uniform));
        }
    }
    best as usize
}
