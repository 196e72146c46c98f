//! The CPU backend.
//!
//! Every kernel is written once over a `Simd` token and compiled for each instruction set, and the best one
//! is chosen at run time. One matrix product serves linears, convolutions and both halves of attention, in every
//! precision: see `panels` for its layout and `block` for its 8-bit arithmetic.

/// Evaluates `$body` with `$simd` bound to the token, whatever its type.
macro_rules! with_token {
    ($token:expr, $simd:ident => $body:expr) => {
        match $token {
            #[cfg(target_arch = "x86_64")]
            Token::Avx512($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            Token::Avx2($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            Token::Neon($simd) => $body,
            Token::Portable($simd) => $body,
        }
    };
}

mod attention;
mod backend;
mod block;
mod cache;
mod choose;
mod convolution;
mod delta;
mod experts;
mod math;
mod multiply;
mod panels;
mod product;
mod rows;
mod sample;
mod simd;
mod team;
mod tile;
mod weights;

use antiphon_graph::{Backend, Error, Plan, Precision};

use crate::backend::Cpu;

/// A family of vector instructions that this processor has.
#[derive(Clone, Copy)]
pub struct InstructionSet(Token);

#[derive(Clone, Copy)]
enum Token {
    #[cfg(target_arch = "x86_64")]
    Avx512(simd::x86::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(simd::x86::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(simd::arm::Neon),
    Portable(simd::Portable),
}

impl InstructionSet {
    /// Those that this processor has, fastest first. The last is plain Rust, which runs anywhere.
    pub fn available() -> Vec<Self> {
        let tokens = [
            #[cfg(target_arch = "x86_64")]
            simd::x86::Avx512::detect().map(Token::Avx512),
            #[cfg(target_arch = "x86_64")]
            simd::x86::Avx2::detect().map(Token::Avx2),
            #[cfg(target_arch = "aarch64")]
            simd::arm::Neon::detect().map(Token::Neon),
            Some(Token::Portable(simd::Portable)),
        ];
        tokens.into_iter().flatten().map(Self).collect()
    }

    /// The fastest that this processor has.
    pub fn best() -> Self {
        Self::available()[0]
    }

    /// Its usual name.
    pub fn name(self) -> &'static str {
        fn name<S: simd::Simd>(_: S) -> &'static str {
            S::NAME
        }
        with_token!(self.0, simd => name(simd))
    }

    /// Packs the weights of `plan` and starts a team of `threads`, counting the caller's own.
    pub fn load(self, plan: &Plan, precision: Precision, threads: usize) -> Result<Box<dyn Backend>, Error> {
        Ok(with_token!(self.0, simd => Box::new(Cpu::new(simd, plan, precision, threads)?)))
    }
}
