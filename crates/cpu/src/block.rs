//! Blocks of 32 small integers with one scale, for weights and activations alike.
//!
//! AVX2 multiplies bytes into 16-bit lanes, and widening every product would cost as much again. So a block is
//! scaled until no sum can overflow: each half has a Euclidean norm of at most 181, and by Cauchy-Schwarz the dot
//! product of two halves is at most 181² < 2^15. A whole block then accumulates in 16 bits and widens once. The
//! instruction also saturates on a pair of products, which bounds the sum of two paired activations by 128.
//!
//! For bell-shaped values this gives up about a third of a bit against scaling by the largest value, and nothing
//! where a block has an outlier. Instruction sets that sum in 32 bits scale by the largest value alone.
//!
//! Weights of 6 bits or fewer are within the bound as they are. A file's 8-bit blocks are not, so AVX2 rounds them
//! again, and the levels of a table are widened after every product.

use antiphon_weights::Coding;
use rten_simd::{
    Isa, Simd as _,
    ops::{BitOps, FloatOps, IntOps, NumOps},
};

use crate::simd::Simd;

pub use antiphon_weights::BLOCK;
/// Words of four bytes in a block. Word w holds values w, w + 8, w + 16 and w + 24, so packing needs no shuffle.
pub const WORDS: usize = 8;

/// Rounding sixteen values adds at most 2 to their norm.
const LARGEST_NORM: f32 = 179.0;
/// Rounding two values adds at most 1 to their sum.
const LARGEST_VALUE: f32 = 127.0;
/// Smaller blocks are as good as zero, and their squares would be subnormal.
const SMALLEST_SCALE: f32 = 1e-18;

/// 32 signed bytes, as the product reads activations.
#[derive(Clone, Copy, Default)]
pub struct Block {
    pub words: [i32; WORDS],
    pub scale: f32,
    /// The sum to start from, which cancels the weights' offset from zero.
    pub start: i32,
    /// Where that cannot be done in integers, the same correction for each of the weights' scales. For weights with
    /// an offset, the first is the sum of the values, which multiplies it.
    pub terms: [f32; 2],
}

/// Which operand of the product a block is.
#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Weights,
    /// To meet weights of this coding.
    Activations(Coding),
}

/// Reorders a block so that its first half fills words 0 to 3 and its second the rest, each for its own scale.
#[inline(always)]
pub fn part_halves<T: Copy>(values: &mut [T; BLOCK]) {
    let stored = *values;
    for (at, quad) in values.as_chunks_mut::<4>().0.iter_mut().enumerate() {
        *quad = stored.as_chunks().0[at % 2 * 4 + at / 2];
    }
}

/// The least f16 that is not below `scale`, so that the stored scale is the one that chose the levels.
#[inline(always)]
fn round_up_to_f16(scale: f32) -> f32 {
    const STEP: f32 = 1.0 / (1 << 24) as f32;
    let normal = f32::from_bits((scale.to_bits() + 0x1fff) & !0x1fff);
    if scale < 1024.0 * STEP { (scale / STEP).ceil() * STEP } else { normal }
}

/// Quantises `values`, which fill `blocks`.
#[inline(always)]
pub fn quantise<S: Simd>(simd: S, values: &[f32], blocks: &mut [Block], side: Side) {
    let isa = simd.narrow();
    let (floats, words) = (isa.f32(), isa.i32());
    let values = values.as_chunks::<BLOCK>().0;
    // Two loops, so that one block's long wait for its scale overlaps with the next block's.
    for (values, block) in values.iter().zip(&mut *blocks) {
        let (mut peak, mut squares) = (floats.zero(), [floats.zero(); 2]);
        for (half, squares) in values.as_chunks::<{ BLOCK / 2 }>().0.iter().zip(&mut squares) {
            for at in (0..WORDS).step_by(floats.len()) {
                let (a, b) = (floats.load(&half[at..]), floats.load(&half[WORDS + at..]));
                peak = floats.max(peak, floats.max(floats.abs(a), floats.abs(b)));
                if S::SUMS_IN_16_BITS && side != Side::Weights {
                    peak = floats.max(peak, floats.abs(floats.add(a, b)));
                }
                *squares = floats.mul_add(a, a, floats.mul_add(b, b, *squares));
            }
        }
        // Floats that are not negative are ordered like their bits.
        let peak = peak.reinterpret_cast::<<S::Narrow as Isa>::I32>().to_array().into_iter().fold(0, i32::max);
        let norm = if S::SUMS_IN_16_BITS { larger(floats.sum(squares[0]), floats.sum(squares[1])).sqrt() } else { 0.0 };
        let peak = larger(SMALLEST_SCALE, f32::from_bits(peak as u32) * (1.0 / LARGEST_VALUE));
        block.scale = larger(peak, norm * (1.0 / LARGEST_NORM));
        if side == Side::Weights {
            block.scale = round_up_to_f16(block.scale);
        }
    }
    for (values, block) in values.iter().zip(blocks) {
        let (factor, byte) = (floats.splat(1.0 / block.scale), words.splat(0xff));
        let mut sums = words.zero();
        for at in (0..WORDS).step_by(floats.len()) {
            let mut q = [words.zero(); 4];
            for (quarter, q) in q.iter_mut().enumerate() {
                *q = floats.to_int_round(floats.mul(floats.load(&values[quarter * WORDS + at..]), factor));
            }
            let low = words.or(words.and(q[0], byte), words.shift_left::<8>(words.and(q[1], byte)));
            let high = words.or(words.shift_left::<16>(words.and(q[2], byte)), words.shift_left::<24>(q[3]));
            words.store(words.or(low, high), &mut block.words[at..]);
            // The sums of both halves share a lane.
            sums = words.add(sums, words.add(words.add(q[0], q[1]), words.shift_left::<16>(words.add(q[2], q[3]))));
        }
        let Side::Activations(coding) = side else { continue };
        let sums = words.sum(sums);
        let first = i32::from(sums as i16);
        let second = sums.wrapping_sub(first) >> 16;
        let zero = if matches!(coding, Coding::Int8 | Coding::Table4) { S::WEIGHT_ZERO } else { coding.zero().into() };
        match coding {
            Coding::Int8 | Coding::Int5 | Coding::Int4 => block.start = S::start(-zero * first, -zero * second),
            Coding::Int5Offset | Coding::Int4Offset => block.terms[0] = (first + second) as f32 * block.scale,
            Coding::Table4 => block.terms[0] = (-zero * (first + second)) as f32 * block.scale,
            Coding::Int6 => {
                let bytes: &[i8] = bytemuck::cast_slice(&block.words[..WORDS / 2]);
                let early: i32 = bytes.iter().map(|&byte| i32::from(byte)).sum();
                block.terms = [early, first + second - early].map(|sum| (-zero * sum) as f32 * block.scale);
            }
        }
    }
}

/// Unlike `f32::max`, this is one instruction and passes on a NaN in `b`.
#[inline(always)]
fn larger(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

/// 32 weights in [`Coding::Int4`].
#[inline(always)]
pub fn quantise_nibbles(values: &[f32; BLOCK]) -> antiphon_weights::Block {
    // The extreme value takes -8, the one level that has no mirror image.
    let extreme = values.iter().fold(0.0f32, |extreme, &v| if v.abs() > extreme.abs() { v } else { extreme });
    let factor = if extreme.abs() > SMALLEST_SCALE { -8.0 / extreme } else { 0.0 };
    let (mut codes, mut along, mut squares) = ([0; BLOCK], 0.0, 0.0);
    for (code, value) in codes.iter_mut().zip(values) {
        let level = (value * factor).round_ties_even().min(7.0);
        *code = (level + 8.0) as u8;
        (along, squares) = (along + level * value, squares + level * level);
    }
    // Given the levels, least squares finds a better scale than the one that chose them.
    antiphon_weights::Block { codes, scales: [along / f32::max(squares, 1.0); 2], offset: 0.0 }
}
