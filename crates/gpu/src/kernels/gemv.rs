//! A product of few rows, built for latency and for the memory's bandwidth. A team takes one row and a few columns,
//! and shares out the depth, so each activation is loaded once for all those columns. Its weights are in registers,
//! still packed, before its input exists.

use cubecl::prelude::*;

use super::{
    Hardware, Inputs, Pair, Quad, Words,
    cube::{Fold, UNITS, await_inputs, cube_index, scattered_sums, team_fold, unit_index},
    experts::expert_of,
    math::{splat, total},
    packed,
    product::{Product, activated, addend_of, bias_of, matrix_start, residual_index},
    source::{Source, load_quad, locate, statistics},
    table::row_count,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Gemv {
    pub product: Product,
    /// Units in a team, which may span planes. This and the next are powers of two.
    pub lanes: usize,
    /// Columns of a team: whole bundles, and at most `lanes` outputs.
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

    /// The norm is one factor for the whole row, so it can be found along the way and applied to the sums.
    fn scales_last(self) -> bool {
        self.product.source.norm.is_some_and(|norm| !norm.centred && !norm.shifted)
    }

    /// The source, with only the norm that is needed first.
    fn measured(self) -> Source {
        let source = self.product.source;
        Source { norm: source.norm.filter(|_| !self.scales_last()), ..source }
    }
}

/// Fetches this unit's weights from `octet` on, and the gains and shifts of the same channels.
#[cube]
fn fetch_round(
    weights: &[Words],
    sides: &[Pair],
    gain: &[Quad],
    shift: &[Quad],
    matrix: usize,
    column: usize,
    octet: usize,
    held: &mut Array<Words>,
    learned: &mut Array<Quad>,
    #[comptime] spec: Gemv,
) {
    let product = spec.product;
    let bundle = product.bundle();
    #[unroll]
    for step in 0..spec.held {
        let at = min(octet + step * spec.lanes, product.octets() - 1);
        #[unroll]
        for own in 0..spec.columns / bundle {
            let place = comptime![step * spec.columns + own * bundle];
            packed::fetch_bundle(weights, sides, matrix, column / bundle + own, at, held, place, product.packing());
        }
        #[unroll]
        for half in 0..2usize {
            if product.source.norm.is_some() {
                learned[step * 4 + half] = gain[at * 2 + half];
            }
            if product.source.is_shifted() {
                learned[step * 4 + 2 + half] = shift[at * 2 + half];
            }
        }
    }
}

/// `sum` plus the product of a fetched octet and the activations `low` and `high`.
#[cube]
fn accumulate(
    sum: f32,
    held: &Array<Words>,
    low: Quad,
    high: Quad,
    #[comptime] at: usize,
    #[comptime] spec: Product,
    #[comptime] hardware: Hardware,
) -> f32 {
    let coded = comptime![packed::coding(spec.format).is_some()];
    let first = packed::levels(held, at, 0usize, spec.format, hardware);
    let second = packed::levels(held, at, 1usize, spec.format, hardware);
    let mut products = if coded { 0.0f32.runtime() } else { sum };
    #[unroll]
    for within in 0..4usize {
        products = fma(first.extract(within), low.extract(within), products);
        products = fma(second.extract(within), high.extract(within), products);
    }
    if coded {
        products = fma(products, packed::scale(held, at, hardware), sum);
    }
    if comptime![packed::has_offset(spec.format)] {
        products = fma(total(low + high), packed::offset(held, at, hardware), products);
    }
    products
}

#[cube]
pub fn gemv(
    spans: &[Words],
    parent: &[Words],
    x: &[Inputs],
    gain: &[Quad],
    shift: &[Quad],
    routes: &[f32],
    homes: &[u32],
    weights: &[Words],
    sides: &[Pair],
    bias: &[f32],
    addend: &[f32],
    residual: &[f32],
    out: &mut [f32],
    #[comptime] spec: Gemv,
    #[comptime] hardware: Hardware,
) {
    let product = spec.product;
    let source = product.source;
    let group = product.group();
    let index = cube_index() / spec.cubes_per_row();
    let unit = unit_index();
    let lane = unit % spec.lanes;
    let column = (cube_index() % spec.cubes_per_row() * UNITS + unit) / spec.lanes * spec.columns;
    let rows = row_count(spans);

    let mut matrix = 0usize;
    if product.routed.is_some() {
        await_inputs(hardware);
        let routed = comptime![product.routed.expect("checked above")];
        matrix = matrix_start(homes, expert_of(routes, min(index, rows - 1), routed.routes), routed);
    }
    let mut held = packed::registers(spec.held * spec.columns);
    let mut learned = Array::<Quad>::new(spec.held * 4);
    fetch_round(weights, sides, gain, shift, matrix, column, lane, &mut held, &mut learned, spec);
    // The columns of the one output that this unit may write.
    let own_column = lane * group % spec.columns;
    let channel = (column + own_column) / group;
    let mut first = bias_of(bias, column + own_column, product);
    let mut last = bias_of(bias, column + own_column + (group - 1), product);
    if index >= rows {
        terminate!();
    }
    let row = locate(spans, parent, index, source);
    await_inputs(hardware);

    let mut added = 0.0f32;
    if product.residual.is_some() {
        added = residual[residual_index(index, min(channel, product.width() - 1), product)];
    }
    first += addend_of(addend, index, column + own_column, product);
    last += addend_of(addend, index, column + own_column + (group - 1), product);
    let near = comptime![spec.lanes.min(hardware.plane)];
    let statistics = statistics(x, &row, unit % near, near, spec.measured());
    let mut squares = splat(0.0f32);
    let mut sums = Array::<f32>::new(spec.columns);
    #[unroll]
    for own in 0..spec.columns {
        sums[own] = 0.0f32;
    }
    for round in 0..spec.rounds() {
        let octet = round * (spec.held * spec.lanes) + lane;
        if comptime![spec.rounds() > 1] {
            if round > 0 {
                fetch_round(weights, sides, gain, shift, matrix, column, octet, &mut held, &mut learned, spec);
            }
        }
        let mut inputs = Array::<Quad>::new(spec.held * 2);
        #[unroll]
        for quad in 0..spec.held * 2 {
            inputs[quad] = load_quad(x, &row, (octet + quad / 2 * spec.lanes) * 8 + quad % 2 * 4, source);
        }
        #[unroll]
        for step in 0..spec.held {
            #[unroll]
            for half in 0..2usize {
                let mut value = inputs[step * 2 + half];
                if spec.scales_last() {
                    squares = fma(value, value, squares);
                    value *= learned[step * 4 + half];
                } else if source.norm.is_some() {
                    value = (value - splat(statistics.mean)) * splat(statistics.factor) * learned[step * 4 + half];
                    if source.is_shifted() {
                        value += learned[step * 4 + 2 + half];
                    }
                    // Such a norm makes something of the zeros beyond a row's end.
                    value *= splat(f32::cast_from(octet + step * spec.lanes < product.octets()));
                }
                inputs[step * 2 + half] = value;
            }
            #[unroll]
            for own in 0..spec.columns {
                let at = comptime![step * spec.columns + own];
                sums[own] = accumulate(sums[own], &held, inputs[step * 2], inputs[step * 2 + 1], at, product, hardware);
            }
        }
    }

    // For each plane's part of a team, its sums and then its squares.
    let pitch = spec.columns + 1;
    let mut partial = Shared::<[f32]>::new_slice(UNITS / near * pitch);
    let kept = comptime![spec.columns.div_ceil(near)];
    let from = scattered_sums(&mut sums, spec.columns, near);
    if unit % comptime![near.div_ceil(spec.columns)] == 0 {
        #[unroll]
        for own in 0..kept {
            partial[unit / near * pitch + from + own] = sums[own];
        }
    }
    if spec.scales_last() {
        let sum = team_fold(total(squares), 1usize, near, Fold::Sum);
        if unit % near == 0 {
            partial[unit / near * pitch + spec.columns] = sum;
        }
    }
    sync_cube();
    if lane < spec.columns / group && channel < product.width() {
        let mut first_sum = 0.0f32;
        let mut last_sum = 0.0f32;
        let mut square_sum = 0.0f32;
        for part in 0..spec.lanes / near {
            let at = ((unit - lane) / near + part) * pitch;
            first_sum += partial[at + own_column];
            last_sum += partial[at + own_column + (group - 1)];
            if spec.scales_last() {
                square_sum += partial[at + spec.columns];
            }
        }
        let mut factor = 1.0f32;
        if spec.scales_last() {
            let norm = comptime![source.norm.expect("checked above")];
            factor = (square_sum / source.depth() as f32 + norm.epsilon.get()).inverse_sqrt();
        }
        let value = activated(fma(first_sum, factor, first), fma(last_sum, factor, last), product);
        out[index * product.width() + channel] = value + added;
    }
}
