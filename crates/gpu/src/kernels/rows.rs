//! The kernels that treat each row or value alone.

use antiphon_graph::{Activation, Combine, Index, Precision};
use cubecl::prelude::*;

use super::{
    Hardware, Inputs, Outputs, Packed, Quad, Strided, Words,
    cube::{UNITS, await_inputs, cube_index, unit_index},
    math::{activate, splat},
    packed::{self, BLOCK},
    source::{Source, load_quad, locate, statistics},
    table::{row_count, segment_of, span_of},
};

/// Words that one cube of [`copy`] moves.
pub const COPY_WORDS: usize = 4 * UNITS;

#[cube]
pub fn copy(from: &[Words], to: &mut [Words]) {
    let index = cube_index() * UNITS + unit_index();
    to[index] = from[index];
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Lookup {
    pub width: usize,
    pub format: Precision,
    pub index: Index,
    /// It adds to what an earlier table left in the output.
    pub adds: bool,
}

/// One cube for each row.
#[cube]
pub fn lookup(
    spans: &[Words],
    tokens: &[u32],
    entries: &[Packed],
    out: &mut [f32],
    #[comptime] spec: Lookup,
    #[comptime] hardware: Hardware,
) {
    let row = cube_index();
    if row >= row_count(spans) {
        terminate!();
    }
    let entry = if comptime![spec.index == Index::Token] {
        tokens[row] as usize
    } else {
        let span = span_of(spans, segment_of(spans, row, 1usize));
        span.position + row - span.start
    };
    let octets = comptime![spec.width.next_multiple_of(BLOCK) / 8];
    let rounds = comptime![octets.div_ceil(UNITS)];
    let mut held = packed::registers(rounds);
    #[unroll]
    for round in 0..rounds {
        let octet = min(unit_index() + round * UNITS, octets - 1);
        packed::fetch(entries, entry * octets + octet, &mut held, round, spec.format);
    }
    await_inputs(hardware);
    #[unroll]
    for round in 0..rounds {
        #[unroll]
        for within in 0..8usize {
            let channel = (unit_index() + round * UNITS) * 8 + within;
            if channel < spec.width {
                let value = packed::widen(&held, round, within / 4, spec.format).extract(within % 4);
                let at = row * spec.width + channel;
                out[at] = if spec.adds { out[at] + value } else { value };
            }
        }
    }
}

/// activation(first), combined with the second input if there is one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Map {
    pub width: usize,
    pub first: Strided,
    pub activation: Option<Activation>,
    pub second: Option<(Strided, Combine)>,
}

/// One unit for each value.
#[cube]
pub fn map(
    spans: &[Words],
    first: &[f32],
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
    let value = activate(first[row * spec.first.stride + spec.first.offset + channel], spec.activation);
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
    for quad in range_stepped(lane, comptime![depth.div_ceil(4)], lanes) {
        let mut value = load_quad(x, &row, quad * 4, source);
        if source.norm.is_some() {
            value = (value - splat(statistics.mean)) * splat(statistics.factor) * gain[quad];
        }
        if source.is_shifted() {
            value += shift[quad];
        }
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
}
