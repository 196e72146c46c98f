//! The matrix product: a few rows of activations against panels, cut into register tiles.

use std::ops::Range;

use antiphon_graph::Format;

use crate::{
    block::{BLOCK, Block, Side, part_halves, quantise},
    panels::{Aligned, Panels, is_integer, units},
    simd::Simd,
    tile::{FORMATS, Tile},
};

/// Rows of a floating-point tile: twelve sums leave room for the operands in sixteen registers.
const FLOAT_ROWS: usize = 6;
/// A multiple of the rows of every tile.
pub const ROW_GROUP: usize = 12;
/// A product of up to this many rows is bound by memory.
pub const STREAMED_ROWS: usize = 2;
/// The panels that such a product reads side by side: memory serves several streams faster than one.
const STREAMS: usize = 4;

/// The left-hand side of a product, in the form that the panels' format needs.
#[derive(Default)]
pub struct Activations {
    rows: usize,
    depth: usize,
    floats: Aligned,
    blocks: Vec<Block>,
}

impl Activations {
    /// Has `fill` write each of `rows` rows, `depth` long, and prepares them to meet panels of `format`.
    #[inline(always)]
    pub fn set<S: Simd>(
        &mut self,
        simd: S,
        format: Format,
        rows: usize,
        depth: usize,
        mut fill: impl FnMut(usize, &mut [f32]),
    ) {
        (self.rows, self.depth) = (rows, depth);
        let (integer, count) = (is_integer(format), depth.div_ceil(BLOCK));
        let floats = self.floats.take(if integer { count * BLOCK } else { rows * depth });
        if integer {
            floats[depth..].fill(0.0);
            self.blocks.resize(self.blocks.len().max(rows * count), Block::default());
        }
        for row in 0..rows {
            fill(row, &mut floats[if integer { 0 } else { row * depth }..][..depth]);
            if let Format::Blocks(coding) = format {
                if coding.scales() == 2 {
                    floats.as_chunks_mut().0.iter_mut().for_each(part_halves);
                }
                quantise(simd, floats, &mut self.blocks[row * count..][..count], Side::Activations(coding));
            }
        }
    }

    /// Writes the product with some `panels` of `words`, taken from depth `start`, to `out`: a row for each row
    /// here, of all those panels' columns.
    pub fn multiply<S: Simd>(
        &self,
        simd: S,
        (shape, words): (Panels<S>, &[i32]),
        panels: Range<usize>,
        start: usize,
        out: &mut [f32],
    ) {
        let (units, unit_words) =
            (units(shape.format, start..start + self.depth), Panels::<S>::unit_words(shape.format));
        let (within, width) = (units.start * unit_words..units.end * unit_words, Panels::<S>::WIDTH);
        let (panel, stride) =
            (|at: usize| &words[(panels.start + at) * shape.stride..][within.clone()], panels.len() * width);
        // Each format has a function to itself, so that the choice is made once and not for every tile.
        macro_rules! sweep {
            ($($number:literal)*) => {
                match FORMATS.iter().position(|&format| format == shape.format) {
                    $(Some($number) => simd.enter(
                        #[inline(always)]
                        || {
                            let most = if const { is_integer(FORMATS[$number]) } { S::INTEGER_ROWS } else { FLOAT_ROWS };
                            // Each stream has its own run of panels, so that it reads on from where it stopped.
                            let run = if self.rows <= STREAMED_ROWS { panels.len() / STREAMS } else { 0 };
                            for at in 0..run {
                                let tile = Tile::<S, $number> { simd, left: self, first: 0, out: &mut out[at * width..], stride };
                                let streams = [panel(at), panel(run + at), panel(2 * run + at), panel(3 * run + at)];
                                if self.rows == 1 {
                                    tile.multiply::<1, STREAMS>(streams, run * width);
                                } else {
                                    tile.multiply::<STREAMED_ROWS, STREAMS>(streams, run * width);
                                }
                            }
                            for at in STREAMS * run..panels.len() {
                                for first in (0..self.rows).step_by(most) {
                                    let (out, panel) = (&mut out[first * stride + at * width..], [panel(at)]);
                                    let tile = Tile::<S, $number> { simd, left: self, first, out, stride };
                                    match self.rows - first {
                                        6.. if most == 6 => tile.multiply::<6, 1>(panel, 0),
                                        5 if most == 6 => tile.multiply::<5, 1>(panel, 0),
                                        4.. => tile.multiply::<4, 1>(panel, 0),
                                        3 => tile.multiply::<3, 1>(panel, 0),
                                        2 => tile.multiply::<2, 1>(panel, 0),
                                        _ => tile.multiply::<1, 1>(panel, 0),
                                    }
                                }
                            }
                        },
                    ),)*
                    _ => unreachable!("every format is listed"),
                }
            };
        }
        const { assert!(matches!(S::INTEGER_ROWS, 4 | 6) && STREAMED_ROWS == 2 && FORMATS.len() == 9) };
        sweep!(0 1 2 3 4 5 6 7 8)
    }

    /// `ROWS` rows from `first` of its floats, or of its blocks. The other kind is empty.
    #[inline(always)]
    pub fn rows<const ROWS: usize>(&self, first: usize, integer: bool) -> ([&[f32]; ROWS], [&[Block]; ROWS]) {
        #[inline(always)]
        fn cut<T, const ROWS: usize>(items: &[T], first: usize, len: usize) -> [&[T]; ROWS] {
            let (mut rows, mut rest) = ([&items[..len]; ROWS], &items[first * len..]);
            for row in &mut rows {
                (*row, rest) = rest.split_at(len);
            }
            rows
        }
        let (floats, blocks) = if integer { (0, self.depth.div_ceil(BLOCK)) } else { (self.depth, 0) };
        (cut(self.floats.get(), first, floats), cut(&self.blocks, first, blocks))
    }
}

#[cfg(test)]
mod tests {
    use antiphon_weights::Coding;

    use super::*;
    use crate::{InstructionSet, Token};

    const INT8: Format = Format::Blocks(Coding::Int8);

    fn dot<S: Simd>(simd: S, activations: &[f32], weights: &[f32]) -> f32 {
        let shape = Panels::<S>::new(INT8, BLOCK);
        let (mut words, mut left, mut out) = (vec![0; shape.len(1)], Activations::default(), [0.0; 32]);
        shape.write(simd, &mut words, 0, 0, weights);
        left.set(simd, INT8, 1, BLOCK, |_, row| row.copy_from_slice(activations));
        left.multiply(simd, (shape, &words), 0..1, 0, &mut out);
        out[0]
    }

    /// A block against itself or its negative is the worst case for Cauchy-Schwarz.
    #[test]
    fn sixteen_bit_sums_never_overflow() {
        let mut rng = fastrand::Rng::with_seed(7);
        for _ in 0..3000 {
            let (density, jitter, negatives) = (rng.f32(), rng.f32().powi(4), rng.f32().powi(3));
            let value = |_| match rng.f32() {
                draw if draw > density => 0.0,
                _ => (1.0 + jitter * rng.f32()) * if rng.f32() < negatives { -1.0 } else { 1.0 },
            };
            let values: Vec<f32> = (0..BLOCK).map(value).collect();
            let squares: f32 = values.iter().map(|v| v * v).sum();
            for (left_sign, right_sign) in [(1.0, 1.0), (1.0, -1.0), (-1.0, 1.0)] {
                let [left, right] =
                    [left_sign, right_sign].map(|sign| values.iter().map(|v| v * sign).collect::<Vec<_>>());
                for set in InstructionSet::available() {
                    let found = with_token!(set.0, simd => dot(simd, &left, &right));
                    // An overflow would be off by twice the whole sum; rounding, by far less.
                    assert!(
                        (found - left_sign * right_sign * squares).abs() <= 0.03 * squares,
                        "{}: {values:?}",
                        set.name()
                    );
                }
            }
        }
    }
}
