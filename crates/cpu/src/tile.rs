//! The innermost loops of the matrix product: sums that stay in registers, in every format.

use antiphon_graph::Format;
use antiphon_weights::Coding;
use rten_simd::{
    Isa,
    ops::{BitOps, IntOps, NumOps},
};

use crate::{
    block::{Block, WORDS},
    multiply::Activations,
    panels::{Panels, is_integer},
    simd::{Floats, Simd, Words},
};

/// Every format. Kernels are generic over a place in this list, since an enum cannot be a const parameter.
pub const FORMATS: [Format; 2 + Coding::ALL.len()] = {
    let (mut formats, mut at) = ([Format::F32; _], 0);
    formats[1] = Format::Bf16;
    while at < Coding::ALL.len() {
        formats[2 + at] = Format::Blocks(Coding::ALL[at]);
        at += 1;
    }
    formats
};

/// How far ahead weights are requested from memory, in words, over all streams.
const PREFETCH_WORDS: usize = 512;
const LINE_WORDS: usize = 16;

/// The sums of some rows with one panel.
type Totals<S, const ROWS: usize> = [[Floats<S>; 2]; ROWS];

/// Some rows from `first`, and where their results go.
pub struct Tile<'a, S, const FORMAT: usize> {
    pub simd: S,
    pub left: &'a Activations,
    pub first: usize,
    pub out: &'a mut [f32],
    /// Values between the rows of `out`.
    pub stride: usize,
}

impl<S: Simd, const FORMAT: usize> Tile<'_, S, FORMAT> {
    /// Multiplies `ROWS` rows by each of `panels`, whose results lie `apart` values from each other.
    #[inline(always)]
    pub fn multiply<const ROWS: usize, const PANELS: usize>(self, panels: [&[i32]; PANELS], apart: usize) {
        let (simd, format, unit_words) =
            (self.simd, const { FORMATS[FORMAT] }, const { Panels::<S>::unit_words(FORMATS[FORMAT]) });
        let (floats, blocks) = self.left.rows::<ROWS>(self.first, is_integer(format));
        let mut totals = [[[Floats::splat(simd, 0.0); 2]; ROWS]; PANELS];
        for (at, leading) in (0..floats[0].len().max(blocks[0].len())).zip(panels[0].chunks_exact(unit_words)) {
            for (stream, totals) in totals.iter_mut().enumerate() {
                let unit = if stream == 0 { leading } else { &panels[stream][at * unit_words..][..unit_words] };
                // Later tiles find the panel in cache, but for floats the test would cost more than the request.
                if (PANELS == 1 || S::PREFETCHES_STREAMS) && (self.first == 0 || !is_integer(format)) {
                    for line in (0..unit_words).step_by(LINE_WORDS) {
                        simd.isa().i32().prefetch(unit.as_ptr().wrapping_add(PREFETCH_WORDS / PANELS + line));
                    }
                }
                match format {
                    Format::Blocks(coding) => add_block(simd, coding, unit, &blocks, at, totals),
                    _ => add_floats(simd, format, unit, &floats, at, totals),
                }
            }
        }
        for (stream, totals) in totals.into_iter().enumerate() {
            for (row, [low, high]) in totals.into_iter().enumerate() {
                let out = &mut self.out[row * self.stride + stream * apart..][..Panels::<S>::WIDTH];
                low.store(out);
                high.store(&mut out[S::LANES..]);
            }
        }
    }
}

/// Adds the products of value `at` of each row with a unit of floats.
#[inline(always)]
fn add_floats<S: Simd, const ROWS: usize>(
    simd: S,
    format: Format,
    unit: &[i32],
    rows: &[&[f32]; ROWS],
    at: usize,
    totals: &mut Totals<S, ROWS>,
) {
    let isa = simd.isa();
    let (words, first) = (isa.i32(), isa.i32().load(unit));
    let weights = if format == Format::Bf16 {
        [words.shift_left::<16>(first), words.and(first, words.splat(!0xffff))]
    } else {
        [first, words.load(&unit[S::LANES..])]
    };
    for (row, totals) in rows.iter().zip(totals) {
        for (&weights, total) in weights.iter().zip(totals) {
            *total = Floats::from_bits(simd, weights).mul_add(row[at], *total);
        }
    }
}

/// Adds the products of block `at` of each row with a unit of codes.
#[inline(always)]
fn add_block<S: Simd, const ROWS: usize>(
    simd: S,
    coding: Coding,
    unit: &[i32],
    rows: &[&[Block]; ROWS],
    at: usize,
    totals: &mut Totals<S, ROWS>,
) {
    const { assert!(WORDS == 8) };
    let (isa, width) = (simd.isa(), Panels::<S>::WIDTH);
    let (words, has_start) = (isa.i32(), matches!(coding, Coding::Int8 | Coding::Int5 | Coding::Int4));
    let widens = coding == Coding::Table4 && S::SUMS_IN_16_BITS;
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
            for ((row, sums), totals) in rows.iter().zip(&sums).zip(&mut *totals) {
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
        for (row, totals) in rows.iter().zip(&mut *totals) {
            *totals =
                [offsets[0].mul_add(row[at].terms[0], totals[0]), offsets[1].mul_add(row[at].terms[0], totals[1])];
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
