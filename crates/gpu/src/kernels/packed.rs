//! Weights and cached keys in memory. Fetching and widening are separate, so that a unit can have many loads in
//! flight.
//!
//! A matrix is a sequence of *bundles* of rows, and a bundle a sequence of octets. Floats have one row to a bundle.
//! Codes have four, so that one load of 16 bytes is the same octet of four rows, and meets the same activations:
//!
//! - Eight-bit codes take two words for each row, in order.
//! - The others take one. Its byte i has the low four bits of code i, and above them those of code i + 4.
//!
//! After the codes come the *sides*: a record for each block of a bundle, made of pairs of words.
//!
//! 1. The scales of the four rows, in f16.
//! 2. Their offsets, or the scales of the block's second half, if the coding has either.
//! 3. For each octet, a word for each bit that a code has beyond four. Counting through byte i of those words, each
//!    row has the high bits of its code i, and then those of its code i + 4.

use antiphon_graph::Format;
use antiphon_weights::{BLOCK, Coding};
use cubecl::prelude::*;

use super::{
    Hardware, Pair, Quad, Words,
    math::{four, splat},
    ptx,
};

/// Rows in a bundle of codes.
pub const BUNDLE: usize = 4;

pub fn coding(format: Format) -> Option<Coding> {
    if let Format::Blocks(coding) = format { Some(coding) } else { None }
}

/// A matrix, which is padded with zeros to whole bundles and blocks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Packing {
    pub rows: usize,
    pub depth: usize,
    pub format: Format,
}

impl Packing {
    /// Rows in a bundle.
    pub fn bundle(self) -> usize {
        if coding(self.format).is_some() { BUNDLE } else { 1 }
    }

    pub fn bundles(self) -> usize {
        self.rows.div_ceil(self.bundle())
    }

    /// Octets in a row.
    pub fn octets(self) -> usize {
        self.depth.next_multiple_of(BLOCK) / 8
    }

    /// The words at which a bundle's values and its sides start.
    pub fn starts(self, bundle: usize) -> [usize; 2] {
        let values = self.bundle() * self.octets() * octet_words(self.format);
        let sides = coding(self.format).map_or(0, |coding| self.octets() / 4 * 2 * record_pairs(coding));
        [bundle * values, self.bundles() * values + bundle * sides]
    }

    /// Its size, in whole loads.
    pub fn words(self) -> usize {
        self.starts(self.bundles())[1].next_multiple_of(4)
    }
}

/// Words for one octet of one row, without its sides.
pub fn octet_words(format: Format) -> usize {
    match format {
        Format::F32 => 8,
        Format::Bf16 => 4,
        Format::Blocks(coding) => coding.bits() / 4,
    }
}

pub fn high_bits(coding: Coding) -> usize {
    coding.bits() % 4
}

/// Pairs of f16 factors in a record of the sides.
pub fn factor_pairs(coding: Coding) -> usize {
    coding.scales() + usize::from(coding.has_offset())
}

fn record_pairs(coding: Coding) -> usize {
    factor_pairs(coding) + 2 * high_bits(coding)
}

pub fn has_offset(format: Format) -> bool {
    coding(format).is_some_and(Coding::has_offset)
}

/// Registers for `octets` fetched octets, eight words each. The octets of a bundle pool theirs: codes, then factors,
/// then high bits.
#[cube]
pub fn registers(#[comptime] octets: usize) -> Array<Words> {
    Array::<Words>::new(comptime![2 * octets])
}

/// Loads octet `index` of some floats into place `at` of some [`registers`].
#[cube]
pub fn fetch(
    values: &[Words],
    index: usize,
    held: &mut Array<Words>,
    #[comptime] at: usize,
    #[comptime] format: Format,
) {
    let loads = comptime![octet_words(format) / 4];
    #[unroll]
    for load in 0..loads {
        held[2 * at + load] = values[index * loads + load];
    }
}

/// Loads one octet of a bundle, whose rows take the places from `at`, a multiple of their number. Beyond the matrix it
/// repeats the last bundle and octet. `values` and `sides` are the same buffer, in which the matrix is at load `start`.
#[cube]
pub fn fetch_bundle(
    values: &[Words],
    sides: &[Pair],
    start: usize,
    bundle: usize,
    octet: usize,
    held: &mut Array<Words>,
    #[comptime] at: usize,
    #[comptime] packing: Packing,
) {
    let format = packing.format;
    let index = min(bundle, packing.bundles() - 1) * packing.octets() + min(octet, packing.octets() - 1);
    let loads = comptime![octet_words(format) * packing.bundle() / 4];
    #[unroll]
    for load in 0..loads {
        held[2 * at + load] = values[start + index * loads + load];
    }
    if comptime![coding(format).is_some()] {
        let coding = comptime![coding(format).expect("checked above")];
        let record = start * 2 + comptime![packing.starts(0)[1] / 2] + index / 4 * comptime![record_pairs(coding)];
        let scales = sides[record + index % 4 * comptime![coding.scales()] / 4];
        let offsets = if comptime![coding.has_offset()] { sides[record + 1] } else { scales };
        held[2 * at + 2] = four::<u32>(
            scales.extract(0usize),
            scales.extract(1usize),
            offsets.extract(0usize),
            offsets.extract(1usize),
        );
        let extra = comptime![high_bits(coding)];
        if comptime![extra > 0] {
            let word = index % 4 * extra;
            let high = sides[record + comptime![factor_pairs(coding)] + word / 2];
            let first = select(word % 2 == 0, high.extract(0usize), high.extract(1usize));
            held[2 * at + 3] = four::<u32>(first, high.extract(1usize), 0u32, 0u32);
        }
    }
}

/// The `bits` from bit `start` of `word`, less `zero`. Placed among the low bits of the right power of two, they need
/// no conversion instruction, and seldom a shift.
#[cube]
fn field(
    word: u32,
    #[comptime] start: usize,
    #[comptime] bits: usize,
    #[comptime] zero: u8,
    #[comptime] hardware: Hardware,
) -> f32 {
    let near = if comptime![start >= 16] { word >> 16 } else { word };
    let mask = comptime![((1u32 << bits) - 1) << (start % 16)];
    let power = comptime![(1u32 << (23 - start % 16)) as f32];
    let placed = if hardware.ptx {
        ptx::mask_and_set(near, mask, comptime![power.to_bits()])
    } else {
        (near & mask) | comptime![power.to_bits()]
    };
    f32::reinterpret(placed) - comptime![power + f32::from(zero)]
}

/// Four levels of [`Coding::TABLE`], each plus 128.
fn table_word(index: usize) -> u32 {
    u32::from_le_bytes(std::array::from_fn(|at| Coding::TABLE[4 * index + at].cast_unsigned() ^ 128))
}

/// The level of the code in `nibble` of `word`.
#[cube]
fn table_level(word: u32, #[comptime] nibble: usize, #[comptime] hardware: Hardware) -> f32 {
    let first = comptime![table_word(0)];
    let second = comptime![table_word(1)];
    let third = comptime![table_word(2)];
    let fourth = comptime![table_word(3)];
    if hardware.ptx {
        let codes = word >> comptime![(nibble / 4 * 16) as u32];
        let low = ptx::pick_bytes(first, second, codes & 0x7777u32);
        let high = ptx::pick_bytes(third, fourth, codes & 0x7777u32);
        let levels = ptx::pick_bytes(low, high, ptx::mask_and_set(codes >> 1, 0x4444u32, 0x3210u32));
        field(levels, comptime![nibble % 4 * 8], 8usize, 128u8, hardware)
    } else {
        let code = word >> comptime![(nibble * 4) as u32];
        let odd = code & 4 != 0;
        let levels = select(code & 8 != 0, select(odd, fourth, third), select(odd, second, first));
        field(levels >> ((code & 3) * 8), 0usize, 8usize, 128u8, hardware)
    }
}

#[cube]
fn level(
    held: &Array<Words>,
    #[comptime] at: usize,
    #[comptime] channel: usize,
    #[comptime] coding: Coding,
    #[comptime] hardware: Hardware,
) -> f32 {
    let row = comptime![at % BUNDLE];
    let first = comptime![2 * (at - row)];
    let half = comptime![channel / 4];
    let byte = comptime![channel % 4 * 8];
    let bits = comptime![coding.bits()];
    let zero = comptime![coding.zero()];
    if comptime![bits == 8] {
        field(held[first + row / 2].extract(row % 2 * 2 + half), byte, bits, zero, hardware)
    } else if comptime![coding == Coding::Table4] {
        table_level(held[first].extract(row), comptime![byte / 4 + half], hardware)
    } else if comptime![bits == 4] {
        field(held[first].extract(row), comptime![byte + 4 * half], bits, zero, hardware)
    } else {
        let from = comptime![((2 * row + half) * high_bits(coding)) as u32];
        let high = held[first + 3].extract(comptime![from as usize / 8]);
        let moved =
            if comptime![from % 8 > 4] { high >> comptime![from % 8 - 4] } else { high << comptime![4 - from % 8] };
        let low = held[first].extract(row) >> comptime![4 * half as u32];
        field((low & 0x0f0f_0f0fu32) | (moved & 0xf0f0_f0f0u32), byte, bits, zero, hardware)
    }
}

/// The first or second `half` of a fetched octet, before its [`scale`] and [`offset`].
#[cube]
pub fn levels(
    held: &Array<Words>,
    #[comptime] at: usize,
    #[comptime] half: usize,
    #[comptime] format: Format,
    #[comptime] hardware: Hardware,
) -> Quad {
    let mut quad = splat(0.0f32);
    #[unroll]
    for within in 0..4usize {
        let channel = comptime![4 * half + within];
        let value = if comptime![format == Format::F32] {
            f32::reinterpret(held[2 * at + half].extract(within))
        } else if comptime![format == Format::Bf16] {
            let word = held[2 * at].extract(comptime![channel / 2]);
            f32::reinterpret(if comptime![channel % 2 == 0] { word << 16 } else { word & 0xffff_0000u32 })
        } else {
            level(held, at, channel, comptime![coding(format).expect("not a float")], hardware)
        };
        quad.insert(within, value);
    }
    quad
}

/// One of the eight f16 factors of the bundle in which place `at` is.
#[cube]
fn factor(held: &Array<Words>, #[comptime] at: usize, #[comptime] which: usize, #[comptime] hardware: Hardware) -> f32 {
    let word = held[comptime![2 * (at - at % BUNDLE) + 2]].extract(comptime![which / 2]);
    if hardware.ptx {
        ptx::widen_f16(word, comptime![which % 2])
    } else {
        let bits = word >> comptime![(which % 2 * 16) as u32];
        let if_normal = f32::reinterpret(((bits & 0x7fffu32) << 13) + 0x3800_0000u32);
        // The second is the smaller exactly when the exponent is zero, and is then the value.
        let magnitude = min(if_normal, if_normal * 2.0f32 - comptime![2f32.powi(-14)]);
        f32::reinterpret(u32::reinterpret(magnitude) | ((bits & 0x8000u32) << 16))
    }
}

/// Of a fetched octet of codes.
#[cube]
pub fn scale(held: &Array<Words>, #[comptime] at: usize, #[comptime] hardware: Hardware) -> f32 {
    factor(held, at, comptime![at % BUNDLE], hardware)
}

/// Of a fetched octet whose format [has one](has_offset).
#[cube]
pub fn offset(held: &Array<Words>, #[comptime] at: usize, #[comptime] hardware: Hardware) -> f32 {
    factor(held, at, comptime![BUNDLE + at % BUNDLE], hardware)
}

/// The values of the first or second `half` of a fetched octet.
#[cube]
pub fn widen(
    held: &Array<Words>,
    #[comptime] at: usize,
    #[comptime] half: usize,
    #[comptime] format: Format,
    #[comptime] hardware: Hardware,
) -> Quad {
    let mut quad = levels(held, at, half, format, hardware);
    if comptime![coding(format).is_some()] {
        quad *= splat(scale(held, at, hardware));
    }
    if comptime![has_offset(format)] {
        quad += splat(offset(held, at, hardware));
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
    if hardware.tensor_cores { ptx::bf16_pair(low, high) } else { round_to_bf16(low) | (round_to_bf16(high) << 16) }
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
    #[comptime] format: Format,
    #[comptime] hardware: Hardware,
) -> Words {
    if comptime![format == Format::Bf16] {
        held[2 * at]
    } else {
        narrow(widen(held, at, 0usize, format, hardware), widen(held, at, 1usize, format, hardware), hardware)
    }
}

/// Stores octet `index` in f32 or bf16.
#[cube]
pub fn write(
    values: &mut [Words],
    index: usize,
    low: Quad,
    high: Quad,
    #[comptime] format: Format,
    #[comptime] hardware: Hardware,
) {
    if comptime![format == Format::F32] {
        values[index * 2] = Words::reinterpret(low);
        values[index * 2 + 1] = Words::reinterpret(high);
    } else {
        values[index] = narrow(low, high, hardware);
    }
}
