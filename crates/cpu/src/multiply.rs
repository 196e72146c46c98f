//! The matrix product: a few rows of activations against panels, a register tile at a time.

use std::ops::Range;

use antiphon_graph::Format;
use antiphon_weights::Coding;
use rten_simd::{
    Isa,
    ops::{BitOps, IntOps, NumOps},
};

use crate::{
    block::{BLOCK, Block, Side, WORDS, part_halves, quantise},
    panels::{Aligned, Panels, is_integer, units},
    simd::{Floats, Simd, Words},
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
        let (within, stride) = (units.start * unit_words..units.end * unit_words, panels.len() * Panels::<S>::WIDTH);
        // Each format has a function to itself, so that the choice is made once and not for every tile.
        macro_rules! sweep {
            ($kernel:ident, $variant:expr, $most:expr) => {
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
                                    rest if rest >= $most && $most == 6 => tile.$kernel::<6, { $variant }>(),
                                    rest if rest >= $most || rest == 4 => tile.$kernel::<4, { $variant }>(),
                                    1 => tile.$kernel::<1, { $variant }>(),
                                    2 => tile.$kernel::<2, { $variant }>(),
                                    5 if $most == 6 => tile.$kernel::<5, { $variant }>(),
                                    _ => tile.$kernel::<3, { $variant }>(),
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
            Format::F32 => sweep!(floats, false, FLOAT_ROWS),
            Format::Bf16 => sweep!(floats, true, FLOAT_ROWS),
            Format::Blocks(Coding::Int8) => sweep!(integers, Coding::Int8 as usize, S::INTEGER_ROWS),
            Format::Blocks(Coding::Int6) => sweep!(integers, Coding::Int6 as usize, S::INTEGER_ROWS),
            Format::Blocks(Coding::Int5) => sweep!(integers, Coding::Int5 as usize, S::INTEGER_ROWS),
            Format::Blocks(Coding::Int5Offset) => sweep!(integers, Coding::Int5Offset as usize, S::INTEGER_ROWS),
            Format::Blocks(Coding::Int4) => sweep!(integers, Coding::Int4 as usize, S::INTEGER_ROWS),
            Format::Blocks(Coding::Int4Offset) => sweep!(integers, Coding::Int4Offset as usize, S::INTEGER_ROWS),
            Format::Blocks(Coding::Table4) => sweep!(integers, Coding::Table4 as usize, S::INTEGER_ROWS),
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
        let (words, unit_words) = (isa.i32(), Panels::<S>::unit_words(if BF16 { Format::Bf16 } else { Format::F32 }));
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
    fn integers<const ROWS: usize, const CODING: usize>(self) {
        let (simd, isa, count) = (self.simd, self.simd.isa(), self.left.depth.div_ceil(BLOCK));
        let coding = const { Coding::ALL[CODING] };
        const { assert!(Coding::ALL[CODING] as usize == CODING && WORDS == 8) };
        let (words, unit_words) = (isa.i32(), const { Panels::<S>::unit_words(Format::Blocks(Coding::ALL[CODING])) });
        let (rows, width) = (self.rows::<Block, ROWS>(&self.left.blocks, count), Panels::<S>::WIDTH);
        let (has_start, widens) = (
            matches!(coding, Coding::Int8 | Coding::Int5 | Coding::Int4),
            coding == Coding::Table4 && S::SUMS_IN_16_BITS,
        );
        let mut totals = [[Floats::splat(simd, 0.0); 2]; ROWS];
        for (at, unit) in (0..count).zip(self.panel.chunks_exact(unit_words)) {
            // Later tiles find the panel in cache.
            if self.first == 0 {
                for line in (0..unit_words).step_by(LINE_WORDS) {
                    words.prefetch(unit.as_ptr().wrapping_add(PREFETCH_WORDS + line));
                }
            }
            let factors = &unit[coding.bits() * width..];
            // Adds the products of some words that share a scale to the totals.
            macro_rules! accumulate {
                ($scale:literal: $($word:literal)*) => {{
                    let mut sums = [[words.zero(); 2]; ROWS];
                    for (row, sums) in rows.iter().zip(&mut sums).filter(|_| has_start) {
                        *sums = [words.splat(row[at].start); 2];
                    }
                    $(
                        let weights = [codes::<S, $word>(simd, coding, unit), codes::<S, $word>(simd, coding, &unit[S::LANES..])];
                        for (row, sums) in rows.iter().zip(&mut sums) {
                            let activations = words.splat(row[at].words[$word]);
                            for (sums, &weights) in sums.iter_mut().zip(&weights) {
                                *sums = if widens {
                                    words.add(*sums, simd.finish(simd.dot(words.zero(), weights, activations)))
                                } else {
                                    simd.dot(*sums, weights, activations)
                                };
                            }
                        }
                    )*
                    let scales = Floats::load_halves(simd, &factors[$scale * S::LANES..]);
                    for ((row, sums), totals) in rows.iter().zip(&sums).zip(&mut totals) {
                        for side in 0..2 {
                            let sums = Floats::from_integers(simd, if widens { sums[side] } else { simd.finish(sums[side]) });
                            totals[side] = if matches!(coding, Coding::Int6 | Coding::Table4) {
                                sums.mul_add(row[at].scale, row[at].terms[$scale]).mul_add(scales[side], totals[side])
                            } else {
                                sums.mul_add(scales[side] * row[at].scale, totals[side])
                            };
                        }
                    }
                }};
            }
            if coding.scales() == 2 {
                accumulate!(0: 0 1 2 3);
                accumulate!(1: 4 5 6 7);
            } else {
                accumulate!(0: 0 1 2 3 4 5 6 7);
            }
            if coding.has_offset() {
                let offsets = Floats::load_halves(simd, &factors[S::LANES..]);
                for (row, totals) in rows.iter().zip(&mut totals) {
                    *totals = [
                        offsets[0].mul_add(row[at].terms[0], totals[0]),
                        offsets[1].mul_add(row[at].terms[0], totals[1]),
                    ];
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

/// Word `WORD` of a vector of columns, a byte for each weight, from a unit that starts at those columns.
#[inline(always)]
fn codes<S: Simd, const WORD: usize>(simd: S, coding: Coding, unit: &[i32]) -> Words<S> {
    let (isa, width) = (simd.isa(), Panels::<S>::WIDTH);
    let words = isa.i32();
    if coding == Coding::Int8 {
        return words.load(&unit[WORD * width..]);
    }
    let pair = words.load(&unit[WORD / 2 * width..]);
    let low =
        words.and(if WORD.is_multiple_of(2) { pair } else { words.shift_right::<4>(pair) }, words.splat(0x0f0f_0f0f));
    let (row, bit, mask) = match coding {
        Coding::Int6 => (4 + WORD / 4, WORD % 4 * 2, 0x3030_3030),
        Coding::Int5 | Coding::Int5Offset => (4, WORD, 0x1010_1010),
        Coding::Table4 => return simd.look_up(const { table(S::WEIGHT_ZERO) }, low),
        _ => return low,
    };
    let high = words.load(&unit[row * width..]);
    let high = match bit {
        0 => words.shift_left::<4>(high),
        1 => words.shift_left::<3>(high),
        2 => words.shift_left::<2>(high),
        3 => words.shift_left::<1>(high),
        4 => high,
        5 => words.shift_right::<1>(high),
        6 => words.shift_right::<2>(high),
        _ => words.shift_right::<3>(high),
    };
    words.or(low, words.and(high, words.splat(mask)))
}

/// The levels of [`Coding::Table4`] as bytes in which `zero` stands for zero.
const fn table(zero: i32) -> [u8; 16] {
    let (mut bytes, mut at) = ([0; 16], 0);
    while at < 16 {
        bytes[at] = (Coding::TABLE[at] as i32 + zero) as u8;
        at += 1;
    }
    bytes
}

#[cfg(test)]
mod tests {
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
