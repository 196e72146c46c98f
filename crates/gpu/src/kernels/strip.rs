//! A product of a few rows on tensor cores, built for latency: decoding a batch.
//!
//! A cube takes eight rows and one or two strips of 16 columns, which are the instruction's left operand. Its planes
//! share out the blocks of depth, and load straight into the instruction's registers: any order of depth gives the
//! same sum, so a lane's part of two instructions can be one octet. Likewise a lane's columns are neighbours.

use cubecl::prelude::*;

use super::{
    Hardware, Inputs, Pair, Quad, Words,
    cube::{await_inputs, cube_index, unit_index},
    math::{four, splat},
    packed,
    product::{Product, activated, addend_of, bias_of, residual_index},
    source::{Row, load_quad, locate, statistics},
    table::row_count,
    tensor,
};

pub const ROWS: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Strip {
    pub product: Product,
    /// Enough to give each output a unit.
    pub planes: usize,
    /// Enough to give a lane whole bundles.
    pub strips: usize,
    /// Blocks of depth that a plane holds at once.
    pub held: usize,
}

impl Strip {
    pub fn cubes_across(self) -> usize {
        self.product.columns.div_ceil(16 * self.strips)
    }
}

/// This lane's octet in its plane's block `step` of a round. It may be beyond the end of the row.
#[cube]
fn own_octet(round: usize, #[comptime] step: usize, #[comptime] spec: Strip) -> usize {
    ((round * spec.held + step) * spec.planes + unit_index() / 32) * 4 + unit_index() % 4
}

#[cube]
fn fetch_columns(
    weights: &[Words],
    sides: &[Pair],
    leftmost: usize,
    round: usize,
    held: &mut Array<Words>,
    #[comptime] spec: Strip,
) {
    let packing = spec.product.packing();
    let bundles = comptime![spec.strips * 2 / packing.bundle()];
    let first = leftmost / packing.bundle() + unit_index() % 32 / 4 * bundles;
    #[unroll]
    for step in 0..spec.held {
        #[unroll]
        for own in 0..bundles {
            let at = comptime![(step * bundles + own) * packing.bundle()];
            packed::fetch_bundle(weights, sides, 0usize, first + own, own_octet(round, step, spec), held, at, packing);
        }
    }
}

#[cube]
fn fetch_row(x: &[Inputs], row: &Row, round: usize, held: &mut Array<Quad>, #[comptime] spec: Strip) {
    #[unroll]
    for quad in 0..spec.held * 2 {
        held[quad] = load_quad(x, row, own_octet(round, quad / 2, spec) * 8 + quad % 2 * 4, spec.product.source);
    }
}

#[cube]
pub fn strip(
    spans: &[Words],
    parent: &[Words],
    x: &[Inputs],
    gain: &[Quad],
    shift: &[Quad],
    weights: &[Words],
    sides: &[Pair],
    bias: &[f32],
    addend: &[f32],
    residual: &[f32],
    out: &mut [f32],
    #[comptime] spec: Strip,
    #[comptime] hardware: Hardware,
) {
    let product = spec.product;
    let source = product.source;
    let units = spec.planes * 32;
    let columns = spec.strips * 16;
    let group = product.group();
    let quads = product.octets() * 2;
    let unit = unit_index();
    let lane = unit % 32;
    let top = cube_index() / spec.cubes_across() * ROWS;
    let leftmost = cube_index() % spec.cubes_across() * columns;
    let count = row_count(spans);
    if top >= count {
        terminate!();
    }

    let mut held_columns = packed::registers(spec.held * spec.strips * 2);
    fetch_columns(weights, sides, leftmost, 0usize, &mut held_columns, spec);
    // The one output that this unit may write.
    let out_row = unit / (columns / group);
    let out_column = unit % (columns / group) * group;
    let channel = (leftmost + out_column) / group;
    let writes = out_row < ROWS && top + out_row < count && channel < product.width();
    let mut first = bias_of(bias, leftmost + out_column, product);
    let mut last = bias_of(bias, leftmost + out_column + (group - 1), product);
    // A team finds the statistics of each row.
    let lanes = comptime![(units / ROWS).min(32)];
    let team_row = locate(spans, parent, min(top + unit / lanes % ROWS, count - 1), source);
    let row = locate(spans, parent, min(top + lane / 4, count - 1), source);
    let mut learned = Shared::<[Quad]>::new_slice(comptime![if source.norm.is_some() { 2 * quads } else { 1 }]);
    if source.norm.is_some() {
        for quad in range_stepped(unit, quads, units) {
            learned[quad] = gain[quad];
            learned[quads + quad] = if source.is_shifted() { shift[quad] } else { splat(0.0f32) };
        }
    }
    await_inputs(hardware);

    let mut held_row = Array::<Quad>::new(spec.held * 2);
    fetch_row(x, &row, 0usize, &mut held_row, spec);
    first += addend_of(addend, min(top + out_row, count - 1), leftmost + out_column, product);
    last += addend_of(addend, min(top + out_row, count - 1), leftmost + out_column + (group - 1), product);
    let mut added = 0.0f32;
    if product.residual.is_some() {
        if writes {
            added = residual[residual_index(top + out_row, channel, product)];
        }
    }
    let mut found = Shared::<[f32]>::new_slice(2 * ROWS);
    if source.norm.is_some() {
        let statistics = statistics(x, &team_row, unit % lanes, lanes, source);
        if unit % lanes == 0 && unit / lanes < ROWS {
            found[unit / lanes * 2] = statistics.mean;
            found[unit / lanes * 2 + 1] = statistics.factor;
        }
        sync_cube();
    }

    let mut sums = Array::<Quad>::new(spec.strips);
    #[unroll]
    for strip in 0..spec.strips {
        sums[strip] = splat(0.0f32);
    }
    let rounds = product.octets().div_ceil(4 * spec.planes * spec.held);
    for round in 0..rounds {
        if comptime![rounds > 1] {
            if round > 0 {
                fetch_columns(weights, sides, leftmost, round, &mut held_columns, spec);
                fetch_row(x, &row, round, &mut held_row, spec);
            }
        }
        #[unroll]
        for step in 0..spec.held {
            let octet = own_octet(round, step, spec);
            if source.norm.is_some() {
                #[unroll]
                for half in 0..2usize {
                    let quad = min(octet * 2 + half, quads - 1);
                    let scaled =
                        (held_row[step * 2 + half] - splat(found[lane / 4 * 2])) * splat(found[lane / 4 * 2 + 1]);
                    let value = fma(scaled, learned[quad], learned[quads + quad]);
                    held_row[step * 2 + half] = value * splat(f32::cast_from(octet < product.octets()));
                }
            }
            let right = packed::narrow(held_row[step * 2], held_row[step * 2 + 1], hardware);
            #[unroll]
            for strip in 0..spec.strips {
                let upper = packed::as_bf16(&held_columns, (step * spec.strips + strip) * 2, product.format, hardware);
                let lower =
                    packed::as_bf16(&held_columns, (step * spec.strips + strip) * 2 + 1, product.format, hardware);
                #[unroll]
                for half in 0..2usize {
                    let at = half * 2;
                    let left =
                        four::<u32>(upper.extract(at), lower.extract(at), upper.extract(at + 1), lower.extract(at + 1));
                    sums[strip] = tensor::multiply(left, right, half, sums[strip]);
                }
            }
        }
    }

    // By plane, row and the instruction's column. The padding spreads a plane's stores over the banks.
    let pitch = columns + 4;
    let mut partial = Shared::<[f32]>::new_slice(spec.planes * ROWS * pitch);
    #[unroll]
    for at in 0..spec.strips * 4 {
        let row = unit / 32 * ROWS + lane % 4 * 2 + at % 2;
        partial[row * pitch + lane / 4 + at / 2 * 8] = sums[at / 4].extract(at % 4);
    }
    sync_cube();
    if writes {
        let place = out_column / (spec.strips * 2) + out_column % (spec.strips * 2) * 8;
        #[unroll]
        for plane in 0..spec.planes {
            let at = (out_row + plane * ROWS) * pitch + place;
            first += partial[at];
            last += partial[at + (group - 1) * 8];
        }
        out[(top + out_row) * product.width() + channel] = activated(first, last, product) + added;
    }
}
