//! Choosing the next token.
//!
//! Rounding in the output head alone decides a good part of all close calls. So when several tokens come near the
//! best, their logits are worked out again from the checkpoint's own rows.

use antiphon_graph::{
    Choice,
    plan::{Product, Step, View},
};

use crate::{
    backend::{Context, Scratch},
    math::{exponentiate, largest, pairwise, sum},
    panels::is_integer,
    simd::Simd,
    team::{Grid, Team},
};

/// Logits this near the best are contenders: several times the error of an 8-bit head.
const CLOSE: f32 = 0.5;
/// More contenders than this mean that the model has no opinion worth refining.
const MOST_CONTENDERS: usize = 8;
/// Logits are searched a stretch at a time, which keeps the scalar search short.
const STRETCH: usize = 512;

impl<'a, S: Simd> Context<'a, S> {
    /// The product that `earlier` ends in, if it is a plain integer one that wrote `logits` for the choice alone.
    /// Its source is still intact, since no step has run since.
    pub fn rounded_head(&self, earlier: &'a [(String, Step)], logits: &View) -> Option<&'a Product> {
        let Some((_, Step::Product(head @ Product { activation: None, residual: None, .. }))) = earlier.last() else {
            return None;
        };
        let is_output = self.plan.programs[self.call.program.0].outputs.contains(logits);
        (head.out == *logits && !is_output && is_integer(self.weights.get(head.weight).0.format)).then_some(head)
    }

    pub fn choose(
        &self,
        logits: &View,
        head: Option<&Product>,
        suppressed: &[u32],
        team: &mut Team<Scratch>,
        choices: &mut [Choice],
    ) {
        team.tiles(choices, Grid::rows(1, 1), |mut tile, scratch| {
            let (simd, segment, values) = (self.simd, tile.rows().start, scratch.row.take(logits.width));
            values.copy_from_slice(self.row(logits, segment));
            for &token in suppressed.iter().chain(self.call.sampling(segment).banned.iter().flatten()) {
                values.get_mut(token as usize).into_iter().for_each(|logit| *logit = f32::NEG_INFINITY);
            }
            tile.row(segment)[0] = simd.enter(
                #[inline(always)]
                || {
                    let (mut found, top) = ([0; MOST_CONTENDERS + 1], largest(simd, values));
                    let mut count = at_least(simd, values, top - CLOSE, &mut found);
                    if let (Some(head), 2..=MOST_CONTENDERS) = (head, count) {
                        let matrix = &self.plan.weights[head.weight.0].matrix;
                        let (hidden, weights) = scratch.sums.take(2 * matrix.depth()).split_at_mut(matrix.depth());
                        self.read_source(&head.source, logits.space, segment, hidden);
                        for &token in &found[..count] {
                            matrix.read_row(token, weights);
                            pairwise(weights, hidden, |weight, hidden| weight * hidden);
                            values[token] =
                                sum(simd, weights) + head.bias.map_or(0.0, |bias| self.plan.vectors[bias.0][token]);
                        }
                    } else if count > 1 {
                        count = at_least(simd, values, top, &mut found[..1]);
                    }
                    let token = found[..count]
                        .iter()
                        .fold(found[0], |best, &token| if values[token] > values[best] { token } else { best });
                    let total = exponentiate(simd, values, values[token], scratch.sums.take(logits.width));
                    Choice { token: token as u32, log_probability: -total.ln() }
                },
            );
        });
    }
}

/// Writes the first places where `values` reach `floor`, as many as fit in `found`, and returns their number.
#[inline(always)]
fn at_least<S: Simd>(simd: S, values: &[f32], floor: f32, found: &mut [usize]) -> usize {
    let mut count = 0;
    for (stretch, start) in values.chunks(STRETCH).zip((0..).step_by(STRETCH)) {
        if largest(simd, stretch) >= floor {
            let places = (start..).zip(stretch).filter(|&(_, &value)| value >= floor);
            count += found[count..].iter_mut().zip(places).map(|(slot, (place, _))| *slot = place).count();
        }
    }
    count
}
