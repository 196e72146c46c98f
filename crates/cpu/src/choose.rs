//! Choosing the next token.
//!
//! Rounding in the output head alone decides a good part of all close calls. So when several tokens come near the
//! best, their logits are worked out again from the checkpoint's own rows.

use antiphon_graph::{
    Choice,
    plan::{Product, Program, Step, View},
};

use crate::{
    backend::{Context, Scratch},
    math::{exponentiate, largest, pairwise, sum},
    panels::{Aligned, is_integer},
    rows::releases,
    sample::{self, at_least},
    simd::Simd,
    team::{Grid, Team},
};

/// Logits this near the best are contenders: several times the error of an 8-bit head.
const CLOSE: f32 = 0.5;
/// More contenders than this mean that the model has no opinion worth refining.
const MOST_CONTENDERS: usize = 8;

impl<'a, S: Simd> Context<'a, S> {
    /// The product that `earlier` ends in, if it is a plain integer one that wrote `logits` for the choice alone.
    /// Its source is still intact, since no step has run since.
    pub fn rounded_head(&self, earlier: &'a [(String, Step)], logits: &View) -> Option<&'a Product> {
        let Some((_, Step::Product(head @ Product { activation: None, addend: None, residual: None, .. }))) =
            earlier.last()
        else {
            return None;
        };
        let is_output = self.plan.programs[self.call.program.0].outputs.contains(logits);
        (head.out == *logits && !is_output && is_integer(self.panels(head.weight, 0).0.format)).then_some(head)
    }

    pub fn choose(
        &self,
        logits: &View,
        head: Option<&Product>,
        (suppressed, setting, draw): (&[u32], usize, usize),
        team: &mut Team<Scratch>,
        choices: &mut [Choice],
    ) {
        let Program { draws, settings, .. } = self.plan.programs[self.call.program.0];
        team.tiles(choices, Grid::rows(draws, 1), |mut tile, scratch| {
            let (simd, segment, values) = (self.simd, tile.rows().start, scratch.row.take(logits.width));
            values.copy_from_slice(self.row(logits, segment));
            let (sampling, position) =
                (self.call.sampling(segment * settings + setting), self.layout.spans(logits.space)[segment].position);
            sample::restrict(values, suppressed, &sampling);
            tile.row(segment)[draw] = simd.enter(
                #[inline(always)]
                || {
                    let top = largest(simd, values);
                    let token = if sampling.temperature > 0.0 {
                        sample::draw(simd, values, top, &sampling, (position, draw), &mut scratch.sums)
                    } else {
                        let head = head.filter(|_| sampling.adjustments.is_empty());
                        self.likeliest(values, top, head, (segment, position), &mut scratch.sums)
                    };
                    let top = top.max(values[token]);
                    let total = exponentiate(simd, values, top, scratch.sums.take(logits.width));
                    Choice { token: token as u32, log_probability: values[token] - top - total.ln() }
                },
            );
        });
    }

    /// The token of the largest of `values`, which is `top`, after `head` has settled any close call.
    #[inline(always)]
    fn likeliest(
        &self,
        values: &mut [f32],
        top: f32,
        head: Option<&Product>,
        (segment, position): (usize, usize),
        scratch: &mut Aligned,
    ) -> usize {
        let (simd, mut found) = (self.simd, [0; MOST_CONTENDERS + 1]);
        let mut count = at_least(simd, values, top - CLOSE, &mut found);
        if let (Some(head), 2..=MOST_CONTENDERS) = (head, count) {
            let matrix = &self.plan.weights[head.weight.0].matrix;
            let (hidden, weights) = scratch.take(2 * matrix.depth()).split_at_mut(matrix.depth());
            self.read_source(&head.source, head.out.space, segment, hidden);
            for &token in &found[..count] {
                matrix.read_row(token as usize, weights);
                pairwise(weights, hidden, |weight, hidden| weight * hidden);
                values[token as usize] =
                    sum(simd, weights) + head.bias.map_or(0.0, |bias| self.plan.vectors[bias.0][token as usize]);
            }
        } else if count > 1 {
            count = at_least(simd, values, top, &mut found[..1]);
        }
        if let Some(head) = head.filter(|_| releases(position)) {
            self.plan.weights[head.weight.0].matrix.release(0..values.len());
        }
        let tokens = found[..count].iter().map(|&token| token as usize);
        tokens.fold(found[0] as usize, |best, token| if values[token] > values[best] { token } else { best })
    }
}
