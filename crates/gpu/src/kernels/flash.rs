//! Attention on tensor cores, over a bf16 cache. A cube takes one head and a tile of queries, 16 for each plane,
//! and runs an online softmax over tiles of keys.

use cubecl::prelude::*;

use super::{
    Hardware, Quad, Words,
    cube::{Fold, UNITS, await_inputs, cube_index, team_fold, unit_index},
    heads::{
        Attention, Cache, end_key, first_key, gate_factor, head_factor, head_quad, key_index, level, result_start,
    },
    math::{LOWEST, MASKED, four, splat},
    packed,
    table::{span_of, tile_at},
    tensor,
};

/// Queries in a tile.
pub const TILE_ROWS: usize = UNITS / 2;
/// The sums of wider heads do not fit in registers.
pub const MAX_DIM: usize = 256;

impl Cache {
    /// Its sums leave room in registers for neither the queries nor as many keys.
    fn is_wide(self) -> bool {
        self.heads.dim > MAX_DIM / 2
    }

    /// Keys in a tile.
    fn tile_keys(self) -> usize {
        if self.is_wide() { TILE_ROWS / 2 } else { TILE_ROWS }
    }

    /// Each instruction covers two octets.
    fn steps(self) -> usize {
        self.octets().div_ceil(2)
    }

    /// Octets of a tile's keys that each unit fetches.
    fn passes(self) -> usize {
        (self.tile_keys() * self.steps() * 2).div_ceil(UNITS)
    }
}

/// Fetches this unit's octets of the keys and values from `first`. Those beyond `last` or beyond the head repeat
/// the last one, and meet a zero factor.
#[cube]
fn fetch_tile(
    cache: &[Words],
    origin: usize,
    first: usize,
    last: usize,
    held: &mut Array<Words>,
    #[comptime] layout: Cache,
) {
    let steps = layout.steps();
    #[unroll]
    for pass in 0..layout.passes() {
        let at = unit_index() + pass * UNITS;
        let row = origin + min(first + at / (steps * 2), last) * layout.row_octets();
        let index = row + min(at % (steps * 2), layout.octets() - 1);
        packed::fetch(cache, index, held, pass * 2, layout.format);
        packed::fetch(cache, index + layout.octets(), held, pass * 2 + 1, layout.format);
    }
}

/// The first value in the places of a lane's upper row, and the second in those of its lower row.
#[cube]
fn by_row(values: &Array<f32>) -> Quad {
    four::<f32>(values[0], values[0], values[1], values[1])
}

#[cube]
pub fn flash(
    spans: &[Words],
    places: &[Words],
    turns: &[f32],
    gain: &[f32],
    queries: &[f32],
    gates: &[f32],
    cache: &[Words],
    out: &mut [f32],
    #[comptime] spec: Attention,
    #[comptime] hardware: Hardware,
) {
    let layout = spec.cache;
    let results = spec.results;
    let steps = layout.steps();
    let tile_keys = layout.tile_keys();
    let pitch = steps * 2 + 1;
    let blocks = tile_keys / 8;

    let head = cube_index() % layout.heads.query;
    let part = cube_index() / layout.heads.query % results.parts;
    let tile = tile_at(spans, cube_index() / (layout.heads.query * results.parts), TILE_ROWS);
    if tile.len == 0 {
        terminate!();
    }
    let unit = unit_index();
    let lane = unit % 32;
    let upper_row = unit / 32 * 16 + lane / 4;
    let place = span_of(places, tile.segment);
    let origin = key_index(place.start, head, layout);
    let level = level(tile, spec.appends);
    let mut from = first_key(level, spec.reach);
    let mut to = end_key(level + tile.len - 1, place.len, spec.reach);
    if comptime![results.parts > 1] {
        // In whole tiles, so that no mask is needed between parts.
        let share = (to - from + (results.parts * tile_keys - 1)) / (results.parts * tile_keys) * tile_keys;
        from += part * share;
        to = min(from + share, to);
    }
    // Every query of the tile sees these keys.
    let common_from = first_key(level + tile.len - 1, spec.reach);
    let common_to = end_key(level, place.len, spec.reach);
    await_inputs(hardware);

    let mut held = packed::registers(layout.passes() * 2);
    fetch_tile(cache, origin, from, to - 1, &mut held, layout);
    // The queries, which the keys replace unless the heads are wide, and then the values.
    let keys = comptime![if layout.is_wide() { TILE_ROWS * pitch } else { 0 }];
    let values = keys + tile_keys * pitch;
    let mut staged = Shared::<[Words]>::new_slice(values + tile_keys * pitch);
    // A team of eight takes a row at a time.
    for row in range_stepped(unit / 8, TILE_ROWS, UNITS / 8) {
        let within = min(row, tile.len - 1);
        let scale = splat(spec.scale.get() * head_factor(queries, tile, within, head, 8usize, spec.query));
        for octet in range_stepped(unit % 8, steps * 2, 8usize) {
            let low = head_quad(queries, gain, turns, tile, within, head, octet * 8, spec.query);
            let high = head_quad(queries, gain, turns, tile, within, head, octet * 8 + 4, spec.query);
            staged[row * pitch + octet] = packed::narrow(low * scale, high * scale, hardware);
        }
    }
    sync_cube();
    let corner = unit / 32 * (16 * pitch);
    let mut factors = Array::<Words>::new(steps);
    if comptime![!layout.is_wide()] {
        #[unroll]
        for step in 0..steps {
            factors[step] = tensor::load_left(&staged, corner + step * 2, lane, pitch);
        }
    }

    let mut sums = Array::<Quad>::new(layout.octets());
    #[unroll]
    for octet in 0..layout.octets() {
        sums[octet] = splat(0.0f32);
    }
    let mut tops = Array::<f32>::new(2usize);
    tops[0] = LOWEST;
    tops[1] = LOWEST;
    let mut weights = splat(0.0f32);
    for start in range_stepped(from, to, tile_keys) {
        sync_cube();
        #[unroll]
        for pass in 0..layout.passes() {
            let at = unit + pass * UNITS;
            let slot = at / (steps * 2) * pitch + at % (steps * 2);
            if at < tile_keys * steps * 2 {
                staged[keys + slot] = held[pass * 4];
                staged[values + slot] = held[pass * 4 + 2];
            }
        }
        sync_cube();
        if start + tile_keys < to {
            fetch_tile(cache, origin, start + tile_keys, to - 1, &mut held, layout);
        }

        let mut scores = Array::<Quad>::new(blocks);
        #[unroll]
        for block in 0..blocks {
            scores[block] = splat(0.0f32);
        }
        #[unroll]
        for step in 0..steps {
            let left = if layout.is_wide() {
                tensor::load_left(&staged, corner + step * 2, lane, pitch)
            } else {
                factors[step]
            };
            #[unroll]
            for pair in 0..blocks / 2 {
                let right = tensor::load_right(&staged, keys + pair * 16 * pitch + step * 2, lane, pitch);
                scores[pair * 2] = tensor::multiply(left, right, 0usize, scores[pair * 2]);
                scores[pair * 2 + 1] = tensor::multiply(left, right, 1usize, scores[pair * 2 + 1]);
            }
        }
        if start < common_from || start + tile_keys > common_to {
            #[unroll]
            for block in 0..blocks {
                let mut masked = scores[block];
                #[unroll]
                for at in 0..4usize {
                    let own_level = level + min(upper_row + at / 2 * 8, tile.len - 1);
                    let key = start + lane % 4 * 2 + (block * 8 + at % 2);
                    let own_from = first_key(own_level, spec.reach);
                    let own_to = end_key(own_level, place.len, spec.reach);
                    masked.insert(at, select(key >= own_from && key < own_to, masked.extract(at), MASKED));
                }
                scores[block] = masked;
            }
        }

        let mut highest = scores[0];
        #[unroll]
        for block in 1..blocks {
            highest = max(highest, scores[block]);
        }
        let mut fades = Array::<f32>::new(2usize);
        #[unroll]
        for row in 0..2usize {
            let own = max(highest.extract(row * 2), highest.extract(row * 2 + 1));
            let top = max(tops[row], team_fold(own, 1usize, 4usize, Fold::Max));
            fades[row] = (tops[row] - top).exp();
            tops[row] = top;
        }
        weights *= by_row(&fades);
        #[unroll]
        for octet in 0..layout.octets() {
            sums[octet] *= by_row(&fades);
        }
        #[unroll]
        for pair in 0..blocks / 2 {
            let first = (scores[pair * 2] - by_row(&tops)).exp();
            let second = (scores[pair * 2 + 1] - by_row(&tops)).exp();
            weights += first + second;
            // Two blocks of sums are laid out as one left operand is.
            let shares = packed::narrow(first, second, hardware);
            #[unroll]
            for step in 0..steps {
                let right = tensor::load_right_transposed(&staged, values + pair * 16 * pitch + step * 2, lane, pitch);
                #[unroll]
                for octet in step * 2..comptime![layout.octets().min(step * 2 + 2)] {
                    sums[octet] = tensor::multiply(shares, right, octet % 2, sums[octet]);
                }
            }
        }
    }

    #[unroll]
    for row in 0..2usize {
        // The highest key weighs one, so only a part with no keys has less.
        let own = weights.extract(row * 2) + weights.extract(row * 2 + 1);
        let weight = max(team_fold(own, 1usize, 4usize, Fold::Sum), 0.5f32);
        let within = upper_row + row * 8;
        let index = tile.span.start + tile.first + min(within, tile.len - 1);
        // Every load comes before the first store, which the compiler would not move it past.
        let mut finished = Array::<f32>::new(layout.octets() * 2);
        #[unroll]
        for at in 0..layout.octets() * 2 {
            let channel = min(lane % 4 * 2 + (at / 2 * 8 + at % 2), layout.heads.dim - 1);
            let gate = gate_factor(gates, index, head * layout.heads.dim + channel, results.own_gate());
            finished[at] = sums[at / 2].extract(row * 2 + at % 2) / weight * gate;
        }
        let base = result_start(index, head, part, results);
        #[unroll]
        for at in 0..layout.octets() * 2 {
            let channel = lane % 4 * 2 + (at / 2 * 8 + at % 2);
            if within < tile.len && channel < layout.heads.dim {
                out[base + channel] = finished[at];
            }
        }
        if comptime![results.parts > 1] {
            if within < tile.len && lane % 4 == 0 {
                out[base + layout.heads.dim] = tops[row] + weight.ln();
            }
        }
    }
}
