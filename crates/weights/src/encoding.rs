//! The ways a file packs numbers into bytes, under GGUF's names for them.
//!
//! The K types and IQ4_XS pack eight blocks together, with small integer scales under one shared f16.

use std::array::from_fn;

use half::{bf16, f16, slice::HalfFloatSliceExt};

use crate::{BLOCK, Block, Coding};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(non_camel_case_types, reason = "users know these spellings, and `Debug` shows them")]
pub(crate) enum Encoding {
    F32,
    F16,
    BF16,
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q4_K,
    Q5_K,
    Q6_K,
    IQ4_NL,
    IQ4_XS,
}

impl Encoding {
    pub(crate) const ALL: [Self; 13] = {
        use Encoding::*;
        [F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS]
    };

    /// The encoding that safetensors or GGUF calls `name`.
    pub(crate) fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|encoding| format!("{encoding:?}") == name)
    }

    /// The values and the bytes in the smallest whole unit.
    pub(crate) fn unit(self) -> (usize, usize) {
        match self {
            Self::F32 => (1, 4),
            Self::F16 | Self::BF16 => (1, 2),
            Self::Q8_0 => (32, 34),
            Self::Q4_0 | Self::IQ4_NL => (32, 18),
            Self::Q4_1 => (32, 20),
            Self::Q5_0 => (32, 22),
            Self::Q5_1 => (32, 24),
            Self::Q4_K => (256, 144),
            Self::Q5_K => (256, 176),
            Self::Q6_K => (256, 210),
            Self::IQ4_XS => (256, 136),
        }
    }

    /// The size of `values` values, which fill whole units.
    pub(crate) fn bytes(self, values: usize) -> usize {
        let (unit_values, unit_bytes) = self.unit();
        values / unit_values * unit_bytes
    }

    pub(crate) fn coding(self) -> Option<Coding> {
        match self {
            Self::F32 | Self::F16 | Self::BF16 => None,
            Self::Q8_0 => Some(Coding::Int8),
            Self::Q6_K => Some(Coding::Int6),
            Self::Q5_0 => Some(Coding::Int5),
            Self::Q5_1 | Self::Q5_K => Some(Coding::Int5Offset),
            Self::Q4_0 => Some(Coding::Int4),
            Self::Q4_1 | Self::Q4_K => Some(Coding::Int4Offset),
            Self::IQ4_NL | Self::IQ4_XS => Some(Coding::Table4),
        }
    }

    /// Fills `out` from value `start` of the floats in `data`.
    pub(crate) fn read_floats(self, data: &[u8], start: usize, out: &mut [f32]) {
        fn convert<const N: usize>(bytes: &[u8], out: &mut [f32], widen: impl Fn([u8; N]) -> f32) {
            for (value, bytes) in out.iter_mut().zip(bytes.as_chunks().0) {
                *value = widen(*bytes);
            }
        }
        let bytes = &data[self.bytes(start)..][..self.bytes(out.len())];
        match self {
            Self::F32 => convert(bytes, out, f32::from_le_bytes),
            Self::BF16 => convert(bytes, out, |bytes| bf16::from_le_bytes(bytes).to_f32()),
            // Only the conversion of a slice uses the processor's vector instructions.
            Self::F16 => {
                let mut halves = [f16::ZERO; 256];
                for (out, bytes) in out.chunks_mut(halves.len()).zip(bytes.chunks(size_of_val(&halves))) {
                    halves.iter_mut().zip(bytes.as_chunks().0).for_each(|(half, b)| *half = f16::from_le_bytes(*b));
                    halves[..out.len()].convert_to_f32_slice(out);
                }
            }
            _ => unreachable!("{self:?} is read as blocks"),
        }
    }

    /// Fills `out` with every `stride`th of the unquantised values in `data`, from index `start`.
    pub(crate) fn read_column(self, data: &[u8], start: usize, stride: usize, out: &mut [f32]) {
        fn gather<const N: usize>(bytes: &[u8], stride: usize, out: &mut [f32], widen: impl Fn([u8; N]) -> f32) {
            let values = bytes.as_chunks().0;
            out.iter_mut().enumerate().for_each(|(at, value)| *value = widen(values[at * stride]));
        }
        let bytes = &data[self.bytes(start)..];
        match self {
            Self::F32 => gather(bytes, stride, out, f32::from_le_bytes),
            Self::BF16 => gather(bytes, stride, out, |bytes| bf16::from_le_bytes(bytes).to_f32()),
            Self::F16 => gather(bytes, stride, out, |bytes| f16::from_le_bytes(bytes).to_f32()),
            _ => unreachable!("{self:?} is read as blocks"),
        }
    }

    /// Fills `out` from block `first` of the quantised values in `data`.
    pub(crate) fn read_blocks(self, data: &[u8], first: usize, out: &mut [Block]) {
        match self {
            Self::Q8_0 => {
                unpack(data, first, out, |b: &[u8; 34]| [block(from_fn(|i| b[2 + i] ^ 128), half(b, 0), 0.0)])
            }
            Self::Q4_0 | Self::IQ4_NL => {
                unpack(data, first, out, |b: &[u8; 18]| [block(nibbles(&b[2..]), half(b, 0), 0.0)]);
            }
            Self::Q4_1 => unpack(data, first, out, |b: &[u8; 20]| [block(nibbles(&b[4..]), half(b, 0), half(b, 2))]),
            Self::Q5_0 => unpack(data, first, out, |b: &[u8; 22]| [block(five_bits(&b[2..]), half(b, 0), 0.0)]),
            Self::Q5_1 => unpack(data, first, out, |b: &[u8; 24]| [block(five_bits(&b[4..]), half(b, 0), half(b, 2))]),
            Self::Q4_K => unpack(data, first, out, |b: &[u8; 144]| k_blocks(b, &[0; BLOCK], &b[16..])),
            Self::Q5_K => unpack(data, first, out, |b: &[u8; 176]| k_blocks(b, &b[16..48], &b[48..])),
            Self::Q6_K => unpack(data, first, out, q6_k),
            Self::IQ4_XS => unpack(data, first, out, iq4_xs),
            Self::F32 | Self::F16 | Self::BF16 => unreachable!("{self:?} has no blocks"),
        }
    }
}

/// Fills `out` from block `first` on, where `decode` turns each unit of `BYTES` bytes into `BLOCKS` blocks.
fn unpack<const BYTES: usize, const BLOCKS: usize>(
    data: &[u8],
    first: usize,
    out: &mut [Block],
    decode: impl Fn(&[u8; BYTES]) -> [Block; BLOCKS],
) {
    let units = data.as_chunks().0;
    let skipped = first % BLOCKS;
    let (head, rest) = out.split_at_mut(((BLOCKS - skipped) % BLOCKS).min(out.len()));
    if !head.is_empty() {
        head.copy_from_slice(&decode(&units[first / BLOCKS])[skipped..][..head.len()]);
    }
    let units = &units[first.div_ceil(BLOCKS)..][..rest.len().div_ceil(BLOCKS)];
    let (whole, tail) = rest.as_chunks_mut();
    whole.iter_mut().zip(units).for_each(|(out, unit)| *out = decode(unit));
    if !tail.is_empty() {
        tail.copy_from_slice(&decode(&units[whole.len()])[..tail.len()]);
    }
}

#[inline(always)]
fn block(codes: [u8; BLOCK], scale: f32, offset: f32) -> Block {
    Block { codes, scales: [scale; 2], offset }
}

#[inline(always)]
fn half(bytes: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([bytes[at], bytes[at + 1]]).to_f32_const()
}

/// The low halves of 16 bytes, then their high halves.
#[inline(always)]
fn nibbles(bytes: &[u8]) -> [u8; BLOCK] {
    let mut codes = [0; BLOCK];
    for (i, byte) in bytes[..16].iter().enumerate() {
        (codes[i], codes[i + 16]) = (byte & 15, byte >> 4);
    }
    codes
}

/// Codes from 32 top bits followed by [`nibbles`].
#[inline(always)]
fn five_bits(bytes: &[u8]) -> [u8; BLOCK] {
    const EACH_BYTE: u64 = 0x0101_0101_0101_0101;
    let mut codes = nibbles(&bytes[4..]);
    for (codes, &top) in codes.as_chunks_mut::<8>().0.iter_mut().zip(bytes) {
        // Byte i keeps bit i of `top`; adding 127 carries any set bit to the byte's top, three places above its own.
        let kept = (u64::from(top) * EACH_BYTE) & 0x8040_2010_0804_0201;
        *codes = (u64::from_le_bytes(*codes) | ((kept + 127 * EACH_BYTE) >> 3) & (16 * EACH_BYTE)).to_le_bytes();
    }
    codes
}

/// Q4_K and Q5_K, whose `header` holds two f16 units and then a 6-bit scale and minimum for each block.
#[inline(always)]
fn k_blocks(header: &[u8], top: &[u8], low: &[u8]) -> [Block; 8] {
    let (scale_unit, minimum_unit, packed) = (half(header, 0), half(header, 2), &header[4..16]);
    let mut blocks = [Block::default(); 8];
    for (n, out) in blocks.iter_mut().enumerate() {
        let (scale, minimum) = match n {
            0..4 => (packed[n] & 63, packed[n + 4] & 63),
            _ => (packed[n + 4] & 15 | packed[n - 4] >> 6 << 4, packed[n + 4] >> 4 | packed[n] >> 6 << 4),
        };
        let (low, top) = (&low[n / 2 * BLOCK..][..BLOCK], &top[..BLOCK]);
        let codes = from_fn(|i| low[i] >> (n % 2 * 4) & 15 | (top[i] >> n & 1) << 4);
        *out = block(codes, scale_unit * f32::from(scale), -(minimum_unit * f32::from(minimum)));
    }
    blocks
}

/// 128 bytes of low nibbles, 64 of top bit pairs, 16 signed scales and their unit.
#[inline(always)]
fn q6_k(bytes: &[u8; 210]) -> [Block; 8] {
    let unit = half(bytes, 208);
    let mut blocks = [Block::default(); 8];
    for (n, out) in blocks.iter_mut().enumerate() {
        let (low, top) = (&bytes[(n / 4 * 2 + n % 2) * BLOCK..][..BLOCK], &bytes[128 + n / 4 * BLOCK..][..BLOCK]);
        out.codes = from_fn(|i| low[i] >> (n % 4 / 2 * 4) & 15 | (top[i] >> (n % 4 * 2) & 3) << 4);
        out.scales = from_fn(|part| unit * f32::from(bytes[192 + 2 * n + part].cast_signed()));
    }
    blocks
}

/// A unit, the top two and then the low four bits of eight scales, and each block's [`nibbles`].
#[inline(always)]
fn iq4_xs(bytes: &[u8; 136]) -> [Block; 8] {
    let unit = half(bytes, 0);
    let mut blocks = [Block::default(); 8];
    for (n, out) in blocks.iter_mut().enumerate() {
        let scale = bytes[4 + n / 2] >> (n % 2 * 4) & 15 | (bytes[2 + n / 4] >> (n % 4 * 2) & 3) << 4;
        *out = block(nibbles(&bytes[8 + 16 * n..]), unit * (f32::from(scale) - 32.0), 0.0);
    }
    blocks
}
