//! Weights and cached keys in memory: a sequence of octets, each in as few words as its format allows.
//!
//! Integers are stored lowest bits first, with half their range added. Each block of 32 has a bf16 scale in a second
//! buffer. Fetching and widening are separate, so that a unit can have many loads in flight.

use antiphon_graph::Precision;
use cubecl::prelude::*;

use super::{
    Hardware, Packed, Quad, Words,
    math::{four, splat},
    tensor,
};

/// Values that share a scale. Rows of weights are padded with zeros to a multiple of this.
pub const BLOCK: usize = 32;

pub fn octet_words(format: Precision) -> usize {
    match format {
        Precision::F32 => 8,
        Precision::Bf16 => 4,
        Precision::Int8 => 2,
        Precision::Int4 => 1,
    }
}

pub fn is_scaled(format: Precision) -> bool {
    matches!(format, Precision::Int8 | Precision::Int4)
}

/// Registers for `octets` fetched octets, eight words each.
#[cube]
pub fn registers(#[comptime] octets: usize) -> Array<Words> {
    Array::<Words>::new(comptime![2 * octets])
}

#[cube]
fn load(values: &[Packed], index: usize, #[comptime] words: usize) -> Words {
    let loaded = values[index];
    let mut wide = Words::new(0u32);
    #[unroll]
    for word in 0..words {
        wide.insert(word, loaded.extract(word));
    }
    wide
}

/// Loads octet `index` into place `at` of some [`registers`].
#[cube]
pub fn fetch(
    values: &[Packed],
    index: usize,
    held: &mut Array<Words>,
    #[comptime] at: usize,
    #[comptime] format: Precision,
) {
    if comptime![format == Precision::F32] {
        held[2 * at] = load(values, index * 2, 4usize);
        held[2 * at + 1] = load(values, index * 2 + 1, 4usize);
    } else {
        held[2 * at] = load(values, index, comptime![octet_words(format)]);
    }
}

/// Like [`fetch`], for a format that may have scales.
#[cube]
pub fn fetch_scaled(
    values: &[Packed],
    scales: &[u32],
    index: usize,
    held: &mut Array<Words>,
    #[comptime] at: usize,
    #[comptime] format: Precision,
) {
    fetch(values, index, held, at, format);
    if comptime![is_scaled(format)] {
        let block = index / (BLOCK / 8);
        held[2 * at + 1] = four::<u32>(scales[block / 2], (block % 2 * 16) as u32, 0u32, 0u32);
    }
}

/// The first or second `half` of a fetched octet.
#[cube]
pub fn widen(
    held: &Array<Words>,
    #[comptime] at: usize,
    #[comptime] half: usize,
    #[comptime] format: Precision,
) -> Quad {
    let mut quad = splat(0.0f32);
    #[unroll]
    for channel in 0..4usize {
        let bits = comptime![4 * octet_words(format)];
        let start = comptime![(4 * half + channel) * bits];
        let word = held[comptime![2 * at + start / 128]].extract(comptime![start / 32 % 4]);
        let value = if comptime![format == Precision::F32] {
            f32::reinterpret(word)
        } else if comptime![format == Precision::Bf16] {
            f32::reinterpret(if comptime![start % 32 == 0] { word << 16 } else { word & 0xffff_0000u32 })
        } else {
            // As the low bits of the float 2^23, an integer needs no conversion instruction.
            let level = (word >> comptime![(start % 32) as u32]) & comptime![(1u32 << bits) - 1];
            let scale = held[2 * at + 1];
            (f32::reinterpret(level | 0x4b00_0000u32) - comptime![((1 << 23) + (1 << (bits - 1))) as f32])
                * f32::reinterpret((scale.extract(0usize) >> scale.extract(1usize)) << 16)
        };
        quad.insert(channel, value);
    }
    quad
}

#[cube]
fn round_to_bf16(value: f32) -> u32 {
    let bits = u32::reinterpret(value);
    (bits + 0x7fffu32 + ((bits >> 16) & 1u32)) >> 16
}

#[cube]
fn bf16_pair(quad: Quad, #[comptime] pair: usize, #[comptime] hardware: Hardware) -> u32 {
    let low = quad.extract(2 * pair);
    let high = quad.extract(2 * pair + 1);
    if hardware.tensor_cores { tensor::bf16_pair(low, high) } else { round_to_bf16(low) | (round_to_bf16(high) << 16) }
}

/// An octet rounded to bf16.
#[cube]
pub fn narrow(low: Quad, high: Quad, #[comptime] hardware: Hardware) -> Words {
    four::<u32>(
        bf16_pair(low, 0usize, hardware),
        bf16_pair(low, 1usize, hardware),
        bf16_pair(high, 0usize, hardware),
        bf16_pair(high, 1usize, hardware),
    )
}

/// A fetched octet in bf16.
#[cube]
pub fn as_bf16(
    held: &Array<Words>,
    #[comptime] at: usize,
    #[comptime] format: Precision,
    #[comptime] hardware: Hardware,
) -> Words {
    if comptime![format == Precision::Bf16] {
        held[2 * at]
    } else {
        narrow(widen(held, at, 0usize, format), widen(held, at, 1usize, format), hardware)
    }
}

/// Stores octet `index` in f32 or bf16.
#[cube]
pub fn write(
    values: &mut [Packed],
    index: usize,
    low: Quad,
    high: Quad,
    #[comptime] format: Precision,
    #[comptime] hardware: Hardware,
) {
    if comptime![format == Precision::F32] {
        values[index * 2] = Packed::reinterpret(low);
        values[index * 2 + 1] = Packed::reinterpret(high);
    } else {
        values[index] = Packed::cast_from(narrow(low, high, hardware));
    }
}
