//! A product of many rows, built for throughput. A cube computes one tile of the output. It stages a few octets of
//! its rows and columns in shared memory, and fetches the next ones into registers while it multiplies those.
//!
//! On tensor cores the staged values are bf16; otherwise they are f32. Either way a unit ends up with quads of
//! neighbouring columns. The source must have no norm.
//!
//! The rows of a routed product are taken in the order that [`super::experts::group`] gives, one expert to a tile.

use cubecl::prelude::*;

use super::{
    Hardware, Inputs, Outputs, Pair, Quad, Words,
    cube::{await_inputs, cube_index, unit_index},
    math::{four, splat},
    packed,
    product::{Product, activated, addend_of, bias_of, matrix_start, residual_index},
    source::{Row, Source, load_quad, locate},
    table::{row_count, tile_at},
    tensor,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Tile {
    pub rows: usize,
    pub columns: usize,
    /// Octets of depth staged at once: a power of two, at least two.
    pub octets: usize,
    pub units: usize,
    pub tensor_cores: bool,
}

impl Tile {
    /// Sixteen-byte slots between staged rows. An odd number spreads them over the banks.
    fn pitch(self) -> usize {
        if self.tensor_cores { self.octets + 1 } else { 2 * self.octets + 1 }
    }

    pub fn shared_bytes(self) -> usize {
        (self.rows + self.columns) * self.pitch() * 16
    }

    /// Rows or bundles that the cube fetches with one octet for each unit.
    fn sweep(self) -> usize {
        self.units / self.octets
    }

    /// Quads of columns in a unit's sums. Planes that use tensor cores stand two abreast.
    fn own_quads(self) -> usize {
        if self.tensor_cores { self.columns / 32 } else { 1 }
    }

    /// Rows in a unit's sums.
    fn own_rows(self) -> usize {
        self.rows * self.columns / (self.units * 4 * self.own_quads())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Gemm {
    pub product: Product,
    pub tile: Tile,
    /// The source is already bf16, two channels to a word. See [`super::rows::Prepare`].
    pub narrow: bool,
}

impl Gemm {
    pub fn cubes_across(self) -> usize {
        self.product.columns.div_ceil(self.tile.columns)
    }

    fn column_passes(self) -> usize {
        (self.tile.columns / self.product.bundle()).div_ceil(self.tile.sweep())
    }

    /// The source, counted in words.
    pub(super) fn stored(self) -> Source {
        let source = self.product.source;
        Source { width: if self.narrow { source.width / 2 } else { source.width }, ..source }
    }
}

/// The first row of this plane's part of the tile, on tensor cores.
#[cube]
fn plane_row(#[comptime] tile: Tile) -> usize {
    unit_index() / 64 * (tile.own_rows() * 8)
}

/// Its first column.
#[cube]
fn plane_column(#[comptime] tile: Tile) -> usize {
    unit_index() / 32 % 2 * (tile.columns / 2)
}

/// The row of the tile that is this unit's row `own`.
#[cube]
fn own_row(#[comptime] own: usize, #[comptime] tile: Tile) -> usize {
    let unit = unit_index();
    if tile.tensor_cores {
        plane_row(tile) + unit % 32 / 4 + own * 8
    } else {
        unit / (tile.columns / 4) + own * (tile.rows / tile.own_rows())
    }
}

/// The column of the tile at which this unit's quad `own` starts.
#[cube]
fn own_column(#[comptime] own: usize, #[comptime] tile: Tile) -> usize {
    let unit = unit_index();
    if tile.tensor_cores { plane_column(tile) + unit % 4 * 4 + own * 16 } else { unit % (tile.columns / 4) * 4 }
}

/// Where a column is staged, so that units read neighbouring rows of shared memory and still own whole quads.
#[cube]
fn staged_column(column: usize, #[comptime] tile: Tile) -> usize {
    if tile.tensor_cores {
        column / 16 * 16 + column / 2 % 2 * 8 + column % 16 / 4 * 2 + column % 2
    } else {
        column % 4 * (tile.columns / 4) + column / 4
    }
}

#[cube]
fn stage(
    staged: &mut [Words],
    row: usize,
    low: Quad,
    high: Quad,
    #[comptime] tile: Tile,
    #[comptime] hardware: Hardware,
) {
    let octet = unit_index() % tile.octets;
    if tile.tensor_cores {
        staged[row * tile.pitch() + octet] = packed::narrow(low, high, hardware);
    } else {
        staged[row * tile.pitch() + octet * 2] = Words::reinterpret(low);
        staged[row * tile.pitch() + octet * 2 + 1] = Words::reinterpret(high);
    }
}

/// What it fetches from beyond the matrix has its products dropped, or meets a zero factor.
#[cube]
fn fetch_columns(
    weights: &[Words],
    sides: &[Pair],
    matrix: usize,
    first: usize,
    octet: usize,
    held: &mut Array<Words>,
    #[comptime] spec: Gemm,
) {
    let packing = spec.product.packing();
    #[unroll]
    for pass in 0..spec.column_passes() {
        let at = comptime![pass * packing.bundle()];
        packed::fetch_bundle(weights, sides, matrix, first + pass * spec.tile.sweep(), octet, held, at, packing);
    }
}

/// The row that comes at `place` in the order of the tiles.
#[cube]
fn row_at(order: &[u32], place: usize, #[comptime] spec: Product) -> usize {
    if spec.routed.is_some() { order[place] as usize } else { place }
}

#[cube]
fn fetch_rows(x: &[Inputs], rows: &Sequence<Row>, octet: usize, held: &mut Array<Quad>, #[comptime] spec: Gemm) {
    let source = spec.stored();
    #[unroll]
    for pass in 0..spec.tile.rows / spec.tile.sweep() {
        if spec.narrow {
            held[pass * 2] = load_quad(x, rows.index(pass), octet * 4, source);
        } else {
            held[pass * 2] = load_quad(x, rows.index(pass), octet * 8, source);
            held[pass * 2 + 1] = load_quad(x, rows.index(pass), octet * 8 + 4, source);
        }
    }
}

#[cube]
fn multiply_plain(left: &[Words], right: &[Words], sums: &mut Array<Quad>, #[comptime] tile: Tile) {
    let column = unit_index() % (tile.columns / 4) * tile.pitch();
    let apart = tile.columns / 4 * tile.pitch();
    for quad in 0..tile.octets * 2 {
        let a = Quad::reinterpret(right[column + quad]);
        let b = Quad::reinterpret(right[column + quad + apart]);
        let c = Quad::reinterpret(right[column + quad + apart * 2]);
        let d = Quad::reinterpret(right[column + quad + apart * 3]);
        let mut by_depth = Array::<Quad>::new(4usize);
        #[unroll]
        for at in 0..4usize {
            by_depth[at] = four::<f32>(a.extract(at), b.extract(at), c.extract(at), d.extract(at));
        }
        #[unroll]
        for own in 0..tile.own_rows() {
            let row = Quad::reinterpret(left[own_row(own, tile) * tile.pitch() + quad]);
            let mut sum = sums[own];
            #[unroll]
            for at in 0..4usize {
                sum = fma(splat(row.extract(at)), by_depth[at], sum);
            }
            sums[own] = sum;
        }
    }
}

/// Sums stay in the instruction's own order until [`own_sums`].
#[cube]
fn multiply_tensor(left: &[Words], right: &[Words], sums: &mut Array<Quad>, #[comptime] tile: Tile) {
    let pitch = tile.pitch();
    let quads = tile.own_quads();
    let lane = unit_index() % 32;
    let first_row = plane_row(tile);
    let first_column = plane_column(tile);
    for step in 0..tile.octets / 2 {
        let mut columns = Array::<Words>::new(quads);
        #[unroll]
        for quad in 0..quads {
            columns[quad] = tensor::load_right(right, (first_column + quad * 16) * pitch + step * 2, lane, pitch);
        }
        #[unroll]
        for pair in 0..tile.own_rows() / 2 {
            let rows = tensor::load_left(left, (first_row + pair * 16) * pitch + step * 2, lane, pitch);
            #[unroll]
            for block in 0..quads * 2 {
                let at = pair * quads * 2 + block;
                sums[at] = tensor::multiply(rows, columns[block / 2], block % 2, sums[at]);
            }
        }
    }
}

#[cube]
fn own_sums(sums: &Array<Quad>, #[comptime] row: usize, #[comptime] quad: usize, #[comptime] tile: Tile) -> Quad {
    if tile.tensor_cores {
        let first = sums[(row / 2 * tile.own_quads() + quad) * 2];
        let second = sums[(row / 2 * tile.own_quads() + quad) * 2 + 1];
        let at = row % 2 * 2;
        four::<f32>(first.extract(at), first.extract(at + 1), second.extract(at), second.extract(at + 1))
    } else {
        sums[row]
    }
}

/// One vector of the outputs of the four biased `sums` from `column`. Beyond the last column it means nothing.
#[cube]
fn finish(
    sums: Quad,
    row: usize,
    column: usize,
    addend: &[f32],
    residual: &[Outputs],
    #[comptime] part: usize,
    #[comptime] spec: Product,
) -> Outputs {
    let group = spec.group();
    let vector = spec.vector();
    let mut values = Outputs::new(0.0f32);
    #[unroll]
    for within in 0..vector {
        let at = (part * vector + within) * group;
        let mut first = sums.extract(at);
        let mut last = sums.extract(at + group - 1);
        if spec.addend.is_some() {
            first += addend_of(addend, row, column + at, spec);
            last += addend_of(addend, row, column + (at + group - 1), spec);
        }
        values.insert(within, activated(first, last, spec));
    }
    if spec.residual.is_some() {
        let channel = min(column / group + part * vector, spec.width() - vector);
        values += residual[residual_index(row, channel, spec) / vector];
    }
    values
}

#[cube]
pub fn gemm(
    spans: &[Words],
    parent: &[Words],
    x: &[Inputs],
    groups: &[Words],
    order: &[u32],
    homes: &[u32],
    weights: &[Words],
    sides: &[Pair],
    bias: &[f32],
    addend: &[f32],
    residual: &[Outputs],
    out: &mut [Outputs],
    #[comptime] spec: Gemm,
    #[comptime] hardware: Hardware,
) {
    let tile = spec.tile;
    let product = spec.product;
    let row_passes = tile.rows / tile.sweep();
    let bundle = product.bundle();
    let mut top = cube_index() / spec.cubes_across() * tile.rows;
    let leftmost = cube_index() % spec.cubes_across() * tile.columns;
    let mut count = row_count(spans);
    let mut matrix = 0usize;
    if product.routed.is_some() {
        await_inputs(hardware);
        let found = tile_at(groups, cube_index() / spec.cubes_across(), tile.rows);
        top = found.span.start + found.first;
        count = top + found.len;
        matrix = matrix_start(homes, found.segment, comptime![product.routed.expect("checked above")]);
    }
    if top >= count {
        terminate!();
    }

    // This unit stages one octet of every `sweep`th row and bundle.
    let line = unit_index() / tile.octets;
    let octet = unit_index() % tile.octets;
    let mut held_columns = packed::registers(spec.column_passes() * bundle);
    fetch_columns(weights, sides, matrix, leftmost / bundle + line, octet, &mut held_columns, spec);
    let mut rows = Sequence::<Row>::new();
    #[unroll]
    for pass in 0..row_passes {
        let row = row_at(order, min(top + line + pass * tile.sweep(), count - 1), product);
        rows.push(locate(spans, parent, row, spec.stored()));
    }
    await_inputs(hardware);
    let mut held_rows = Array::<Quad>::new(row_passes * 2);
    fetch_rows(x, &rows, octet, &mut held_rows, spec);

    let mut left = Shared::<[Words]>::new_slice(tile.rows * tile.pitch());
    let mut right = Shared::<[Words]>::new_slice(tile.columns * tile.pitch());
    let mut sums = Array::<Quad>::new(tile.own_rows() * tile.own_quads());
    #[unroll]
    for at in 0..tile.own_rows() * tile.own_quads() {
        sums[at] = splat(0.0f32);
    }
    let steps = product.octets().div_ceil(tile.octets);
    for step in 0..steps {
        #[unroll]
        for pass in 0..row_passes {
            let row = line + pass * tile.sweep();
            if spec.narrow {
                left[row * tile.pitch() + octet] = Words::reinterpret(held_rows[pass * 2]);
            } else {
                stage(&mut left, row, held_rows[pass * 2], held_rows[pass * 2 + 1], tile, hardware);
            }
        }
        #[unroll]
        for pass in 0..spec.column_passes() * bundle {
            let column = (line + pass / bundle * tile.sweep()) * bundle + pass % bundle;
            if column < tile.columns {
                if tile.tensor_cores {
                    let weights = packed::as_bf16(&held_columns, pass, product.format, hardware);
                    right[staged_column(column, tile) * tile.pitch() + octet] = weights;
                } else {
                    let low = packed::widen(&held_columns, pass, 0usize, product.format, hardware);
                    let high = packed::widen(&held_columns, pass, 1usize, product.format, hardware);
                    stage(&mut right, staged_column(column, tile), low, high, tile, hardware);
                }
            }
        }
        sync_cube();
        if step + 1 < steps {
            let next = (step + 1) * tile.octets + octet;
            fetch_columns(weights, sides, matrix, leftmost / bundle + line, next, &mut held_columns, spec);
            fetch_rows(x, &rows, next, &mut held_rows, spec);
        }
        if tile.tensor_cores {
            multiply_tensor(&left, &right, &mut sums, tile);
        } else {
            multiply_plain(&left, &right, &mut sums, tile);
        }
        sync_cube();
    }

    // Every load comes before the first store, which the compiler would not move it past.
    let vector = product.vector();
    let parts = 4 / product.group() / vector;
    let mut own_rows = Array::<usize>::new(tile.own_rows());
    #[unroll]
    for own in 0..tile.own_rows() {
        own_rows[own] = row_at(order, min(top + own_row(own, tile), count - 1), product);
    }
    let mut results = Array::<Outputs>::new(tile.own_quads() * tile.own_rows() * parts);
    #[unroll]
    for quad in 0..tile.own_quads() {
        let column = leftmost + own_column(quad, tile);
        let mut terms = splat(0.0f32);
        #[unroll]
        for within in 0..4usize {
            terms.insert(within, bias_of(bias, column + within, product));
        }
        #[unroll]
        for at in 0..tile.own_rows() * parts {
            let biased = own_sums(&sums, at / parts, quad, tile) + terms;
            results[quad * tile.own_rows() * parts + at] =
                finish(biased, own_rows[at / parts], column, addend, residual, at % parts, product);
        }
    }
    #[unroll]
    for at in 0..tile.own_quads() * tile.own_rows() * parts {
        let own = comptime![at / parts % tile.own_rows()];
        let channel =
            (leftmost + own_column(at / parts / tile.own_rows(), tile)) / product.group() + at % parts * vector;
        if top + own_row(own, tile) < count && channel < product.width() {
            out[(own_rows[own] * product.width() + channel) / vector] = results[at];
        }
    }
}
