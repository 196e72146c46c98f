//! Functions over rows of floats. All of them must run inside [`Simd::enter`].

use std::f32::consts::{FRAC_1_PI, FRAC_1_SQRT_2, LOG2_E};

use antiphon_graph::Activation;

use crate::simd::{Floats, Simd};

/// The most lanes that any instruction set has.
const MOST_LANES: usize = 16;
/// Adding this leaves the nearest integer in the low bits.
const ROUNDER: f32 = (3 << 22) as f32;

/// Replaces each vector of `values` by `f` of it. A partial last vector is filled up with `padding`.
#[inline(always)]
pub fn map<S: Simd>(simd: S, values: &mut [f32], padding: f32, mut f: impl FnMut(Floats<S>) -> Floats<S>) {
    let mut vectors = values.chunks_exact_mut(S::LANES);
    for vector in &mut vectors {
        f(Floats::load(simd, vector)).store(vector);
    }
    let rest = vectors.into_remainder();
    if !rest.is_empty() {
        let mut lanes = [padding; MOST_LANES];
        lanes[..rest.len()].copy_from_slice(rest);
        f(Floats::load(simd, &lanes)).store(&mut lanes);
        rest.copy_from_slice(&lanes[..rest.len()]);
    }
}

/// Folds the vectors of `values`, padded with `padding`, in four independent chains that `merge` then joins.
#[inline(always)]
fn fold<S: Simd>(
    simd: S,
    values: &[f32],
    (start, padding): (f32, f32),
    step: impl Fn(Floats<S>, Floats<S>) -> Floats<S>,
    merge: impl Fn(Floats<S>, Floats<S>) -> Floats<S>,
) -> Floats<S> {
    let mut chains = [Floats::splat(simd, start); 4];
    let mut groups = values.chunks_exact(4 * S::LANES);
    for group in &mut groups {
        for (at, chain) in chains.iter_mut().enumerate() {
            *chain = step(*chain, Floats::load(simd, &group[at * S::LANES..]));
        }
    }
    let mut result = merge(merge(chains[0], chains[1]), merge(chains[2], chains[3]));
    let mut vectors = groups.remainder().chunks_exact(S::LANES);
    for vector in &mut vectors {
        result = step(result, Floats::load(simd, vector));
    }
    if let rest @ [_, ..] = vectors.remainder() {
        let mut lanes = [padding; MOST_LANES];
        lanes[..rest.len()].copy_from_slice(rest);
        result = step(result, Floats::load(simd, &lanes));
    }
    result
}

#[inline(always)]
pub fn sum<S: Simd>(simd: S, values: &[f32]) -> f32 {
    fold(simd, values, (0.0, 0.0), std::ops::Add::add, std::ops::Add::add).sum()
}

/// The sum of squared distances from `centre`.
#[inline(always)]
pub fn spread<S: Simd>(simd: S, values: &[f32], centre: f32) -> f32 {
    fold(
        simd,
        values,
        (0.0, centre),
        #[inline(always)]
        |sum, x| (x - centre).mul_add(x - centre, sum),
        std::ops::Add::add,
    )
    .sum()
}

#[inline(always)]
pub fn largest<S: Simd>(simd: S, values: &[f32]) -> f32 {
    fold(simd, values, (f32::NEG_INFINITY, f32::NEG_INFINITY), Floats::max, Floats::max).largest()
}

/// 2^x to a relative 3e-7, for x up to 127. Below -100 it stays at 2^-100, clear of slow subnormal numbers.
#[inline(always)]
#[allow(clippy::approx_constant, reason = "a fitted coefficient that lies near ln 2")]
fn exp2<S: Simd>(x: Floats<S>) -> Floats<S> {
    let x = x.constant(-100.0).max(x);
    let whole = x + ROUNDER;
    let fraction = x - (whole - ROUNDER);
    // A minimax fit on [-0.5, 0.5].
    let series = fraction.mul_add(1.326_472_7e-3, 9.671_513e-3).mul_add(fraction, 5.550_733_6e-2);
    series.mul_add(fraction, 0.240_222_42).mul_add(fraction, 0.693_147).mul_add(fraction, 1.0).add_exponent(whole)
}

/// Writes exp(score - top) to `weights` for each of `scores`, none far above `top`, and returns their sum.
#[inline(always)]
pub fn exponentiate<S: Simd>(simd: S, scores: &[f32], top: f32, weights: &mut [f32]) -> f32 {
    let (whole, mut total) = (scores.len() / S::LANES * S::LANES, Floats::splat(simd, 0.0));
    for (scores, weights) in scores.chunks_exact(S::LANES).zip(weights.chunks_exact_mut(S::LANES)) {
        let weight = exp2((Floats::load(simd, scores) - top) * LOG2_E);
        weight.store(weights);
        total = total + weight;
    }
    let rest = &mut weights[whole..];
    rest.copy_from_slice(&scores[whole..]);
    map(
        simd,
        rest,
        top,
        #[inline(always)]
        |x| exp2((x - top) * LOG2_E),
    );
    total.sum() + rest.iter().sum::<f32>()
}

/// x times the normal distribution function, whose tail is formula 7.1.26 of Abramowitz and Stegun.
#[inline(always)]
fn gelu<S: Simd>(x: Floats<S>) -> Floats<S> {
    let t = x.constant(1.0) / x.abs().mul_add(0.327_591_1 * FRAC_1_SQRT_2, 1.0);
    let series =
        t.mul_add(1.061_405_4, -1.453_152).mul_add(t, 1.421_413_7).mul_add(t, -0.284_496_74).mul_add(t, 0.254_829_6);
    let twice_tail = series * t * exp2(x * x * (-0.5 * LOG2_E));
    (x.abs() * -0.5).mul_add(twice_tail, x.max(0.0))
}

/// 1 / (1 + 2^x).
#[inline(always)]
fn falling_sigmoid<S: Simd>(x: Floats<S>) -> Floats<S> {
    x.constant(1.0) / (exp2(x.constant(100.0).min(x)) + 1.0)
}

/// An odd series near zero, where 1 - 2 / (1 + e^2x) would cancel, and that form elsewhere.
#[inline(always)]
fn tanh<S: Simd>(x: Floats<S>) -> Floats<S> {
    let square = x * x;
    let near = square.mul_add(-17.0 / 315.0, 2.0 / 15.0).mul_add(square, -1.0 / 3.0).mul_add(square * x, x);
    square.choose_below(0.04, near, falling_sigmoid(x * (2.0 * LOG2_E)).mul_add(-2.0, 1.0))
}

/// A series near zero, where exp(x) - 1 would cancel.
#[inline(always)]
fn elu<S: Simd>(x: Floats<S>) -> Floats<S> {
    let below = x.min(0.0);
    let series = below.mul_add(1.0 / 120.0, 1.0 / 24.0).mul_add(below, 1.0 / 6.0).mul_add(below, 0.5);
    below.choose_below(-0.2, exp2(below * LOG2_E) - 1.0, series.mul_add(below * below, x))
}

/// sin²(x), to 3e-7 for arguments up to some thousands.
#[inline(always)]
fn sine_squared<S: Simd>(x: Floats<S>) -> Floats<S> {
    // Pi in two parts, the first short enough for its multiples to be exact.
    let turns = x.mul_add(FRAC_1_PI, ROUNDER) - ROUNDER;
    let rest = turns.mul_add(-9.676_536e-4, turns.mul_add(-3.140_625, x));
    let square = rest * rest;
    let series = square.mul_add(-1.0 / 39_916_800.0, 1.0 / 362_880.0).mul_add(square, -1.0 / 5040.0);
    let sine = series.mul_add(square, 1.0 / 120.0).mul_add(square, -1.0 / 6.0).mul_add(square * rest, rest);
    sine * sine
}

/// Writes x + gain sin²(frequency x) to `out`, for each x of `input`.
#[inline(always)]
pub fn snake<S: Simd>(simd: S, input: &[f32], frequency: &[f32], gain: &[f32], out: &mut [f32]) {
    out.copy_from_slice(input);
    pairwise(out, frequency, |x, frequency| x * frequency);
    map(
        simd,
        out,
        0.0,
        #[inline(always)]
        |x| sine_squared(x),
    );
    for ((out, x), gain) in out.iter_mut().zip(input).zip(gain) {
        *out = x + gain * *out;
    }
}

#[inline(always)]
pub fn activate<S: Simd>(simd: S, values: &mut [f32], activation: Activation) {
    match activation {
        Activation::Gelu => map(
            simd,
            values,
            0.0,
            #[inline(always)]
            |x| gelu(x),
        ),
        Activation::Silu => map(
            simd,
            values,
            0.0,
            #[inline(always)]
            |x| x * falling_sigmoid(x * -LOG2_E),
        ),
        Activation::Elu => map(
            simd,
            values,
            0.0,
            #[inline(always)]
            |x| elu(x),
        ),
        Activation::Relu => values.iter_mut().for_each(|x| *x = if *x < 0.0 { 0.0 } else { *x }),
        Activation::Sigmoid => map(
            simd,
            values,
            0.0,
            #[inline(always)]
            |x| falling_sigmoid(x * -LOG2_E),
        ),
        Activation::Tanh => map(
            simd,
            values,
            0.0,
            #[inline(always)]
            |x| tanh(x),
        ),
    }
}

/// Multiplies each of `values` by the sigmoid of its gate. `gates` is overwritten.
#[inline(always)]
pub fn gate<S: Simd>(simd: S, values: &mut [f32], gates: &mut [f32]) {
    activate(simd, gates, Activation::Sigmoid);
    pairwise(values, gates, |value, gate| value * gate);
}

pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

#[inline(always)]
pub fn dot<S: Simd>(simd: S, a: &[f32], b: &[f32]) -> f32 {
    let (whole, mut total) = (a.len() / S::LANES * S::LANES, Floats::splat(simd, 0.0));
    for (a, b) in a.chunks_exact(S::LANES).zip(b.chunks_exact(S::LANES)) {
        total = Floats::load(simd, a).mul_add(Floats::load(simd, b), total);
    }
    a[whole..].iter().zip(&b[whole..]).fold(total.sum(), |total, (a, b)| total + a * b)
}

/// Calls `f` on each value and its counterpart, in a loop that the compiler vectorises.
#[inline(always)]
pub fn pairwise(values: &mut [f32], others: &[f32], f: impl Fn(f32, f32) -> f32) {
    for (value, &other) in values.iter_mut().zip(others) {
        *value = f(*value, other);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{InstructionSet, Token};

    #[test]
    fn activations_and_exp_are_accurate_from_tiny_to_huge_arguments() {
        let magnitudes = (-800..600).map(|step| 1.02f32.powi(step));
        let arguments: Vec<f32> = magnitudes.flat_map(|x| [x, -x]).chain([0.0]).collect();
        for set in InstructionSet::available() {
            for activation in [Activation::Gelu, Activation::Silu, Activation::Tanh, Activation::Elu, Activation::Relu]
            {
                let mut found = arguments.clone();
                with_token!(set.0, simd => activate(simd, &mut found, activation));
                for (&x, found) in arguments.iter().zip(found) {
                    let error = (found - activation.apply(x)).abs();
                    assert!(error <= 1e-6 * x.abs(), "{} {activation:?}({x}) is off by {error}", set.name());
                }
            }
            let (angles, ones) = (Vec::from_iter((-4000..4000).map(|step| step as f32 * 0.013)), [1.0; 8000]);
            let mut found = angles.clone();
            with_token!(set.0, simd => snake(simd, &angles, &ones, &ones, &mut found));
            assert!(
                angles.iter().zip(found).all(|(x, found)| (found - x - x.sin().powi(2)).abs() < 2e-7 * (4.0 + x.abs()))
            );
            let arguments: Vec<f32> = (0..6001).map(|step| step as f32 * -0.01).collect();
            let mut found = arguments.clone();
            let total = with_token!(set.0, simd => exponentiate(simd, &arguments, 0.0, &mut found));
            assert!(arguments.iter().zip(found).all(|(x, found)| (found / x.exp() - 1.0).abs() < 5e-6));
            assert!((total - 100.5008).abs() < 1e-3, "{total}");
        }
    }
}
