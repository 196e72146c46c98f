//! Converts rows of a matrix to the formats that [`crate::kernels::packed`] describes.

use std::ops::Range;

use antiphon_graph::{Error, Format, Matrix};
use antiphon_weights::{BLOCK, Block, Coding};
use half::{bf16, f16};

use crate::kernels::packed::{BUNDLE, Packing, factor_pairs, high_bits, octet_words};

/// A matrix, and the form that it is to take.
pub struct Unpacked {
    pub matrix: Matrix,
    pub packing: Packing,
    /// Each gate is packed just before its value.
    pub gated: bool,
}

impl Unpacked {
    /// The values and the sides of some bundles, which start at an even row. It lets go of the file pages behind them.
    pub fn pack(&self, bundles: Range<usize>) -> Result<[Vec<u32>; 2], Error> {
        let Packing { rows: count, format, .. } = self.packing;
        let rows = bundles.start * self.packing.bundle()..count.min(bundles.end * self.packing.bundle());
        let group = if self.gated { 2 } else { 1 };
        let ranges =
            || (0..group).map(|part| part * count / group).map(|at| at + rows.start / group..at + rows.end / group);
        ranges().try_for_each(|rows| self.matrix.fetch(rows))?;

        let ([values, sides], [values_end, sides_end]) =
            (self.packing.starts(bundles.start), self.packing.starts(bundles.end));
        let mut packed = [vec![0; values_end - values], vec![0; sides_end - sides]];
        let stored = rows.clone().map(|row| row % group * (count / group) + row / group);
        match format {
            Format::Blocks(coding) => self.pack_blocks(stored, coding, &mut packed),
            Format::F32 | Format::Bf16 => self.pack_floats(stored, &mut packed[0]),
        }
        ranges().for_each(|rows| self.matrix.release(rows));
        Ok(packed)
    }

    fn pack_floats(&self, rows: impl Iterator<Item = usize>, words: &mut [u32]) {
        let mut values = vec![0.0; self.packing.octets() * 8];
        for (row, words) in rows.zip(words.chunks_mut(self.packing.starts(1)[0])) {
            self.matrix.read_row(row, &mut values[..self.packing.depth]);
            if self.packing.format == Format::F32 {
                words.copy_from_slice(bytemuck::cast_slice(&values));
            } else {
                let bits = |value| u32::from(bf16::from_f32(value).to_bits());
                for (word, &[low, high]) in words.iter_mut().zip(values.as_chunks().0) {
                    *word = bits(low) | bits(high) << 16;
                }
            }
        }
    }

    fn pack_blocks(&self, rows: impl Iterator<Item = usize>, coding: Coding, [codes, sides]: &mut [Vec<u32>; 2]) {
        let mut blocks = vec![Block::default(); self.packing.octets() * 8 / BLOCK];
        let mut values = vec![0.0; blocks.len() * BLOCK];
        let is_stored = self.matrix.coding() == Some(coding);
        let (code_words, side_words) =
            (4 * BUNDLE * octet_words(self.packing.format), 2 * factor_pairs(coding) + 4 * high_bits(coding));
        for (at, row) in rows.enumerate() {
            if is_stored {
                self.matrix.read_blocks(row, &mut blocks);
            } else {
                self.matrix.read_row(row, &mut values[..self.packing.depth]);
                blocks
                    .iter_mut()
                    .zip(values.as_chunks().0)
                    .for_each(|(block, values)| *block = quantise(values, coding));
            }
            for (block, index) in blocks.iter().zip(at / BUNDLE * blocks.len()..) {
                let (codes, sides) = (&mut codes[index * code_words..], &mut sides[index * side_words..]);
                place(block, coding, at % BUNDLE, codes, sides);
            }
        }
    }
}

/// Adds `block` as row `row` of a bundle, whose codes and record for that block start the two slices.
fn place(block: &Block, coding: Coding, row: usize, codes: &mut [u32], record: &mut [u32]) {
    const BYTES: u32 = 0x0101_0101;
    let (factors, high) = record.split_at_mut(2 * factor_pairs(coding));
    let second = if coding.has_offset() { block.offset } else { block.scales[1] };
    for (pair, factor) in factors.chunks_mut(2).zip([block.scales[0], second]) {
        pair[row / 2] |= u32::from(f16::from_f32(factor).to_bits()) << (row % 2 * 16);
    }
    let (extra, halves): (_, [u32; 8]) = (high_bits(coding), bytemuck::cast(block.codes));
    for (at, &half) in halves.iter().enumerate() {
        let (octet, place) = (at / 2, 2 * row + at % 2);
        if coding.bits() == 8 {
            codes[octet * 2 * BUNDLE + place] = half;
        } else {
            codes[octet * BUNDLE + row] |= (half & (0xf * BYTES)) << (at % 2 * 4);
        }
        if extra > 0 {
            high[octet * extra + place * extra / 8] |= (half >> 4 & (0xf * BYTES)) << (place * extra % 8);
        }
    }
}

/// `coding` has evenly spaced levels around zero.
fn quantise(values: &[f32; BLOCK], coding: Coding) -> Block {
    // There is one more level below zero than above, so the scale's sign puts the largest value there.
    let zero = f32::from(coding.zero());
    let largest =
        values.iter().fold(0.0f32, |largest, &value| if value.abs() > largest.abs() { value } else { largest });
    let scale = f16::from_f32(largest / -zero).to_f32();
    let factor = if scale.is_normal() { scale.recip() } else { 0.0 };
    let codes = values.map(|value| (value * factor + zero + 0.5).min(2.0 * zero - 1.0) as u8);
    Block { codes, scales: [scale; 2], offset: 0.0 }
}
