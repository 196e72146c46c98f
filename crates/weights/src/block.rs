//! Quantised values in one form, whichever way a file packs them.

/// The number of values in a [`Block`].
pub const BLOCK: usize = 32;

/// How a block is coded: value `i` is `scales[i / 16] * coding.level(codes[i]) + offset`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Coding {
    /// GGUF's Q8_0.
    Int8,
    /// Q6_K, the only coding whose two scales differ.
    Int6,
    /// Q5_0.
    Int5,
    /// Q5_1 and Q5_K.
    Int5Offset,
    /// Q4_0.
    Int4,
    /// Q4_1 and Q4_K.
    Int4Offset,
    /// IQ4_NL and IQ4_XS, whose codes index [`TABLE`](Self::TABLE).
    Table4,
}

impl Coding {
    /// Every coding.
    pub const ALL: [Self; 7] =
        [Self::Int8, Self::Int6, Self::Int5, Self::Int5Offset, Self::Int4, Self::Int4Offset, Self::Table4];

    /// The levels of [`Table4`](Self::Table4).
    pub const TABLE: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

    /// The width of a code.
    pub const fn bits(self) -> usize {
        match self {
            Self::Int8 => 8,
            Self::Int6 => 6,
            Self::Int5 | Self::Int5Offset => 5,
            Self::Int4 | Self::Int4Offset | Self::Table4 => 4,
        }
    }

    /// Whether a block's offset can be other than zero.
    pub const fn has_offset(self) -> bool {
        matches!(self, Self::Int5Offset | Self::Int4Offset)
    }

    /// The number of distinct scales in a block.
    pub const fn scales(self) -> usize {
        if matches!(self, Self::Int6) { 2 } else { 1 }
    }

    /// What is subtracted from a code to give its level.
    pub const fn zero(self) -> u8 {
        if self.has_offset() || matches!(self, Self::Table4) { 0 } else { 1 << (self.bits() - 1) }
    }

    /// The integer that `code` stands for.
    #[inline]
    pub fn level(self, code: u8) -> i32 {
        match self {
            Self::Table4 => Self::TABLE[usize::from(code & 15)].into(),
            _ => i32::from(code) - i32::from(self.zero()),
        }
    }
}

/// [`BLOCK`] consecutive values of one row.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Block {
    /// One code a value, in the low [`bits`](Coding::bits) of its byte.
    pub codes: [u8; BLOCK],
    /// The scale of each half.
    pub scales: [f32; 2],
    /// Added to every value.
    pub offset: f32,
}

impl Block {
    /// The values that it stands for.
    #[inline]
    pub fn values(&self, coding: Coding) -> [f32; BLOCK] {
        // Adding -0.0 changes no value, not even a zero's sign.
        let offset = if coding.has_offset() { self.offset } else { -0.0 };
        std::array::from_fn(|i| self.scales[i / 16] * coding.level(self.codes[i]) as f32 + offset)
    }
}
