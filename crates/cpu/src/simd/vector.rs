//! A vector of f32 that carries its token, so that kernels can use ordinary operators.

use std::ops;

use rten_simd::{
    Isa, Simd as _,
    ops::{BitOps, Extend, FloatOps, IntOps, NumOps, ToFloat},
};

use super::{Simd, Words};

/// [`Simd::LANES`] floats. A plain `f32` as an operand stands for that value in every lane.
#[derive(Clone, Copy)]
pub struct Floats<S: Simd>(S, <S::Isa as Isa>::F32);

/// A vector, or a scalar to repeat.
pub trait Operand<S: Simd>: Copy {
    fn lanes(self, simd: S) -> <S::Isa as Isa>::F32;
}

impl<S: Simd> Operand<S> for f32 {
    #[inline(always)]
    fn lanes(self, simd: S) -> <S::Isa as Isa>::F32 {
        simd.isa().f32().splat(self)
    }
}

impl<S: Simd> Operand<S> for Floats<S> {
    #[inline(always)]
    fn lanes(self, _: S) -> <S::Isa as Isa>::F32 {
        self.1
    }
}

impl<S: Simd> Floats<S> {
    #[inline(always)]
    pub fn splat(simd: S, value: f32) -> Self {
        Self(simd, value.lanes(simd))
    }

    /// The first vector of `values`.
    #[inline(always)]
    pub fn load(simd: S, values: &[f32]) -> Self {
        Self(simd, simd.isa().f32().load(values))
    }

    #[inline(always)]
    pub fn from_bits(simd: S, bits: Words<S>) -> Self {
        Self(simd, bits.reinterpret_cast())
    }

    #[inline(always)]
    pub fn from_integers(simd: S, integers: Words<S>) -> Self {
        Self(simd, simd.isa().i32().to_float(integers))
    }

    /// Both vectors of f16 values in the first vector of `words`.
    #[inline(always)]
    pub fn load_halves(simd: S, words: &[i32]) -> [Self; 2] {
        let isa = simd.isa();
        let halves = isa.i32().load(words).reinterpret_cast();
        [Self(simd, isa.f16().extend_low(halves)), Self(simd, isa.f16().extend_high(halves))]
    }

    /// Overwrites the first vector of `values`.
    #[inline(always)]
    pub fn store(self, values: &mut [f32]) {
        self.0.isa().f32().store(self.1, values);
    }

    /// `value` in every lane.
    #[inline(always)]
    pub fn constant(self, value: f32) -> Self {
        Self::splat(self.0, value)
    }

    /// `self * factor + term`.
    #[inline(always)]
    pub fn mul_add(self, factor: impl Operand<S>, term: impl Operand<S>) -> Self {
        Self(self.0, self.0.isa().f32().mul_add(self.1, factor.lanes(self.0), term.lanes(self.0)))
    }

    #[inline(always)]
    pub fn max(self, other: impl Operand<S>) -> Self {
        Self(self.0, self.0.isa().f32().max(self.1, other.lanes(self.0)))
    }

    #[inline(always)]
    pub fn min(self, other: impl Operand<S>) -> Self {
        Self(self.0, self.0.isa().f32().min(self.1, other.lanes(self.0)))
    }

    #[inline(always)]
    pub fn abs(self) -> Self {
        Self(self.0, self.0.isa().f32().abs(self.1))
    }

    /// `below` in the lanes that are less than `limit`, and `otherwise` in the rest.
    #[inline(always)]
    pub fn choose_below(self, limit: f32, below: Self, otherwise: Self) -> Self {
        let isa = self.0.isa();
        Self(self.0, isa.f32().select(below.1, otherwise.1, isa.f32().lt(self.1, limit.lanes(self.0))))
    }

    /// Adds the lowest nine bits of each lane of `power` to the exponent.
    #[inline(always)]
    pub fn add_exponent(self, power: Self) -> Self {
        let isa = self.0.isa();
        let words = isa.i32();
        Self::from_bits(
            self.0,
            words.add(self.1.reinterpret_cast(), words.shift_left::<23>(power.1.reinterpret_cast())),
        )
    }

    #[inline(always)]
    pub fn sum(self) -> f32 {
        self.0.isa().f32().sum(self.1)
    }

    #[inline(always)]
    pub fn largest(self) -> f32 {
        self.1.to_array().into_iter().fold(f32::NEG_INFINITY, f32::max)
    }
}

macro_rules! operators {
    ($($name:ident $method:ident),*) => {$(
        impl<S: Simd, O: Operand<S>> ops::$name<O> for Floats<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: O) -> Self {
                Self(self.0, self.0.isa().f32().$method(self.1, other.lanes(self.0)))
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);
