//! A product of few rows, built for latency: each team takes one row and one or two columns, and needs neither
//! shared memory nor a barrier. Its weights are in registers before its input exists.

use cubecl::prelude::*;

use super::{
    Hardware, Inputs, Packed, Quad, Words,
    cube::{Fold, UNITS, await_inputs, cube_index, team_fold, unit_index},
    math::{splat, total},
    packed,
    product::{Product, activated, bias_of, residual_index},
    source::{load_quad, locate, statistics},
    table::row_count,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Gemv {
    pub product: Product,
    /// Units in a team.
    pub lanes: usize,
    /// Columns of a team.
    pub columns: usize,
    /// Octets of each column that a unit holds at once.
    pub held: usize,
}

impl Gemv {
    pub fn cubes_per_row(self) -> usize {
        self.product.columns.div_ceil(self.columns * UNITS / self.lanes)
    }

    fn rounds(self) -> usize {
        self.product.octets().div_ceil(self.lanes * self.held)
    }
}

/// Loads this unit's weights from `octet` on. With y = w (gain (x - mean) factor + shift), the norm's gain is folded
/// into `factors`, and the products with its shift are added to `shifts`.
#[cube]
fn load_factors(
    weights: &[Packed],
    scales: &[u32],
    gain: &[Quad],
    shift: &[Quad],
    column: usize,
    octet: usize,
    factors: &mut Array<Quad>,
    shifts: &mut Array<Quad>,
    #[comptime] spec: Gemv,
) {
    let product = spec.product;
    let octets = product.octets();
    #[unroll]
    for step in 0..spec.held {
        let wanted = octet + step * spec.lanes;
        let at = min(wanted, octets - 1);
        #[unroll]
        for own in 0..spec.columns {
            let mut held = packed::registers(1usize);
            let index = min(column + own, product.columns - 1) * octets + at;
            packed::fetch_scaled(weights, scales, index, &mut held, 0usize, product.format);
            #[unroll]
            for half in 0..2usize {
                let mut factor = packed::widen(&held, 0usize, half, product.format);
                // Only a norm makes something of the zeros beyond a row's end.
                if comptime![product.source.norm.is_some()] {
                    if comptime![((spec.rounds() - 1) * spec.held + step + 1) * spec.lanes > octets] {
                        factor *= splat(f32::cast_from(wanted < octets));
                    }
                    if product.source.is_shifted() {
                        shifts[own] += factor * shift[at * 2 + half];
                    }
                    factor *= gain[at * 2 + half];
                }
                factors[(step * 2 + half) * spec.columns + own] = factor;
            }
        }
    }
}

#[cube]
pub fn gemv(
    spans: &[Words],
    parent: &[Words],
    x: &[Inputs],
    gain: &[Quad],
    shift: &[Quad],
    weights: &[Packed],
    scales: &[u32],
    bias: &[f32],
    residual: &[f32],
    out: &mut [f32],
    #[comptime] spec: Gemv,
    #[comptime] hardware: Hardware,
) {
    let product = spec.product;
    let group = product.group();
    let index = cube_index() / spec.cubes_per_row();
    let lane = unit_index() % spec.lanes;
    let column = (cube_index() % spec.cubes_per_row() * UNITS + unit_index()) / spec.lanes * spec.columns;

    let mut factors = Array::<Quad>::new(spec.held * 2 * spec.columns);
    let mut shifts = Array::<Quad>::new(spec.columns);
    let mut sums = Array::<Quad>::new(spec.columns);
    let mut results = Array::<f32>::new(spec.columns);
    #[unroll]
    for own in 0..spec.columns {
        shifts[own] = splat(0.0f32);
        sums[own] = splat(0.0f32);
        results[own] = bias_of(bias, column + own, product);
    }
    let rows = row_count(spans);
    load_factors(weights, scales, gain, shift, column, lane, &mut factors, &mut shifts, spec);
    if index >= rows {
        terminate!();
    }
    let row = locate(spans, parent, index, product.source);
    await_inputs(hardware);

    let mut residuals = Array::<f32>::new(spec.columns / group);
    #[unroll]
    for own in 0..spec.columns / group {
        residuals[own] = 0.0f32;
        if product.residual.is_some() {
            residuals[own] = residual[residual_index(index, min(column / group + own, product.width() - 1), product)];
        }
    }
    let statistics = statistics(x, &row, lane, spec.lanes, product.source);
    for round in 0..spec.rounds() {
        let octet = round * (spec.held * spec.lanes) + lane;
        if comptime![spec.rounds() > 1] {
            if round > 0 {
                load_factors(weights, scales, gain, shift, column, octet, &mut factors, &mut shifts, spec);
            }
        }
        #[unroll]
        for quad in 0..spec.held * 2 {
            let channel = octet * 8 + (quad / 2 * spec.lanes * 8 + quad % 2 * 4);
            let centred = load_quad(x, &row, channel, product.source) - splat(statistics.mean);
            #[unroll]
            for own in 0..spec.columns {
                sums[own] += factors[quad * spec.columns + own] * centred;
            }
        }
    }
    #[unroll]
    for own in 0..spec.columns {
        let sum = total(sums[own]) * statistics.factor + total(shifts[own]);
        results[own] += team_fold(sum, 1usize, spec.lanes, Fold::Sum);
    }
    #[unroll]
    for own in 0..spec.columns / group {
        let channel = column / group + own;
        if lane == 0 && channel < product.width() {
            let value = activated(results[own * group], results[own * group + group - 1], product);
            out[index * product.width() + channel] = value + residuals[own];
        }
    }
}
