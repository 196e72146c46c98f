//! AVX2, and AVX-512 with VNNI.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use rten_simd::isa::{Avx2Isa, Avx512Isa};

use super::{Simd, Words};

/// AVX2 with FMA.
#[derive(Clone, Copy)]
pub struct Avx2(Avx2Isa);

impl Avx2 {
    pub fn detect() -> Option<Self> {
        Avx2Isa::new().map(Self)
    }
}

impl Simd for Avx2 {
    type Isa = Avx2Isa;
    type Narrow = Avx2Isa;

    const NAME: &'static str = "AVX2";
    const LANES: usize = 8;
    const INTEGER_ROWS: usize = 4;
    const WEIGHT_ZERO: i32 = 128;
    const SUMS_IN_16_BITS: bool = true;
    // The requests cost Zen 3 a fifth of its bandwidth, where they gain a Xeon with AVX-512 a seventh.
    const PREFETCHES_STREAMS: bool = false;

    #[inline(always)]
    fn isa(self) -> Avx2Isa {
        self.0
    }

    #[inline(always)]
    fn narrow(self) -> Avx2Isa {
        self.0
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        #[inline(never)]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `detect` found these features.
        unsafe { enabled(kernel) }
    }

    #[inline(always)]
    fn dot(self, sums: Words<Self>, weights: Words<Self>, activations: Words<Self>) -> Words<Self> {
        #[target_feature(enable = "avx2")]
        #[inline]
        fn dot(sums: __m256i, weights: __m256i, activations: __m256i) -> __m256i {
            let mut sums = _mm256_add_epi16(sums, _mm256_maddubs_epi16(weights, activations));
            // Left alone, LLVM regroups the additions into a tree and spills the products.
            // SAFETY: the template is only a comment.
            unsafe { std::arch::asm!("/* {} */", inout(ymm_reg) sums, options(nomem, nostack, preserves_flags)) };
            sums
        }
        // SAFETY: the token proves AVX2.
        unsafe { dot(sums.0, weights.0, activations.0) }.into()
    }

    #[inline(always)]
    fn look_up(self, table: [u8; 16], indices: Words<Self>) -> Words<Self> {
        // SAFETY: the token proves AVX2.
        unsafe { _mm256_shuffle_epi8(bytemuck::cast([table; 2]), indices.0) }.into()
    }

    #[inline(always)]
    fn start(first: i32, second: i32) -> i32 {
        first & 0xffff | second << 16
    }

    #[inline(always)]
    fn finish(self, sums: Words<Self>) -> Words<Self> {
        // SAFETY: the token proves AVX2.
        unsafe { _mm256_madd_epi16(sums.0, _mm256_set1_epi16(1)) }.into()
    }
}

/// AVX-512 with VNNI.
#[derive(Clone, Copy)]
pub struct Avx512(Avx512Isa, Avx2Isa);

impl Avx512 {
    pub fn detect() -> Option<Self> {
        Some(Self(Avx512Isa::new().filter(|_| is_x86_feature_detected!("avx512vnni"))?, Avx2Isa::new()?))
    }
}

impl Simd for Avx512 {
    type Isa = Avx512Isa;
    type Narrow = Avx2Isa;

    const NAME: &'static str = "AVX-512 VNNI";
    const LANES: usize = 16;
    const INTEGER_ROWS: usize = 6;
    const WEIGHT_ZERO: i32 = 128;

    #[inline(always)]
    fn isa(self) -> Avx512Isa {
        self.0
    }

    #[inline(always)]
    fn narrow(self) -> Avx2Isa {
        self.1
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512vl,avx512bw,avx512dq,avx512vnni")]
        #[inline(never)]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `detect` found these features.
        unsafe { enabled(kernel) }
    }

    #[inline(always)]
    fn dot(self, sums: Words<Self>, weights: Words<Self>, activations: Words<Self>) -> Words<Self> {
        // SAFETY: the token proves VNNI.
        unsafe { _mm512_dpbusd_epi32(sums.0, weights.0, activations.0) }.into()
    }

    #[inline(always)]
    fn look_up(self, table: [u8; 16], indices: Words<Self>) -> Words<Self> {
        // SAFETY: the token proves AVX-512 BW.
        unsafe { _mm512_shuffle_epi8(_mm512_broadcast_i32x4(bytemuck::cast(table)), indices.0) }.into()
    }
}
