//! Attention on tensor cores, over a bf16 cache. A cube takes one head and a tile of queries, 16 for each plane,
//! and runs an online softmax over tiles of keys.

use cubecl::prelude::*;

use super::{
    Hardware, Packed, Quad, Words,
    cube::{Fold, UNITS, await_inputs, cube_index, team_fold, unit_index},
    heads::{Attention, Cache, end_key, first_key, head_quad, key_index, level},
    math::{LOWEST, MASKED, four, splat},
    packed,
    table::{span_of, tile_at},
    tensor,
};

/// Queries in a tile, and keys in a tile.
pub const TILE_ROWS: usize = UNITS / 2;
/// Wider heads do not fit in shared memory and registers.
pub const MAX_DIM: usize = 128;

/// Fetches this unit's octets of the keys and values from `first`. Those beyond `last` or beyond the head repeat
/// the last one, and meet a zero factor.
#[cube]
fn fetch_tile(
    cache: &[Packed],
    origin: usize,
    first: usize,
    last: usize,
    held: &mut Array<Words>,
    #[comptime] layout: Cache,
) {
    let steps = layout.octets().div_ceil(2);
    #[unroll]
    for pass in 0..steps {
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
    queries: &[f32],
    cache: &[Packed],
    out: &mut [f32],
    #[comptime] spec: Attention,
    #[comptime] hardware: Hardware,
) {
    let layout = spec.cache;
    // Each instruction covers two octets.
    let steps = layout.octets().div_ceil(2);
    let pitch = steps * 2 + 1;
    let blocks = TILE_ROWS / 8;

    let head = cube_index() % layout.heads.query;
    let tile = tile_at(spans, cube_index() / layout.heads.query, TILE_ROWS);
    if tile.len == 0 {
        terminate!();
    }
    let unit = unit_index();
    let lane = unit % 32;
    let upper_row = unit / 32 * 16 + lane / 4;
    let place = span_of(places, tile.segment);
    let origin = key_index(place.start, head, layout);
    let level = level(tile, spec.appends);
    let from = first_key(level, spec.reach);
    let to = end_key(level + tile.len - 1, place.len, spec.reach);
    // Every query of the tile sees these keys.
    let common_from = first_key(level + tile.len - 1, spec.reach);
    let common_to = end_key(level, place.len, spec.reach);
    await_inputs(hardware);

    let mut held = packed::registers(steps * 2);
    fetch_tile(cache, origin, from, to - 1, &mut held, layout);
    let mut keys = Shared::<[Words]>::new_slice(TILE_ROWS * pitch);
    let mut values = Shared::<[Words]>::new_slice(TILE_ROWS * pitch);
    for at in range_stepped(unit, TILE_ROWS * steps * 2, UNITS) {
        let row = at / (steps * 2);
        let octet = at % (steps * 2);
        let within = min(row, tile.len - 1);
        let low = head_quad(queries, turns, tile, within, head, octet * 8, spec.query);
        let high = head_quad(queries, turns, tile, within, head, octet * 8 + 4, spec.query);
        let scale = splat(spec.scale.get());
        keys[row * pitch + octet] = packed::narrow(low * scale, high * scale, hardware);
    }
    sync_cube();
    let mut factors = Array::<Words>::new(steps);
    #[unroll]
    for step in 0..steps {
        factors[step] = tensor::load_left(&keys, unit / 32 * (16 * pitch) + step * 2, lane, pitch);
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
    for start in range_stepped(from, to, TILE_ROWS) {
        sync_cube();
        #[unroll]
        for pass in 0..steps {
            let at = unit + pass * UNITS;
            let slot = at / (steps * 2) * pitch + at % (steps * 2);
            keys[slot] = held[pass * 4];
            values[slot] = held[pass * 4 + 2];
        }
        sync_cube();
        if start + TILE_ROWS < to {
            fetch_tile(cache, origin, start + TILE_ROWS, to - 1, &mut held, layout);
        }

        let mut scores = Array::<Quad>::new(blocks);
        #[unroll]
        for pair in 0..blocks / 2 {
            scores[pair * 2] = splat(0.0f32);
            scores[pair * 2 + 1] = splat(0.0f32);
            #[unroll]
            for step in 0..steps {
                let right = tensor::load_right(&keys, pair * 16 * pitch + step * 2, lane, pitch);
                scores[pair * 2] = tensor::multiply(factors[step], right, 0usize, scores[pair * 2]);
                scores[pair * 2 + 1] = tensor::multiply(factors[step], right, 1usize, scores[pair * 2 + 1]);
            }
        }
        if start < common_from || start + TILE_ROWS > common_to {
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
                let right = tensor::load_right_transposed(&values, pair * 16 * pitch + step * 2, lane, pitch);
                #[unroll]
                for octet in step * 2..comptime![layout.octets().min(step * 2 + 2)] {
                    sums[octet] = tensor::multiply(shares, right, octet % 2, sums[octet]);
                }
            }
        }
    }

    #[unroll]
    for row in 0..2usize {
        let weight = team_fold(weights.extract(row * 2) + weights.extract(row * 2 + 1), 1usize, 4usize, Fold::Sum);
        let within = upper_row + row * 8;
        let base = ((tile.span.start + tile.first + within) * layout.heads.query + head) * layout.heads.dim;
        #[unroll]
        for at in 0..layout.octets() * 2 {
            let channel = lane % 4 * 2 + (at / 2 * 8 + at % 2);
            if within < tile.len && channel < layout.heads.dim {
                out[base + channel] = sums[at / 2].extract(row * 2 + at % 2) / weight;
            }
        }
    }
}
