//! The right-hand side of a product, laid out in the order that `multiply` streams it.
//!
//! A panel is two vectors' worth of columns (output channels, or keys), stored from the first depth to the last:
//!
//! | Format | One unit of depth | Words in it, for a panel of W columns |
//! |---|---|---|
//! | f32 | 1 value | W floats |
//! | bf16 | 1 value | W / 2: columns c and c + W / 2 share a word |
//! | int8 | a block | 8 rows of W words, then W scales |
//! | int4 | a block | 4 rows of W words, then W scales |

use std::{marker::PhantomData, ops::Range};

use antiphon_graph::Precision;

use crate::{
    block::{BLOCK, Block, Side, WORDS, quantise, quantise_nibbles},
    simd::Simd,
};

/// The shape of a set of panels. The words themselves are kept by their owner.
#[derive(Clone, Copy)]
pub struct Panels<S> {
    pub format: Precision,
    /// Words from one panel to the next.
    pub stride: usize,
    simd: PhantomData<S>,
}

/// Whether `format` holds blocks of integers, and so needs quantised activations.
pub fn is_integer(format: Precision) -> bool {
    matches!(format, Precision::Int8 | Precision::Int4)
}

/// The units of `format` that cover a range of depths.
pub fn units(format: Precision, depths: Range<usize>) -> Range<usize> {
    if is_integer(format) { depths.start / BLOCK..depths.end.div_ceil(BLOCK) } else { depths }
}

impl<S: Simd> Panels<S> {
    /// Columns in a panel.
    pub const WIDTH: usize = 2 * S::LANES;

    /// Panels with room for `depth` values in each column.
    pub fn new(format: Precision, depth: usize) -> Self {
        Self { format, stride: units(format, 0..depth).end * Self::unit_words(format), simd: PhantomData }
    }

    pub const fn unit_words(format: Precision) -> usize {
        match format {
            Precision::F32 => Self::WIDTH,
            Precision::Bf16 => S::LANES,
            Precision::Int8 => (WORDS + 1) * Self::WIDTH,
            Precision::Int4 => (WORDS / 2 + 1) * Self::WIDTH,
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

    /// Writes `values` down `column` from depth `start`. For integer formats `start` begins a block, and the last
    /// block is filled up with zeros.
    #[inline(always)]
    pub fn write(&self, simd: S, words: &mut [i32], column: usize, start: usize, values: &[f32]) {
        let (lane, unit_words) = (column % Self::WIDTH, Self::unit_words(self.format));
        let panel = &mut words[column / Self::WIDTH * self.stride..][..self.stride];
        let units = panel[units(self.format, start..start).start * unit_words..].chunks_exact_mut(unit_words);
        match self.format {
            Precision::F32 => units.zip(values).for_each(|(unit, value)| unit[lane] = value.to_bits() as i32),
            Precision::Bf16 => {
                let shift = lane / S::LANES * 16;
                for (unit, &value) in units.zip(values) {
                    let word = &mut unit[lane % S::LANES];
                    *word = *word & !(0xffff << shift) | i32::from(half::bf16::from_f32(value).to_bits()) << shift;
                }
            }
            Precision::Int8 | Precision::Int4 => {
                for (unit, values) in units.zip(values.chunks(BLOCK)) {
                    let mut padded = [0.0; BLOCK];
                    let values = values.try_into().unwrap_or_else(|_| {
                        padded[..values.len()].copy_from_slice(values);
                        &padded
                    });
                    let mut put = |scale: f32, rows: &[i32], flip: i32| {
                        rows.iter().enumerate().for_each(|(row, word)| unit[row * Self::WIDTH + lane] = word ^ flip);
                        unit[rows.len() * Self::WIDTH + lane] = scale.to_bits() as i32;
                    };
                    if self.format == Precision::Int8 {
                        let mut block = [Block::default()];
                        quantise(simd, values, &mut block, Side::Weights);
                        put(block[0].scale, &block[0].words, S::WEIGHT_ZERO.wrapping_mul(0x0101_0101));
                    } else {
                        let (scale, rows) = quantise_nibbles(values);
                        put(scale, &rows, 0);
                    }
                }
            }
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
