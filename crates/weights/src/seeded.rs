//! Weights as a pure function of seed, name and index. `tools/seeded.py` computes the same values for the
//! reference implementations, so tests share random models without storing them.

use half::f16;

use crate::{Block, Coding};

/// Uniform values around `centre`, scaled so that activations keep their size from layer to layer.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Seeded {
    key: u64,
    centre: f32,
    radius: f32,
}

impl Seeded {
    pub(crate) fn new(seed: u64, name: &str, shape: &[usize]) -> Self {
        // FNV-1a.
        let key =
            name.bytes().fold(0xcbf2_9ce4_8422_2325 ^ seed, |h, b| (h ^ u64::from(b)).wrapping_mul(0x100_0000_01b3));
        let (centre, radius) = match shape {
            [_, fan_in @ ..] if !fan_in.is_empty() => {
                (0.0, (3.0 / fan_in.iter().map(|&n| n as f64).product::<f64>()).sqrt() as f32)
            }
            _ if name.ends_with("bias") => (0.0, 0.25),
            _ => (1.0, 0.25),
        };
        Self { key, centre, radius }
    }

    pub(crate) fn value(self, index: usize) -> f32 {
        self.centre + self.radius * self.unit(index)
    }

    /// A block of uniform codes, whose values have mean zero and about the variance of [`value`](Self::value)'s.
    pub(crate) fn block(self, index: usize, coding: Coding) -> Block {
        let (first, top_code) = (8 * index, u8::MAX >> (8 - coding.bits()));
        let words: [[u8; 8]; 4] = std::array::from_fn(|word| self.bits(first + word).to_le_bytes());
        let codes = std::array::from_fn(|i| words.as_flattened()[i] & top_code);
        let half_range = (coding.level(top_code) - coding.level(0)) as f32 / 2.0;
        let exact = |value: f32| f16::from_f32(value).to_f32();
        let scales = [0, coding.scales() - 1].map(|part| {
            let unit = self.unit(first + 4 + part);
            exact((0.75f32.copysign(unit) + unit / 2.0) * self.radius / half_range)
        });
        let centring = -scales[0] * half_range * (1.0 + self.unit(first + 6) / 8.0);
        Block { codes, scales, offset: if coding.has_offset() { exact(centring) } else { 0.0 } }
    }

    /// Uniform in -1..1.
    fn unit(self, index: usize) -> f32 {
        (self.bits(index) >> 40) as f32 / (1 << 23) as f32 - 1.0
    }

    fn bits(self, index: usize) -> u64 {
        // SplitMix64.
        let mut z = self.key.wrapping_add((index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    }
}
