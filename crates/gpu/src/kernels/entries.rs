//! Rows of tables, and the indices that name them.

use antiphon_graph::Index;
use cubecl::prelude::*;

use super::{
    Hardware, Pair, Quad, Strided, Words,
    cube::{Fold, UNITS, await_inputs, cube_fold, cube_index, unit_index},
    math::splat,
    packed::{self, Packing},
    table::{row_count, segment_of, span_of},
};

/// A cube takes an octet of a row for each unit.
pub fn cubes_per_row(table: Packing) -> usize {
    table.octets().div_ceil(UNITS)
}

/// The first or second `half` of an octet of row `entry`, whose bundle was fetched into the places from `at`.
#[cube]
fn entry_quad(
    held: &Array<Words>,
    entry: usize,
    #[comptime] at: usize,
    #[comptime] half: usize,
    #[comptime] table: Packing,
    #[comptime] hardware: Hardware,
) -> Quad {
    let mut values = splat(0.0f32);
    #[unroll]
    for own in 0..table.bundle() {
        if entry % table.bundle() == own {
            values = packed::widen(held, at + own, half, table.format, hardware);
        }
    }
    values
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Lookup {
    pub table: Packing,
    pub index: Index,
    /// It adds to what an earlier table left in the output.
    pub adds: bool,
}

/// Rows that the call's table names, which can be fetched early.
#[cube]
pub fn lookup(
    spans: &[Words],
    tokens: &[u32],
    entries: &[Words],
    sides: &[Pair],
    out: &mut [f32],
    #[comptime] spec: Lookup,
    #[comptime] hardware: Hardware,
) {
    let table = spec.table;
    let row = cube_index() / comptime![cubes_per_row(table)];
    let octet = cube_index() % comptime![cubes_per_row(table)] * UNITS + unit_index();
    if row >= row_count(spans) {
        terminate!();
    }
    let entry = if comptime![spec.index == Index::Token] {
        tokens[row] as usize
    } else {
        let span = span_of(spans, segment_of(spans, row, 1usize));
        span.position + row - span.start
    };
    let mut held = packed::registers(table.bundle());
    packed::fetch_bundle(entries, sides, 0usize, entry / table.bundle(), octet, &mut held, 0usize, table);
    await_inputs(hardware);
    #[unroll]
    for half in 0..2usize {
        let values = entry_quad(&held, entry, 0usize, half, table, hardware);
        #[unroll]
        for within in 0..4usize {
            let channel = octet * 8 + (half * 4 + within);
            if channel < table.depth {
                let at = row * table.depth + channel;
                out[at] = if spec.adds { out[at] + values.extract(within) } else { values.extract(within) };
            }
        }
    }
}

/// Rows of a table that a unit of [`embed`] has in flight, counting all those of their bundles.
const EMBEDDED_ROWS: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Embed {
    pub table: Packing,
    pub indices: Strided,
    /// Indices in a row, and the rows of the table for each.
    pub count: usize,
    pub rows: usize,
    pub residual: Option<Strided>,
}

/// Sums the rows that earlier steps name. `first` holds where those start, so that one kernel serves every codebook.
#[cube]
pub fn embed(
    spans: &[Words],
    first: &[u32],
    indices: &[f32],
    entries: &[Words],
    sides: &[Pair],
    residual: &[f32],
    out: &mut [f32],
    #[comptime] spec: Embed,
    #[comptime] hardware: Hardware,
) {
    let table = spec.table;
    let bundle = table.bundle();
    let row = cube_index() / comptime![cubes_per_row(table)];
    let octet = cube_index() % comptime![cubes_per_row(table)] * UNITS + unit_index();
    if row >= row_count(spans) {
        terminate!();
    }
    let first = first[0] as usize;
    await_inputs(hardware);
    let mut sums = Array::<f32>::new(8usize);
    #[unroll]
    for within in 0..8usize {
        sums[within] = 0.0f32;
        if spec.residual.is_some() {
            let rows = comptime![spec.residual.expect("checked above")];
            sums[within] = residual[row * rows.stride + rows.offset + min(octet * 8 + within, table.depth - 1)];
        }
    }
    let batch = comptime![spec.count.min(EMBEDDED_ROWS / bundle)];
    for start in range_stepped(0usize, spec.count, batch) {
        let mut held = packed::registers(batch * bundle);
        let mut named = Array::<usize>::new(batch);
        let mut is_inside = Array::<bool>::new(batch);
        #[unroll]
        for at in 0..batch {
            let channel = min(start + at, spec.count - 1);
            let index = indices[row * spec.indices.stride + spec.indices.offset + channel];
            is_inside[at] = start + at < spec.count && index >= 0.0f32 && index < spec.rows as f32;
            named[at] = first + channel * spec.rows + select(is_inside[at], index, 0.0f32) as usize;
            packed::fetch_bundle(entries, sides, 0usize, named[at] / bundle, octet, &mut held, at * bundle, table);
        }
        #[unroll]
        for quad in 0..batch * 2 {
            let values = entry_quad(&held, named[quad / 2], quad / 2 * bundle, quad % 2, table, hardware);
            #[unroll]
            for within in 0..4usize {
                sums[quad % 2 * 4 + within] += select(is_inside[quad / 2], values.extract(within), 0.0f32);
            }
        }
    }
    #[unroll]
    for within in 0..8usize {
        if octet * 8 + within < table.depth {
            out[row * table.depth + octet * 8 + within] = sums[within];
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Pick {
    pub input: Strided,
    pub width: usize,
}

/// The lowest index of each row's largest value, with one cube for each row.
#[cube]
pub fn pick(spans: &[Words], x: &[f32], out: &mut [f32], #[comptime] spec: Pick, #[comptime] hardware: Hardware) {
    let row = cube_index();
    if row >= row_count(spans) {
        terminate!();
    }
    let base = row * spec.input.stride + spec.input.offset;
    await_inputs(hardware);
    let mut best = min(unit_index(), spec.width - 1);
    let mut top = x[base + best];
    for round in 1..comptime![spec.width.div_ceil(UNITS)] {
        let channel = min(unit_index() + round * UNITS, spec.width - 1);
        best = select(x[base + channel] > top, channel, best);
        top = max(top, x[base + channel]);
    }
    let candidate = select(top == cube_fold(top, 1usize, UNITS, Fold::Max, hardware), best, spec.width - 1) as f32;
    let lowest = -cube_fold(-candidate, 1usize, UNITS, Fold::Max, hardware);
    if unit_index() == 0 {
        out[row] = lowest;
    }
}
