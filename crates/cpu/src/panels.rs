//! The right-hand side of a product, laid out in the order that `multiply` streams it.
//!
//! A panel is two vectors' worth of columns (output channels, or keys), stored from the first depth to the last:
//!
//! | Format | One unit of depth | Words in it, for a panel of W columns |
//! |---|---|---|
//! | f32 | 1 value | W floats |
//! | bf16 | 1 value | W / 2: columns c and c + W / 2 share a word |
//! | a coding | a block | a row of W words for each bit of a code, then W f16 values for each scale and offset |
//!
//! Rows of 8-bit codes are the block's words. Narrower codes keep the low nibbles of words 2r and 2r + 1 in row r,
//! and their other bits after those: each byte of such a row serves the same byte of 8 words, or of 4.

use std::{marker::PhantomData, ops::Range};

use antiphon_graph::Format;
use antiphon_weights::Coding;
use half::f16;

use crate::{
    block::{BLOCK, Block, Side, WORDS, part_halves, quantise, quantise_nibbles},
    simd::Simd,
};

/// Blocks that are quantised together, so that their waits overlap.
const RUN: usize = 8;

/// The shape of a set of panels. The words themselves are kept by their owner.
#[derive(Clone, Copy)]
pub struct Panels<S> {
    pub format: Format,
    /// Words from one panel to the next.
    pub stride: usize,
    simd: PhantomData<S>,
}

/// Whether `format` holds blocks of integers, and so needs quantised activations.
pub const fn is_integer(format: Format) -> bool {
    matches!(format, Format::Blocks(_))
}

/// The units of `format` that cover a range of depths.
pub fn units(format: Format, depths: Range<usize>) -> Range<usize> {
    if is_integer(format) { depths.start / BLOCK..depths.end.div_ceil(BLOCK) } else { depths }
}

impl<S: Simd> Panels<S> {
    /// Columns in a panel.
    pub const WIDTH: usize = 2 * S::LANES;

    /// Panels with room for `depth` values in each column.
    pub fn new(format: Format, depth: usize) -> Self {
        Self { format, stride: units(format, 0..depth).end * Self::unit_words(format), simd: PhantomData }
    }

    pub const fn unit_words(format: Format) -> usize {
        match format {
            Format::F32 => Self::WIDTH,
            Format::Bf16 => S::LANES,
            Format::Blocks(_) => format.block_bytes() * Self::WIDTH / size_of::<i32>(),
        }
    }

    /// The panels that cover a range of columns.
    pub fn covering(columns: Range<usize>) -> Range<usize> {
        columns.start / Self::WIDTH..columns.end.div_ceil(Self::WIDTH)
    }

    /// The words needed for `columns`.
    pub fn len(&self, columns: usize) -> usize {
        columns.div_ceil(Self::WIDTH) * self.stride
    }

    /// The units of the panel that holds `column`, from depth `start`.
    #[inline(always)]
    fn units_mut<'a>(&self, words: &'a mut [i32], column: usize, start: usize) -> std::slice::ChunksExactMut<'a, i32> {
        let (panel, unit_words) =
            (&mut words[column / Self::WIDTH * self.stride..][..self.stride], Self::unit_words(self.format));
        panel[units(self.format, start..start).start * unit_words..].chunks_exact_mut(unit_words)
    }

    /// Writes `values` down `column` from depth `start`. A coding must be `Int8` or `Int4`; then `start` begins a
    /// block, and the last block is filled up with zeros.
    #[inline(always)]
    pub fn write(&self, simd: S, words: &mut [i32], column: usize, start: usize, values: &[f32]) {
        let (lane, mut units) = (column % Self::WIDTH, self.units_mut(words, column, start));
        match self.format {
            Format::F32 => units.zip(values).for_each(|(unit, value)| unit[lane] = value.to_bits() as i32),
            Format::Bf16 => {
                let shift = lane / S::LANES * 16;
                for (unit, &value) in units.zip(values) {
                    let word = &mut unit[lane % S::LANES];
                    *word = *word & !(0xffff << shift) | i32::from(half::bf16::from_f32(value).to_bits()) << shift;
                }
            }
            Format::Blocks(coding) => {
                let ((whole, rest), mut padded) = (values.as_chunks::<BLOCK>(), [[0.0; BLOCK]]);
                padded[0][..rest.len()].copy_from_slice(rest);
                let mut blocks = [Block::default(); RUN];
                for run in whole.chunks(RUN).chain((!rest.is_empty()).then_some(&padded[..])) {
                    if coding == Coding::Int8 {
                        quantise(simd, run.as_flattened(), &mut blocks[..run.len()], Side::Weights);
                        for (block, unit) in blocks[..run.len()].iter().zip(&mut units) {
                            let rows = block.words.map(|word| word ^ S::WEIGHT_ZERO.wrapping_mul(0x0101_0101));
                            Self::put(unit, lane, &rows, &[block.scale]);
                        }
                    } else {
                        for (values, unit) in run.iter().zip(&mut units) {
                            Self::put_codes(unit, lane, Coding::Int4, &quantise_nibbles(values));
                        }
                    }
                }
            }
        }
    }

    /// Whether blocks in the `stored` coding can be written as they are.
    pub fn keeps(&self, stored: Coding) -> bool {
        self.format == Format::Blocks(stored) && !(stored == Coding::Int8 && S::SUMS_IN_16_BITS)
    }

    /// Writes a whole column of blocks that it [keeps](Self::keeps).
    #[inline(always)]
    pub fn write_codes(&self, words: &mut [i32], column: usize, coding: Coding, blocks: &[antiphon_weights::Block]) {
        for (block, unit) in blocks.iter().zip(self.units_mut(words, column, 0)) {
            Self::put_codes(unit, column % Self::WIDTH, coding, block);
        }
    }

    #[inline(always)]
    fn put_codes(unit: &mut [i32], lane: usize, coding: Coding, block: &antiphon_weights::Block) {
        let (mut codes, [scale, second]) = (block.codes, block.scales);
        if coding.scales() == 2 {
            part_halves(&mut codes);
        }
        let mut words = [0; WORDS];
        for (at, word) in words.iter_mut().enumerate() {
            *word = i32::from_le_bytes([codes[at], codes[WORDS + at], codes[2 * WORDS + at], codes[3 * WORDS + at]]);
        }
        if coding == Coding::Int8 {
            let flip = (S::WEIGHT_ZERO ^ i32::from(coding.zero())).wrapping_mul(0x0101_0101);
            return Self::put(unit, lane, &words.map(|word| word ^ flip), &[scale]);
        }
        let mut rows = [0; WORDS];
        for (at, word) in words.into_iter().enumerate() {
            rows[at / 2] |= (word & 0x0f0f_0f0f) << (at % 2 * 4);
            match coding.bits() {
                5 => rows[4] |= (word >> 4 & 0x0101_0101) << at,
                6 => rows[4 + at / 4] |= (word >> 4 & 0x0303_0303) << (at % 4 * 2),
                _ => {}
            }
        }
        let factors = [scale, if coding.has_offset() { block.offset } else { second }];
        Self::put(unit, lane, &rows[..coding.bits()], &factors[..coding.scales() + usize::from(coding.has_offset())]);
    }

    #[inline(always)]
    fn put(unit: &mut [i32], lane: usize, rows: &[i32], factors: &[f32]) {
        let (words, rest) = unit.split_at_mut(rows.len() * Self::WIDTH);
        rows.iter().enumerate().for_each(|(row, &word)| words[row * Self::WIDTH + lane] = word);
        let halves: &mut [u16] = bytemuck::cast_slice_mut(rest);
        for (row, &factor) in factors.iter().enumerate() {
            halves[row * Self::WIDTH + lane] = f16::from_f32_const(factor).to_bits();
        }
    }
}

/// Growable words that start on a cache line, so that no vector load straddles two.
#[derive(Default)]
pub struct Aligned(Vec<Line>);

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Line([i32; 16]);

impl Aligned {
    /// The first `len` words, keeping what they held. Memory is only ever added.
    #[inline]
    pub fn take<T: bytemuck::Pod>(&mut self, len: usize) -> &mut [T] {
        if self.0.len() * 16 < len {
            self.0.resize(len.div_ceil(16), Line([0; 16]));
        }
        &mut self.all()[..len]
    }

    #[inline]
    pub fn all<T: bytemuck::Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.0)
    }

    #[inline]
    pub fn get<T: bytemuck::Pod>(&self) -> &[T] {
        bytemuck::cast_slice(&self.0)
    }

    /// Makes every word a NaN.
    pub fn poison(&mut self) {
        self.0.fill(Line([f32::NAN.to_bits() as i32; 16]));
    }
}
