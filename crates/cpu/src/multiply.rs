//! The matrix product: a few rows of activations against panels, a register tile at a time.

use std::ops::Range;

use antiphon_graph::Precision;
use rten_simd::{
    Isa,
    ops::{BitOps, IntOps},
};

use crate::{
    block::{BLOCK, Block, NIBBLE_ZERO, Side, WORDS, quantise},
    panels::{Aligned, Panels, is_integer, units},
    simd::{Floats, Simd},
};

/// Rows of a floating-point tile: twelve sums leave room for the operands in sixteen registers.
const FLOAT_ROWS: usize = 6;
/// A multiple of the rows of every tile.
pub const ROW_GROUP: usize = 12;
/// How far ahead weights are requested from memory, in words.
const PREFETCH_WORDS: usize = 512;
const LINE_WORDS: usize = 16;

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
        format: Precision,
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
        let weight_zero = if format == Precision::Int8 { S::WEIGHT_ZERO } else { NIBBLE_ZERO };
        for row in 0..rows {
            fill(row, &mut floats[if integer { 0 } else { row * depth }..][..depth]);
            if integer {
                quantise(simd, floats, &mut self.blocks[row * count..][..count], Side::Activations(weight_zero));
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
        let (within, stride) = (units.start * unit_words..units.end * unit_words, panels.len() * Panels::<S>::WIDTH);
        // Each format has a function to itself, so that the choice is made once and not for every tile.
        macro_rules! sweep {
            ($kernel:ident, $narrow:literal, $most:expr) => {
                simd.enter(
                    #[inline(always)]
                    || {
                        for (at, panel) in panels.enumerate() {
                            let panel = &words[panel * shape.stride..][within.clone()];
                            let mut first = 0;
                            while first < self.rows {
                                let out = &mut out[first * stride + at * Panels::<S>::WIDTH..];
                                let tile = Tile { simd, left: self, first, panel, out, stride };
                                match self.rows - first {
                                    rest if rest >= $most && $most == 6 => tile.$kernel::<6, $narrow>(),
                                    rest if rest >= $most || rest == 4 => tile.$kernel::<4, $narrow>(),
                                    1 => tile.$kernel::<1, $narrow>(),
                                    2 => tile.$kernel::<2, $narrow>(),
                                    5 if $most == 6 => tile.$kernel::<5, $narrow>(),
                                    _ => tile.$kernel::<3, $narrow>(),
                                }
                                first += $most;
                            }
                        }
                    },
                )
            };
        }
        const { assert!(S::INTEGER_ROWS == 4 || S::INTEGER_ROWS == 6) };
        match shape.format {
            Precision::F32 => sweep!(floats, false, FLOAT_ROWS),
            Precision::Bf16 => sweep!(floats, true, FLOAT_ROWS),
            Precision::Int8 => sweep!(integers, false, S::INTEGER_ROWS),
            Precision::Int4 => sweep!(integers, true, S::INTEGER_ROWS),
        }
    }
}

/// Some rows from `first`, against one panel.
struct Tile<'a, S> {
    simd: S,
    left: &'a Activations,
    first: usize,
    panel: &'a [i32],
    out: &'a mut [f32],
    stride: usize,
}

impl<S: Simd> Tile<'_, S> {
    /// This tile's rows of `items`, which has `len` in each row.
    #[inline(always)]
    fn rows<'i, T, const ROWS: usize>(&self, items: &'i [T], len: usize) -> [&'i [T]; ROWS] {
        let (mut rows, mut rest) = ([&items[..len]; ROWS], &items[self.first * len..]);
        for row in &mut rows {
            (*row, rest) = rest.split_at(len);
        }
        rows
    }

    #[inline(always)]
    fn floats<const ROWS: usize, const BF16: bool>(self) {
        let (simd, isa, depth) = (self.simd, self.simd.isa(), self.left.depth);
        let (words, unit_words) =
            (isa.i32(), Panels::<S>::unit_words(if BF16 { Precision::Bf16 } else { Precision::F32 }));
        let rows = self.rows::<f32, ROWS>(self.left.floats.get(), depth);
        let mut totals = [[Floats::splat(simd, 0.0); 2]; ROWS];
        for (at, unit) in (0..depth).zip(self.panel.chunks_exact(unit_words)) {
            words.prefetch(unit.as_ptr().wrapping_add(PREFETCH_WORDS));
            let first = words.load(unit);
            let weights = if BF16 {
                [words.shift_left::<16>(first), words.and(first, words.splat(!0xffff))]
            } else {
                [first, words.load(&unit[S::LANES..])]
            };
            for (row, totals) in rows.iter().zip(&mut totals) {
                for (&weights, total) in weights.iter().zip(totals) {
                    *total = Floats::from_bits(simd, weights).mul_add(row[at], *total);
                }
            }
        }
        self.store(totals);
    }

    #[inline(always)]
    fn integers<const ROWS: usize, const NIBBLES: bool>(self) {
        let (simd, isa, count) = (self.simd, self.simd.isa(), self.left.depth.div_ceil(BLOCK));
        let (words, unit_words) =
            (isa.i32(), Panels::<S>::unit_words(if NIBBLES { Precision::Int4 } else { Precision::Int8 }));
        let (rows, width) = (self.rows::<Block, ROWS>(&self.left.blocks, count), Panels::<S>::WIDTH);
        let mut totals = [[Floats::splat(simd, 0.0); 2]; ROWS];
        for (at, unit) in (0..count).zip(self.panel.chunks_exact(unit_words)) {
            // Later tiles find the panel in cache.
            if self.first == 0 {
                for line in (0..unit_words).step_by(LINE_WORDS) {
                    words.prefetch(unit.as_ptr().wrapping_add(PREFETCH_WORDS + line));
                }
            }
            let mut sums = [[words.zero(); 2]; ROWS];
            for (row, sums) in rows.iter().zip(&mut sums) {
                *sums = [words.splat(row[at].start); 2];
            }
            macro_rules! unrolled {
                ($($word:literal)*) => {$(
                    let stored = &unit[if NIBBLES { $word / 2 } else { $word } * width..];
                    let mut weights = [words.load(stored), words.load(&stored[S::LANES..])];
                    for weights in weights.iter_mut().filter(|_| NIBBLES) {
                        let nibbles = if $word % 2 == 0 { *weights } else { words.shift_right::<4>(*weights) };
                        *weights = words.and(nibbles, words.splat(0x0f0f_0f0f));
                    }
                    for (row, sums) in rows.iter().zip(&mut sums) {
                        let activations = words.splat(row[at].words[$word]);
                        *sums = [simd.dot(sums[0], weights[0], activations), simd.dot(sums[1], weights[1], activations)];
                    }
                )*};
            }
            const { assert!(WORDS == 8) };
            unrolled!(0 1 2 3 4 5 6 7);
            let scales = &unit[unit_words - width..];
            for ((row, sums), totals) in rows.iter().zip(&sums).zip(&mut totals) {
                for side in 0..2 {
                    let scale = Floats::from_bits(simd, words.load(&scales[side * S::LANES..])) * row[at].scale;
                    totals[side] = Floats::from_integers(simd, simd.finish(sums[side])).mul_add(scale, totals[side]);
                }
            }
        }
        self.store(totals);
    }

    #[inline(always)]
    fn store<const ROWS: usize>(self, totals: [[Floats<S>; 2]; ROWS]) {
        for (row, [low, high]) in totals.into_iter().enumerate() {
            let out = &mut self.out[row * self.stride..][..Panels::<S>::WIDTH];
            low.store(out);
            high.store(&mut out[S::LANES..]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{InstructionSet, Token};

    fn dot<S: Simd>(simd: S, activations: &[f32], weights: &[f32]) -> f32 {
        let shape = Panels::<S>::new(Precision::Int8, BLOCK);
        let (mut words, mut left, mut out) = (vec![0; shape.len(1)], Activations::default(), [0.0; 32]);
        shape.write(simd, &mut words, 0, 0, weights);
        left.set(simd, Precision::Int8, 1, BLOCK, |_, row| row.copy_from_slice(activations));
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
