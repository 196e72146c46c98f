//! NEON with the dot product extension.
#![allow(unsafe_code)]

use std::arch::{aarch64::*, asm, is_aarch64_feature_detected};

use rten_simd::isa::ArmNeonIsa;

use super::{Simd, Words};

/// NEON with `sdot`.
#[derive(Clone, Copy)]
pub struct Neon(ArmNeonIsa);

impl Neon {
    pub fn detect() -> Option<Self> {
        ArmNeonIsa::new().filter(|_| is_aarch64_feature_detected!("dotprod")).map(Self)
    }
}

impl Simd for Neon {
    type Isa = ArmNeonIsa;
    type Narrow = ArmNeonIsa;

    const NAME: &'static str = "NEON with dot product";
    const LANES: usize = 4;
    const INTEGER_ROWS: usize = 6;
    const WEIGHT_ZERO: i32 = 0;

    #[inline(always)]
    fn isa(self) -> ArmNeonIsa {
        self.0
    }

    #[inline(always)]
    fn narrow(self) -> ArmNeonIsa {
        self.0
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        #[inline(never)]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `detect` found this feature.
        unsafe { enabled(kernel) }
    }

    #[inline(always)]
    fn dot(self, sums: Words<Self>, weights: Words<Self>, activations: Words<Self>) -> Words<Self> {
        /// The intrinsic for this instruction is not stable.
        #[target_feature(enable = "dotprod")]
        #[inline]
        fn sdot(mut sums: int32x4_t, weights: int32x4_t, activations: int32x4_t) -> int32x4_t {
            // SAFETY: it touches only the named registers.
            unsafe {
                asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) weights, in(vreg) activations,
                    options(pure, nomem, nostack));
            }
            sums
        }
        // SAFETY: the token proves the extension.
        unsafe { sdot(sums, weights, activations) }
    }

    #[inline(always)]
    fn look_up(self, table: [u8; 16], indices: Words<Self>) -> Words<Self> {
        // SAFETY: the token proves NEON, and the load reads exactly the table.
        unsafe { vreinterpretq_s32_u8(vqtbl1q_u8(vld1q_u8(table.as_ptr()), vreinterpretq_u8_s32(indices))) }
    }
}
