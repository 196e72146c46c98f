//! Instruction-set tokens. Holding one proves that the processor has those instructions, so kernels are safe code.
//!
//! A kernel is generic over [`Simd`], marks itself and its closures `#[inline(always)]`, and runs inside
//! [`Simd::enter`]. Only there may the compiler use the wider instructions; anything left as a call is slow.

#[cfg(target_arch = "aarch64")]
pub mod arm;
mod vector;
#[cfg(target_arch = "x86_64")]
pub mod x86;

use rten_simd::{Isa, Simd as _, isa::GenericIsa, ops::BitOps};
pub use vector::Floats;

/// A vector of 32-bit words.
pub type Words<S> = <<S as Simd>::Isa as Isa>::I32;

/// An instruction set: `rten-simd`'s operations, plus the 8-bit dot product that it lacks.
pub trait Simd: Copy + Send + Sync + 'static {
    /// Full-width operations.
    type Isa: Isa;
    /// Operations on at most eight lanes, so that a block of 32 is at least four vectors.
    type Narrow: Isa;

    const NAME: &'static str;
    /// 32-bit lanes in a vector.
    const LANES: usize;
    /// Rows of an integer tile, 4 or 6: as many as leave its sums in registers.
    const INTEGER_ROWS: usize;
    /// The byte that stands for an 8-bit weight of zero: 128 where [`dot`](Self::dot) reads weights as unsigned.
    const WEIGHT_ZERO: i32;
    /// Whether a lane of `dot` is two wrapping 16-bit sums, which limits how blocks are scaled.
    const SUMS_IN_16_BITS: bool = false;
    /// Whether a product that reads several streams of weights should request them ahead.
    const PREFETCHES_STREAMS: bool = true;

    fn isa(self) -> Self::Isa;
    fn narrow(self) -> Self::Narrow;

    /// Runs `kernel` with this instruction set enabled.
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;

    /// Adds to each lane the four products of its weight bytes and its signed activation bytes.
    fn dot(self, sums: Words<Self>, weights: Words<Self>, activations: Words<Self>) -> Words<Self>;

    /// Replaces each byte of `indices`, all below 16, by that entry of `table`.
    fn look_up(self, table: [u8; 16], indices: Words<Self>) -> Words<Self>;

    /// A lane for `dot` to start from, given the starting sums for bytes 0 and 1 and for bytes 2 and 3.
    #[inline(always)]
    fn start(first: i32, second: i32) -> i32 {
        first + second
    }

    /// The lanes that `dot` has built up, as 32-bit integers.
    #[inline(always)]
    fn finish(self, sums: Words<Self>) -> Words<Self> {
        sums
    }
}

/// Plain Rust, for processors with none of the other instruction sets.
#[derive(Clone, Copy)]
pub struct Portable;

impl Simd for Portable {
    type Isa = GenericIsa;
    type Narrow = GenericIsa;

    const NAME: &'static str = "portable";
    const LANES: usize = 4;
    const INTEGER_ROWS: usize = 4;
    const WEIGHT_ZERO: i32 = 0;

    #[inline(always)]
    fn isa(self) -> GenericIsa {
        GenericIsa::new()
    }

    #[inline(always)]
    fn narrow(self) -> GenericIsa {
        GenericIsa::new()
    }

    #[inline(never)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    #[inline(always)]
    fn dot(self, sums: Words<Self>, weights: Words<Self>, activations: Words<Self>) -> Words<Self> {
        let mut sums = sums.to_array();
        for ((sum, weights), activations) in sums.iter_mut().zip(weights.to_array()).zip(activations.to_array()) {
            for (weight, activation) in weights.to_le_bytes().into_iter().zip(activations.to_le_bytes()) {
                *sum += i32::from(weight as i8) * i32::from(activation as i8);
            }
        }
        self.isa().i32().load(&sums)
    }

    #[inline(always)]
    fn look_up(self, table: [u8; 16], indices: Words<Self>) -> Words<Self> {
        let entries = |word: i32| i32::from_le_bytes(word.to_le_bytes().map(|index| table[usize::from(index & 15)]));
        self.isa().i32().load(&indices.to_array().map(entries))
    }
}
