//! What the attention kernels share, and the two small kernels that write and inspect a cache.
//!
//! A row of a cache holds, for each key/value head, the octets of its key and then those of its value, padded with
//! zeros. Attention over a segment's own rows stores them in a scratch cache first. A kernel's `places` say which
//! rows of the cache each segment has.

use antiphon_graph::{Format, Heads, Pairing, Reach};
use cubecl::prelude::*;

use super::{
    Hardware, Quad, Real, Strided, Words,
    cube::{Fold, UNITS, await_inputs, cube_fold, cube_index, team_fold, unit_index},
    math::{LOWEST, reduce_angle, sigmoid, splat},
    packed,
    table::{Tile, span_of, tile_at},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Cache {
    pub heads: Heads,
    /// F32 or bf16.
    pub format: Format,
}

impl Cache {
    /// Octets in one head's key.
    pub fn octets(self) -> usize {
        self.heads.dim.div_ceil(8)
    }

    pub fn row_octets(self) -> usize {
        self.heads.key_value * 2 * self.octets()
    }

    pub fn row_words(self) -> usize {
        self.row_octets() * packed::octet_words(self.format)
    }

    /// Query heads for each key/value head.
    pub(super) fn sharers(self) -> usize {
        self.heads.query / self.heads.key_value
    }
}

/// The first octet of the key that query head `head` reads in a row of the cache.
#[cube]
pub fn key_index(row: usize, head: usize, #[comptime] cache: Cache) -> usize {
    row * cache.row_octets() + head / cache.sharers() * (2 * cache.octets())
}

/// A rotary embedding. Its `turns` are the radians per position of each channel of a head: negative for the first
/// of a pair, and zero outside the pairs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Rotation {
    pub pairing: Pairing,
    pub pairs: usize,
}

/// Queries, keys or values among the activations.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Operand {
    pub rows: Strided,
    pub dim: usize,
    /// The epsilon of an RMS norm of each head, which comes before the rotation.
    pub norm: Option<Real>,
    pub rotation: Option<Rotation>,
}

#[cube]
fn head_start(tile: Tile, within: usize, head: usize, #[comptime] operand: Operand) -> usize {
    (tile.span.start + tile.first + within) * operand.rows.stride + operand.rows.offset + head * operand.dim
}

/// What the norm divides out of a head in row `within` of a tile, as a factor, found by a team of `lanes`.
#[cube]
pub fn head_factor(
    x: &[f32],
    tile: Tile,
    within: usize,
    head: usize,
    #[comptime] lanes: usize,
    #[comptime] operand: Operand,
) -> f32 {
    let mut factor = 1.0f32;
    if operand.norm.is_some() {
        let start = head_start(tile, within, head, operand);
        let rounds = comptime![operand.dim.div_ceil(lanes)];
        let short = comptime![rounds <= 16];
        let mut squares = 0.0f32;
        #[unroll(short)]
        for round in 0..rounds {
            let channel = round * lanes + unit_index() % lanes;
            let value = x[start + min(channel, operand.dim - 1)];
            squares += select(channel < operand.dim, value * value, 0.0f32);
        }
        let mean = team_fold(squares, 1usize, lanes, Fold::Sum) / operand.dim as f32;
        factor = (mean + comptime![operand.norm.expect("checked above").get()]).inverse_sqrt();
    }
    factor
}

/// One channel of a head in row `within` of a tile, times its gain and rotated. It still lacks the [`head_factor`],
/// and is zero beyond the head.
#[cube]
pub fn head_channel(
    x: &[f32],
    gain: &[f32],
    turns: &[f32],
    tile: Tile,
    within: usize,
    head: usize,
    channel: usize,
    #[comptime] operand: Operand,
) -> f32 {
    let base = head_start(tile, within, head, operand);
    let own = min(channel, operand.dim - 1);
    let mut value = x[base + own];
    if operand.norm.is_some() {
        value *= gain[own];
    }
    if operand.rotation.is_some() {
        let rotation = comptime![operand.rotation.expect("checked above")];
        let partner = if comptime![rotation.pairing == Pairing::Adjacent] {
            own ^ 1
        } else {
            (own + rotation.pairs) % (2 * rotation.pairs)
        };
        let mut other = x[base + min(partner, operand.dim - 1)];
        if operand.norm.is_some() {
            other *= gain[min(partner, operand.dim - 1)];
        }
        let angle = reduce_angle((tile.span.position + tile.first + within) as f32 * turns[own]);
        value = value * angle.cos() + other * angle.sin();
    }
    select(channel < operand.dim, value, 0.0f32)
}

/// Four of [`head_channel`].
#[cube]
pub fn head_quad(
    x: &[f32],
    gain: &[f32],
    turns: &[f32],
    tile: Tile,
    within: usize,
    head: usize,
    channel: usize,
    #[comptime] operand: Operand,
) -> Quad {
    let mut quad = splat(0.0f32);
    #[unroll]
    for at in 0..4usize {
        quad.insert(at, head_channel(x, gain, turns, tile, within, head, channel + at, operand));
    }
    quad
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Attention {
    pub cache: Cache,
    pub query: Operand,
    pub scale: Real,
    pub reach: Reach,
    /// The cache holds the whole stream, so a segment's first query is level with the key at its position.
    pub appends: bool,
    pub results: Results,
}

/// How the results of an attention are written.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Results {
    pub heads: Heads,
    /// They are multiplied by its sigmoid.
    pub gate: Option<Strided>,
    /// Cubes that share out the keys of one query and head. If there are several, each writes its own result and then
    /// the logarithm of its weight, and [`super::attend::merge`] applies the gate.
    pub parts: usize,
}

impl Results {
    /// Values that one part writes for one head.
    pub fn pitch(self) -> usize {
        self.heads.dim + usize::from(self.parts > 1)
    }

    /// The gate that a part applies itself.
    pub(super) fn own_gate(self) -> Option<Strided> {
        self.gate.filter(|_| self.parts == 1)
    }
}

/// Where a part's result for one head of one row starts.
#[cube]
pub fn result_start(row: usize, head: usize, part: usize, #[comptime] results: Results) -> usize {
    ((row * results.heads.query + head) * results.parts + part) * results.pitch()
}

/// The factor for one channel of a row of results.
#[cube]
pub fn gate_factor(gates: &[f32], row: usize, channel: usize, #[comptime] gate: Option<Strided>) -> f32 {
    let mut factor = 1.0f32;
    if comptime![gate.is_some()] {
        let rows = comptime![gate.expect("checked above")];
        factor = sigmoid(gates[row * rows.stride + rows.offset + channel]);
    }
    factor
}

/// The key that is level with a tile's first row.
#[cube]
pub fn level(tile: Tile, #[comptime] appends: bool) -> usize {
    if appends { tile.span.position + tile.first } else { tile.first }
}

/// The first key that a query level with key `level` sees.
#[cube]
pub fn first_key(level: usize, #[comptime] reach: Reach) -> usize {
    let back = comptime![reach.back.unwrap_or(0).min(1 << 30)];
    if reach.back.is_some() { max(level, back) - back } else { 0usize.runtime() }
}

/// The end of the keys, out of `count`, that it sees.
#[cube]
pub fn end_key(level: usize, count: usize, #[comptime] reach: Reach) -> usize {
    let ahead = comptime![reach.ahead.unwrap_or(0).min(1 << 30)];
    if reach.ahead.is_some() { min(level + (ahead + 1), count) } else { count }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Store {
    pub cache: Cache,
    pub keys: Operand,
    pub values: Operand,
    /// Rows go to their positions, not to the start of the segment's place.
    pub appends: bool,
}

/// One unit for each octet of a key and the same octet of its value.
#[cube]
pub fn store(
    spans: &[Words],
    places: &[Words],
    turns: &[f32],
    gain: &[f32],
    keys: &[f32],
    values: &[f32],
    cache: &mut [Words],
    #[comptime] spec: Store,
    #[comptime] hardware: Hardware,
) {
    let octets = spec.cache.octets();
    let index = cube_index() * UNITS + unit_index();
    let octet = index % octets;
    let head = index / octets % spec.cache.heads.key_value;
    let tile = tile_at(spans, index / (octets * spec.cache.heads.key_value), 1usize);
    if tile.len == 0 {
        terminate!();
    }
    let row = span_of(places, tile.segment).start + level(tile, spec.appends);
    let at = key_index(row, head * spec.cache.sharers(), spec.cache) + octet;
    await_inputs(hardware);
    let lanes = comptime![hardware.plane.min(1 << octets.trailing_zeros())];
    let factor = splat(head_factor(keys, tile, 0usize, head, lanes, spec.keys));
    let key_low = head_quad(keys, gain, turns, tile, 0usize, head, octet * 8, spec.keys) * factor;
    let key_high = head_quad(keys, gain, turns, tile, 0usize, head, octet * 8 + 4, spec.keys) * factor;
    let value_low = head_quad(values, gain, turns, tile, 0usize, head, octet * 8, spec.values);
    let value_high = head_quad(values, gain, turns, tile, 0usize, head, octet * 8 + 4, spec.values);
    packed::write(cache, at, key_low, key_high, spec.cache.format, hardware);
    packed::write(cache, at + octets, value_low, value_high, spec.cache.format, hardware);
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Weights {
    pub cache: Cache,
    pub query: Strided,
    pub scale: Real,
    /// Channels of the output.
    pub width: usize,
}

/// One head's probabilities, with one cube for each row. `head` holds the head's number, so that one kernel serves
/// every head.
#[cube]
pub fn weights(
    spans: &[Words],
    places: &[Words],
    head: &[u32],
    queries: &[f32],
    cache: &[Words],
    out: &mut [f32],
    #[comptime] spec: Weights,
    #[comptime] hardware: Hardware,
) {
    let row = cube_index();
    let tile = tile_at(spans, row, 1usize);
    if tile.len == 0 {
        terminate!();
    }
    let head = head[0] as usize;
    let dim = spec.cache.heads.dim;
    let place = span_of(places, tile.segment);
    let query = row * spec.query.stride + spec.query.offset + head * dim;
    await_inputs(hardware);
    let mut top = LOWEST.runtime();
    for key in range_stepped(unit_index(), place.len, UNITS) {
        let mut score = 0.0f32;
        for octet in 0..spec.cache.octets() {
            let mut held = packed::registers(1usize);
            let index = key_index(place.start + key, head, spec.cache) + octet;
            packed::fetch(cache, index, &mut held, 0usize, spec.cache.format);
            #[unroll]
            for within in 0..8usize {
                let factor = packed::widen(&held, 0usize, within / 4, spec.cache.format, hardware).extract(within % 4);
                score += factor * queries[query + min(octet * 8 + within, dim - 1)];
            }
        }
        score *= spec.scale.get();
        out[row * spec.width + key] = score;
        top = max(top, score);
    }
    let top = cube_fold(top, 1usize, UNITS, Fold::Max, hardware);
    let mut sum = 0.0f32;
    for key in range_stepped(unit_index(), place.len, UNITS) {
        sum += (out[row * spec.width + key] - top).exp();
    }
    let sum = cube_fold(sum, 1usize, UNITS, Fold::Sum, hardware);
    for key in range_stepped(unit_index(), spec.width, UNITS) {
        let at = row * spec.width + key;
        out[at] = select(key < place.len, (out[at] - top).exp() / sum, 0.0f32);
    }
}
