//! Normalisation over a whole segment, in two kernels with one cube for each tile of rows: the first finds each
//! tile's moments, and the second merges those of its segment and applies them.

use cubecl::prelude::*;

use super::{
    Hardware, Inputs, Outputs, Real, Strided, Words,
    cube::{Fold, UNITS, await_inputs, cube_fold, cube_index, unit_index},
    table::{Tile, first_tile, tile_at},
};

pub const TILE_ROWS: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct GroupNorm {
    pub rows: Strided,
    pub width: usize,
    pub shifted: bool,
    pub epsilon: Real,
}

impl GroupNorm {
    /// Channels in one load.
    pub(super) fn vector(self) -> usize {
        if (self.rows.stride | self.rows.offset | self.width).is_multiple_of(4) { 4 } else { 1 }
    }

    fn loads_per_row(self) -> usize {
        self.width / self.vector()
    }
}

#[cube]
fn load(x: &[Inputs], tile: Tile, index: usize, #[comptime] spec: GroupNorm) -> Inputs {
    let row = tile.span.start + tile.first + index / spec.loads_per_row();
    x[(row * spec.rows.stride + spec.rows.offset) / spec.vector() + index % spec.loads_per_row()]
}

#[cube]
fn sum_over_cube(values: Inputs, #[comptime] spec: GroupNorm, #[comptime] hardware: Hardware) -> f32 {
    let mut sum = 0.0f32;
    #[unroll]
    for channel in 0..spec.vector() {
        sum += values.extract(channel);
    }
    cube_fold(sum, 1usize, UNITS, Fold::Sum, hardware)
}

/// Writes two numbers for each tile: its sum, and its sum of squares about its own mean.
#[cube]
pub fn moments(
    spans: &[Words],
    x: &[Inputs],
    out: &mut [f32],
    #[comptime] spec: GroupNorm,
    #[comptime] hardware: Hardware,
) {
    let tile = tile_at(spans, cube_index(), TILE_ROWS);
    if tile.len == 0 {
        terminate!();
    }
    await_inputs(hardware);
    let loads = tile.len * spec.loads_per_row();
    let mut sums = Inputs::new(0.0f32);
    for index in range_stepped(unit_index(), loads, UNITS) {
        sums += load(x, tile, index, spec);
    }
    let sum = sum_over_cube(sums, spec, hardware);
    let mean = Inputs::new(sum / (tile.len * spec.width) as f32);
    let mut squares = Inputs::new(0.0f32);
    for index in range_stepped(unit_index(), loads, UNITS) {
        let centred = load(x, tile, index, spec) - mean;
        squares += centred * centred;
    }
    let square = sum_over_cube(squares, spec, hardware);
    if unit_index() == 0 {
        out[cube_index() * 2] = sum;
        out[cube_index() * 2 + 1] = square;
    }
}

#[cube]
pub fn normalise(
    spans: &[Words],
    x: &[Inputs],
    moments: &[f32],
    gain: &[Inputs],
    shift: &[Inputs],
    out: &mut [Outputs],
    #[comptime] spec: GroupNorm,
    #[comptime] hardware: Hardware,
) {
    let tile = tile_at(spans, cube_index(), TILE_ROWS);
    if tile.len == 0 {
        terminate!();
    }
    let first = first_tile(spans, tile.segment, TILE_ROWS);
    let tiles = (tile.span.len + (TILE_ROWS - 1)) / TILE_ROWS;
    let count = (tile.span.len * spec.width) as f32;
    await_inputs(hardware);
    let mut sum = 0.0f32;
    for other in range_stepped(unit_index(), tiles, UNITS) {
        sum += moments[(first + other) * 2];
    }
    let mean = cube_fold(sum, 1usize, UNITS, Fold::Sum, hardware) / count;
    let mut squares = 0.0f32;
    for other in range_stepped(unit_index(), tiles, UNITS) {
        let values = (min(tile.span.len - other * TILE_ROWS, TILE_ROWS) * spec.width) as f32;
        let distance = moments[(first + other) * 2] / values - mean;
        squares += moments[(first + other) * 2 + 1] + values * distance * distance;
    }
    let factor = (cube_fold(squares, 1usize, UNITS, Fold::Sum, hardware) / count + spec.epsilon.get()).inverse_sqrt();
    for index in range_stepped(unit_index(), tile.len * spec.loads_per_row(), UNITS) {
        let column = index % spec.loads_per_row();
        let mut value = (load(x, tile, index, spec) - Inputs::new(mean)) * Inputs::new(factor) * gain[column];
        if spec.shifted {
            value += shift[column];
        }
        out[(tile.span.start + tile.first) * spec.loads_per_row() + index] = Outputs::cast_from(value);
    }
}
