//! The kernels that treat each row or value alone.

use antiphon_graph::Combine;
use cubecl::prelude::*;

use super::{
    Hardware, Inputs, Outputs, Quad, Strided, Words,
    cube::{UNITS, await_inputs, cube_index, unit_index},
    math::{Shaping, shape, splat},
    packed,
    source::{Source, load_quad, locate, statistics},
    table::row_count,
};

/// Words that one cube of [`copy`] moves.
pub const COPY_WORDS: usize = 4 * UNITS;

#[cube]
pub fn copy(from: &[Words], to: &mut [Words]) {
    let index = cube_index() * UNITS + unit_index();
    to[index] = from[index];
}

/// The first input, shaped, and combined with the second input if there is one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Map {
    pub width: usize,
    pub first: Strided,
    pub shaping: Shaping,
    pub second: Option<(Strided, Combine)>,
}

/// One unit for each value.
#[cube]
pub fn map(
    spans: &[Words],
    first: &[f32],
    frequency: &[f32],
    gain: &[f32],
    second: &[f32],
    out: &mut [f32],
    #[comptime] spec: Map,
    #[comptime] hardware: Hardware,
) {
    let index = cube_index() * UNITS + unit_index();
    let row = index / spec.width;
    let channel = index % spec.width;
    if row >= row_count(spans) {
        terminate!();
    }
    await_inputs(hardware);
    let value =
        shape(first[row * spec.first.stride + spec.first.offset + channel], frequency, gain, channel, spec.shaping);
    out[index] = if spec.second.is_some() {
        let operand = comptime![spec.second.expect("checked above")];
        let other = second[row * operand.0.stride + operand.0.offset + channel];
        if comptime![operand.1 == Combine::Add] { value + other } else { value * other }
    } else {
        value
    };
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Prepare {
    pub source: Source,
    /// The output is bf16, for tensor cores. The source's depth must be whole octets.
    pub narrow: bool,
}

impl Prepare {
    /// Words in one store.
    pub(super) fn vector(self) -> usize {
        if self.narrow { 2 } else { self.source.vector() }
    }
}

/// Quads that a unit of [`prepare`] has in flight.
const PREPARED_QUADS: usize = 8;

/// Writes out a source densely, with one plane for each row.
#[cube]
pub fn prepare(
    spans: &[Words],
    parent: &[Words],
    x: &[Inputs],
    gain: &[Quad],
    shift: &[Quad],
    out: &mut [Outputs],
    #[comptime] spec: Prepare,
    #[comptime] hardware: Hardware,
) {
    let source = spec.source;
    let lanes = hardware.plane;
    let depth = source.depth();
    let index = (cube_index() * UNITS + unit_index()) / lanes;
    let lane = unit_index() % lanes;
    if index >= row_count(spans) {
        terminate!();
    }
    let row = locate(spans, parent, index, source);
    await_inputs(hardware);
    let statistics = statistics(x, &row, lane, lanes, source);
    let quads = comptime![depth.div_ceil(4)];
    let batch = comptime![quads.div_ceil(lanes).min(PREPARED_QUADS)];
    for first in range_stepped(lane, quads, batch * lanes) {
        // Every load comes before the first store, which the compiler would not move it past.
        let mut values = Array::<Quad>::new(batch);
        #[unroll]
        for at in 0..batch {
            let quad = min(first + at * lanes, quads - 1);
            values[at] = load_quad(x, &row, quad * 4, source);
            if source.norm.is_some() {
                values[at] = (values[at] - splat(statistics.mean)) * splat(statistics.factor) * gain[quad];
            }
            if source.is_shifted() {
                values[at] += shift[quad];
            }
        }
        #[unroll]
        for at in 0..batch {
            if first + at * lanes < quads {
                write_quad(out, index, first + at * lanes, values[at], spec, hardware);
            }
        }
    }
}

#[cube]
fn write_quad(
    out: &mut [Outputs],
    index: usize,
    quad: usize,
    value: Quad,
    #[comptime] spec: Prepare,
    #[comptime] hardware: Hardware,
) {
    let depth = spec.source.depth();
    if spec.narrow {
        let words = packed::narrow(value, value, hardware);
        let mut pairs = Outputs::new(f32::reinterpret(words.extract(0usize)));
        pairs.insert(1usize, f32::reinterpret(words.extract(1usize)));
        out[index * (depth / 4) + quad] = pairs;
    } else if comptime![spec.vector() == 4] {
        out[index * (depth / 4) + quad] = Outputs::cast_from(value);
    } else {
        #[unroll]
        for within in 0..4usize {
            if quad * 4 + within < depth {
                out[index * depth + quad * 4 + within] = Outputs::new(value.extract(within));
            }
        }
    }
}
