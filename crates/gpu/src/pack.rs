//! Converts rows of f32 to the formats that [`crate::kernels::packed`] reads.

use antiphon_graph::Precision;
use half::bf16;

use crate::kernels::packed::{BLOCK, octet_words};

/// Packed values, and the scales of their blocks.
#[derive(Default)]
pub struct Packed {
    pub words: Vec<u32>,
    /// Two to a word.
    pub scales: Vec<u32>,
}

/// Packs `values`, which are whole blocks.
pub fn pack(values: &[f32], format: Precision) -> Packed {
    let mut packed = Packed { words: Vec::with_capacity(values.len() / 8 * octet_words(format)), scales: Vec::new() };
    match format {
        Precision::F32 => packed.words.extend_from_slice(bytemuck::cast_slice(values)),
        Precision::Bf16 => {
            let pairs = values.as_chunks().0.iter();
            packed.words.extend(pairs.map(|&[low, high]| bf16_bits(low) | bf16_bits(high) << 16));
        }
        Precision::Int8 | Precision::Int4 => {
            for (index, block) in values.as_chunks().0.iter().enumerate() {
                let scale = quantise(block, 4 * octet_words(format), &mut packed.words);
                match packed.scales.last_mut() {
                    Some(pair) if index % 2 == 1 => *pair |= scale << 16,
                    _ => packed.scales.push(scale),
                }
            }
        }
    }
    packed
}

fn bf16_bits(value: f32) -> u32 {
    bf16::from_f32(value).to_bits().into()
}

/// Appends the block's levels of `bits` each, and returns its scale in bf16.
fn quantise(block: &[f32; BLOCK], bits: usize, words: &mut Vec<u32>) -> u32 {
    // There is one more level below zero than above, so the scale's sign puts the largest value there.
    let half_range = (1 << (bits - 1)) as f32;
    let largest =
        block.iter().fold(0.0f32, |largest, &value| if value.abs() > largest.abs() { value } else { largest });
    let scale = bf16::from_f32(largest / -half_range);
    let factor = if scale.is_normal() { scale.to_f32().recip() } else { 0.0 };
    let level = |value: f32| (value * factor + half_range + 0.5).min(2.0 * half_range - 1.0) as u32;
    let word = |values: &[f32]| values.iter().rev().fold(0, |word, &value| word << bits | level(value));
    words.extend(block.chunks(32 / bits).map(word));
    scale.to_bits().into()
}
