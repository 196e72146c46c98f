//! Picks each segment's token, with one cube for each segment.

use cubecl::prelude::*;

use super::{
    Hardware, Strided, Words,
    cube::{Fold, await_inputs, cube_fold, cube_index, unit_index},
    math::{LOWEST, MASKED},
    table::segment_count,
};

/// Tokens that a unit examines in one round: one for each bit of a word.
const BATCH: usize = 32;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Choose {
    pub logits: Strided,
    pub width: usize,
    pub units: usize,
}

impl Choose {
    fn rounds(self) -> usize {
        self.width.div_ceil(BATCH * self.units)
    }

    /// The kernel's `allowed`: a word for each round and unit, with a bit for each token that it may choose.
    pub fn allowed(self, suppressed: &[u32]) -> Vec<u32> {
        let mut words = vec![0; self.rounds() * self.units];
        let place = |token: usize| {
            (token / (BATCH * self.units) * self.units + token % self.units, 1 << (token / self.units % BATCH))
        };
        (0..self.width).map(place).for_each(|(word, bit)| words[word] |= bit);
        suppressed.iter().map(|&token| place(token as usize)).for_each(|(word, bit)| words[word] &= !bit);
        words
    }
}

/// The first two words of a record in `bans` are tokens to avoid. A choice is a token and its log probability.
#[cube]
pub fn choose(
    bans: &[Words],
    allowed: &[u32],
    logits: &[f32],
    choices: &mut [u32],
    #[comptime] spec: Choose,
    #[comptime] hardware: Hardware,
) {
    let units = spec.units;
    let segment = cube_index();
    let unit = unit_index();
    if segment >= segment_count(bans) {
        terminate!();
    }
    let banned = bans[segment + 1];
    let base = segment * spec.logits.stride + spec.logits.offset;
    await_inputs(hardware);

    let mut top = LOWEST.runtime();
    let mut best = 0usize;
    let mut weight = 0.0f32;
    for round in 0..spec.rounds() {
        let first = round * (BATCH * units) + unit;
        let mut mask = allowed[round * units + unit];
        #[unroll]
        for ban in 0..2usize {
            let token = banned.extract(ban) as usize;
            if token / (BATCH * units) == round && token % units == unit {
                mask &= !(1u32 << (token / units % BATCH) as u32);
            }
        }
        let batch = comptime![spec.width.div_ceil(units).min(BATCH)];
        let mut values = Array::<f32>::new(batch);
        let mut new_top = top;
        #[unroll]
        for bit in 0..batch {
            let token = first + bit * units;
            let logit = logits[base + min(token, spec.width - 1)];
            values[bit] = select(mask & comptime![1u32 << bit] != 0, logit, MASKED);
            best = select(values[bit] > new_top, token, best);
            new_top = max(new_top, values[bit]);
        }
        weight *= (top - new_top).exp();
        top = new_top;
        #[unroll]
        for bit in 0..batch {
            weight += (values[bit] - top).exp();
        }
    }
    let highest = cube_fold(top, 1usize, units, Fold::Max, hardware);
    let weight = cube_fold(weight * (top - highest).exp(), 1usize, units, Fold::Sum, hardware);
    // The lowest token among equals. An f32 holds any token below 2^24 exactly.
    let candidate = select(top == highest, best, spec.width - 1) as f32;
    let token = -cube_fold(-candidate, 1usize, units, Fold::Max, hardware);
    if unit == 0 {
        choices[segment * 2] = token as u32;
        choices[segment * 2 + 1] = u32::reinterpret(-weight.ln());
    }
}
