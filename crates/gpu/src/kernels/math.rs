//! Small functions of floats, written to be as exact on every shader compiler as the f32 path needs.

use std::{f32::consts::FRAC_1_SQRT_2, f64::consts::TAU};

use antiphon_graph::Activation;
use cubecl::prelude::*;

use super::Quad;

/// The score of a masked key or token. Shader compilers may assume that there are no infinities.
pub const MASKED: f32 = -1e30;
/// A running maximum starts here, so that a masked score's weight is zero even before any other is seen.
pub const LOWEST: f32 = -1e29;

#[cube]
pub fn splat(value: f32) -> Quad {
    Quad::new(value)
}

#[cube]
pub fn total(quad: Quad) -> f32 {
    (quad.extract(0usize) + quad.extract(1usize)) + (quad.extract(2usize) + quad.extract(3usize))
}

#[cube]
pub fn four<T: Scalar>(a: T, b: T, c: T, d: T) -> Vector<T, Const<4>> {
    let mut vector = Vector::<T, Const<4>>::new(a);
    vector.insert(1usize, b);
    vector.insert(2usize, c);
    vector.insert(3usize, d);
    vector
}

#[cube]
pub fn quad_at(values: &[f32], at: usize) -> Quad {
    four::<f32>(values[at], values[at + 1], values[at + 2], values[at + 3])
}

/// Built-in versions overflow for large inputs on some devices, and lose small ones on others.
#[cube]
fn tanh(x: f32) -> f32 {
    let square = x * x;
    let series = x + x * square * (square * (2.0f32 / 15.0f32 - square * (17.0f32 / 315.0f32)) - 1.0f32 / 3.0f32);
    let ratio = 1.0f32 - 2.0f32 / ((min(x, 20.0f32) * 2.0f32).exp() + 1.0f32);
    select(square < 0.04f32, series, ratio)
}

/// Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7 and has no branch.
#[cube]
fn erf(x: f32) -> f32 {
    let t = 1.0f32 / (x.abs() * 0.327_591_1f32 + 1.0f32);
    let series =
        (((t * 1.061_405_4f32 - 1.453_152f32) * t + 1.421_413_8f32) * t - 0.284_496_72f32) * t + 0.254_829_6f32;
    let magnitude = 1.0f32 - series * t * (-x * x).exp();
    select(x < 0.0f32, -magnitude, magnitude)
}

#[cube]
pub fn sigmoid(x: f32) -> f32 {
    1.0f32 / (min(-x, 80.0f32).exp() + 1.0f32)
}

/// ln(1 + x). Near one, a GPU's logarithm is only accurate in absolute terms.
#[cube]
pub fn ln_1p(x: f32) -> f32 {
    let tail = ((0.2f32 - x * (1.0f32 / 6.0f32)) * x - 0.25f32) * x + 1.0f32 / 3.0f32;
    select(x.abs() < 0.1f32, ((tail * x - 0.5f32) * x + 1.0f32) * x, max(x + 1.0f32, 1e-30f32).ln())
}

/// exp(x) - 1, without losing a quiet signal.
#[cube]
fn exp_m1(x: f32) -> f32 {
    let series = (((x * (1.0f32 / 120.0f32) + 1.0f32 / 24.0f32) * x + 1.0f32 / 6.0f32) * x + 0.5f32) * x * x + x;
    select(x.abs() < 0.1f32, series, x.exp() - 1.0f32)
}

#[cube]
pub fn silu(x: f32) -> f32 {
    x / (min(-x, 80.0f32).exp() + 1.0f32)
}

#[cube]
pub fn activate(x: f32, #[comptime] activation: Option<Activation>) -> f32 {
    if comptime![activation == Some(Activation::Gelu)] {
        x * 0.5f32 * (erf(x * FRAC_1_SQRT_2) + 1.0f32)
    } else if comptime![activation == Some(Activation::Silu)] {
        silu(x)
    } else if comptime![activation == Some(Activation::Tanh)] {
        tanh(x)
    } else if comptime![activation == Some(Activation::Elu)] {
        select(x > 0.0f32, x, exp_m1(min(x, 0.0f32)))
    } else if comptime![activation == Some(Activation::Relu)] {
        max(x, 0.0f32)
    } else if comptime![activation == Some(Activation::Sigmoid)] {
        sigmoid(x)
    } else {
        x
    }
}

/// A function of each value, which may have weights for each channel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Shaping {
    pub activation: Option<Activation>,
    /// It adds gain sin²(frequency x).
    pub snake: bool,
}

#[cube]
pub fn shape(x: f32, frequency: &[f32], gain: &[f32], channel: usize, #[comptime] shaping: Shaping) -> f32 {
    let mut value = activate(x, shaping.activation);
    if shaping.snake {
        let sine = reduce_angle(x * frequency[channel]).sin();
        value += gain[channel] * sine * sine;
    }
    value
}

/// The same angle near zero, where a GPU's sine and cosine are accurate.
///
/// Whole radians are reduced as integers, in units of 2^-32 turns, because shader compilers rearrange the usual
/// floating-point steps and so lose their precision.
#[cube]
pub fn reduce_angle(angle: f32) -> f32 {
    let per_radian = comptime![(1u64 << 32) as f64 / TAU];
    // The clamp also keeps a compiler from using the caller's product before it is rounded to f32.
    let angle = max(min(angle, 2e9f32), -2e9f32);
    let whole = angle.round();
    let wrapped = i32::reinterpret(u32::reinterpret(i32::cast_from(whole)) * comptime![per_radian as u32]);
    let units = f32::cast_from(wrapped) + whole * comptime![per_radian.fract() as f32];
    units * comptime![per_radian.recip() as f32] + (angle - whole)
}
