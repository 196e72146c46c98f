//! Sampling, by sorting every token.

use super::softmax;
use crate::{Choice, Sampling};

/// Choice number `draw` from the `logits` of the row at `position`.
pub fn choose(logits: &[f32], suppressed: &[u32], sampling: &Sampling, position: usize, draw: usize) -> Choice {
    let mut logits = logits.to_vec();
    sampling.adjustments.iter().for_each(|a| logits[a.token as usize] = a.apply(logits[a.token as usize]));
    let masked = (0..logits.len() as u32)
        .filter(|&token| sampling.allowed.is_some_and(|words| words[token as usize / 32] >> (token % 32) & 1 == 0));
    for token in masked.chain(suppressed.iter().chain(sampling.banned.iter().flatten()).copied()) {
        logits.get_mut(token as usize).into_iter().for_each(|logit| *logit = f32::NEG_INFINITY);
    }
    let mut ranked = Vec::from_iter(0..logits.len());
    ranked.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    let mut token = ranked[0];
    if sampling.temperature > 0.0 {
        let weight =
            |token: usize| (f64::from(logits[token] - logits[ranked[0]]) / f64::from(sampling.temperature)).exp();
        // The first `count`, and those that equal the last of them.
        let best =
            |count: usize| &ranked[..ranked.partition_point(|&token| logits[token] >= logits[ranked[count - 1]])];
        let kept = best(if sampling.top_k == 0 { ranked.len() } else { ranked.len().min(sampling.top_k as usize) });
        let mut wanted = f64::from(sampling.top_p) * kept.iter().map(|&token| weight(token)).sum::<f64>();
        let enough = kept.iter().position(|&token| {
            wanted -= weight(token);
            wanted <= 0.0
        });
        let kept =
            enough.map_or(kept, |last| best(last + 1)).iter().filter(|&&t| weight(t) >= f64::from(sampling.min_p));
        let wait = |token: usize| {
            f64::from(Sampling::wait(Sampling::uniform(
                sampling.key(position),
                token as u32 + draw as u32 * Sampling::DRAW_STRIDE,
            )))
        };
        token = kept.fold(token, |best, &t| if weight(t) / wait(t) > weight(best) / wait(best) { t } else { best });
    }
    let probability = softmax(logits.iter().map(|&logit| logit.into()).collect())[token];
    Choice { token: token as u32, log_probability: probability.ln() as f32 }
}
