//! Attention in f32, with one cube for each head and tile of queries.
//!
//! A team shares the channels of one query, and runs an online softmax over every `splits`th key. The teams of a
//! query merge at the end. One query and many splits suit decoding; many queries and few splits suit an encoder.

use cubecl::prelude::*;

use super::{
    Hardware, Quad, Words,
    cube::{Fold, UNITS, await_inputs, cube_fold, cube_index, team_fold, unit_index},
    heads::{
        Attention, Operand, Results, end_key, first_key, gate_factor, head_channel, head_factor, key_index, level,
        result_start,
    },
    math::{LOWEST, MASKED, quad_at, splat, total},
    packed,
    table::{row_count, span_of, tile_at},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Attend {
    pub attention: Attention,
    /// The key and value to append, when every segment has one row. This saves a kernel in each decoding layer.
    pub fresh: Option<[Operand; 2]>,
    /// No earlier kernel of the call writes the cache, so keys can be fetched early.
    pub settled: bool,
    /// Units in a team. This and the next two are powers of two.
    pub lanes: usize,
    pub queries: usize,
    pub splits: usize,
    /// Keys that a team holds at once.
    pub batch: usize,
}

impl Attend {
    pub(super) fn units(self) -> usize {
        self.lanes * self.queries * self.splits
    }

    /// Octets of a head that each unit has: lane l has octets l, l + lanes and so on.
    fn own_octets(self) -> usize {
        self.attention.cache.octets().div_ceil(self.lanes)
    }

    /// Channels of a head, padded to what a team covers.
    fn channels(self) -> usize {
        self.own_octets() * self.lanes * 8
    }
}

/// Fetches this unit's part of a batch of keys and values from `first`. Keys beyond `last` repeat it.
#[cube]
fn fetch_batch(
    cache: &[Words],
    origin: usize,
    first: usize,
    last: usize,
    held: &mut Array<Words>,
    #[comptime] spec: Attend,
) {
    let layout = spec.attention.cache;
    #[unroll]
    for key in 0..spec.batch {
        let row = origin + min(first + key * spec.splits, last) * layout.row_octets();
        #[unroll]
        for own in 0..spec.own_octets() {
            let index = row + min(unit_index() % spec.lanes + own * spec.lanes, layout.octets() - 1);
            let at = (key * spec.own_octets() + own) * 2;
            packed::fetch(cache, index, held, at, layout.format);
            packed::fetch(cache, index + layout.octets(), held, at + 1, layout.format);
        }
    }
}

/// This unit's quad `own` of the head that is staged in place `place`.
#[cube]
fn staged_quad(staged: &[f32], place: usize, #[comptime] own: usize, #[comptime] spec: Attend) -> Quad {
    let at = place * spec.channels() + unit_index() % spec.lanes * 8 + (own / 2 * spec.lanes * 8 + own % 2 * 4);
    quad_at(staged, at)
}

#[cube]
pub fn attend(
    spans: &[Words],
    places: &[Words],
    turns: &[f32],
    query_gain: &[f32],
    queries: &[f32],
    gates: &[f32],
    key_gain: &[f32],
    keys: &[f32],
    values: &[f32],
    cache: &mut [Words],
    out: &mut [f32],
    #[comptime] spec: Attend,
    #[comptime] hardware: Hardware,
) {
    let attention = spec.attention;
    let layout = attention.cache;
    let results = attention.results;
    let quads = spec.own_octets() * 2;
    let channels = spec.channels();
    let units = spec.units();
    // Units this far apart have the same channels of the same query.
    let stride = spec.lanes * spec.queries;

    let head = cube_index() % layout.heads.query;
    let part = cube_index() / layout.heads.query % results.parts;
    let tile = tile_at(spans, cube_index() / (results.parts * layout.heads.query), spec.queries);
    if tile.len == 0 {
        terminate!();
    }
    let unit = unit_index();
    let query = unit / spec.lanes % spec.queries;
    let split = unit / stride;
    let place = span_of(places, tile.segment);
    let origin = key_index(place.start, head, layout);
    let level = level(tile, attention.appends);
    let cached = if spec.fresh.is_some() { level } else { place.len };
    let mut from = first_key(level, attention.reach);
    let mut to = end_key(level + tile.len - 1, cached, attention.reach);
    if comptime![results.parts > 1] {
        let share = (to - from + (results.parts - 1)) / results.parts;
        from += part * share;
        to = min(from + share, to);
    }
    // A sliding cache may no longer hold the keys before the first.
    let last = max(to, first_key(level, attention.reach) + 1) - 1;
    let own_level = level + min(query, tile.len - 1);
    let own_from = first_key(own_level, attention.reach);
    let own_to = end_key(own_level, to, attention.reach);

    let mut held = packed::registers(spec.batch * quads);
    if comptime![!spec.settled] {
        await_inputs(hardware);
    }
    fetch_batch(&*cache, origin, from + split, last, &mut held, spec);
    if spec.settled {
        await_inputs(hardware);
    }

    // It holds the queries and the fresh key and value, and later the sums that are being merged.
    let merging = comptime![hardware.plane.max(stride)];
    let mut staged =
        Shared::<[f32]>::new_slice(comptime![((spec.queries + 2) * channels).max(units / merging * stride * 8)]);
    let shared = head / layout.sharers();
    let query_factor = head_factor(queries, tile, min(query, tile.len - 1), head, spec.lanes, attention.query);
    let mut key_factor = 1.0f32;
    if spec.fresh.is_some() {
        key_factor =
            head_factor(keys, tile, 0usize, shared, spec.lanes, comptime![spec.fresh.expect("checked above")[0]]);
    }
    for at in range_stepped(unit, spec.queries * channels, units) {
        let within = min(at / channels, tile.len - 1);
        let channel = at % channels;
        let value = head_channel(queries, query_gain, turns, tile, within, head, channel, attention.query);
        if spec.fresh.is_some() {
            let fresh = comptime![spec.fresh.expect("checked above")];
            let key = head_channel(keys, key_gain, turns, tile, 0usize, shared, channel, comptime![fresh[0]]);
            staged[at + channels * 2] =
                head_channel(values, key_gain, turns, tile, 0usize, shared, channel, comptime![fresh[1]]);
            staged[at + channels] = key * key_factor;
        }
        staged[at] = value * attention.scale.get();
    }
    sync_cube();

    let mut factors = Array::<Quad>::new(quads);
    let mut sums = Array::<Quad>::new(quads);
    #[unroll]
    for own in 0..quads {
        factors[own] = staged_quad(&staged, query, own, spec) * splat(query_factor);
        sums[own] = splat(0.0f32);
    }
    let mut top = LOWEST.runtime();
    let mut weight = 0.0f32;
    if spec.fresh.is_some() {
        // The softmax of the first part's first team starts from the fresh key.
        let starts = split == 0 && part == 0;
        let mut products = splat(0.0f32);
        #[unroll]
        for own in 0..spec.own_octets() {
            let key_low = staged_quad(&staged, 1usize, own * 2, spec);
            let key_high = staged_quad(&staged, 1usize, own * 2 + 1, spec);
            products += factors[own * 2] * key_low + factors[own * 2 + 1] * key_high;
            if starts {
                sums[own * 2] = staged_quad(&staged, 2usize, own * 2, spec);
                sums[own * 2 + 1] = staged_quad(&staged, 2usize, own * 2 + 1, spec);
                let octet = unit + own * spec.lanes;
                if head % layout.sharers() == 0 && octet < layout.octets() {
                    let at = origin + level * layout.row_octets() + octet;
                    packed::write(cache, at, key_low, key_high, layout.format, hardware);
                    packed::write(
                        cache,
                        at + layout.octets(),
                        sums[own * 2],
                        sums[own * 2 + 1],
                        layout.format,
                        hardware,
                    );
                }
            }
        }
        top = select(starts, team_fold(total(products), 1usize, spec.lanes, Fold::Sum), top);
        weight = f32::cast_from(starts);
    }

    let round = spec.splits * spec.batch;
    for start in range_stepped(from, to, round) {
        let mut scores = Array::<f32>::new(spec.batch);
        let mut new_top = top;
        #[unroll]
        for key in 0..spec.batch {
            let mut products = splat(0.0f32);
            #[unroll]
            for own in 0..quads {
                let channels = packed::widen(&held, key * quads + own / 2 * 2, own % 2, layout.format, hardware);
                products = fma(factors[own], channels, products);
            }
            let score = team_fold(total(products), 1usize, spec.lanes, Fold::Sum);
            let at = start + split + key * spec.splits;
            scores[key] = select(at >= own_from && at < own_to, score, MASKED);
            new_top = max(new_top, scores[key]);
        }
        let fade = (top - new_top).exp();
        top = new_top;
        weight *= fade;
        #[unroll]
        for own in 0..quads {
            sums[own] *= splat(fade);
        }
        #[unroll]
        for key in 0..spec.batch {
            let share = (scores[key] - top).exp();
            weight += share;
            #[unroll]
            for own in 0..quads {
                let channels = packed::widen(&held, key * quads + own / 2 * 2 + 1, own % 2, layout.format, hardware);
                sums[own] = fma(splat(share), channels, sums[own]);
            }
        }
        if start + round < to {
            fetch_batch(&*cache, origin, start + round + split, last, &mut held, spec);
        }
    }

    let highest = cube_fold(top, stride, units, Fold::Max, hardware);
    let fade = (top - highest).exp();
    // The highest key weighs one, so only a part with no keys has less.
    let whole = max(cube_fold(weight * fade, stride, units, Fold::Sum, hardware), 0.5f32);
    let share = fade / whole;
    let first_row = tile.span.start + tile.first;
    if comptime![results.parts > 1] {
        if unit == 0 {
            out[result_start(first_row, head, part, results) + layout.heads.dim] = highest + whole.ln();
        }
    }
    #[unroll]
    for own in 0..spec.own_octets() {
        if comptime![own > 0] {
            sync_cube();
        }
        #[unroll]
        for within in 0..8usize {
            let sum = team_fold(sums[own * 2 + within / 4].extract(within % 4) * share, stride, merging, Fold::Sum);
            if unit % merging < stride {
                staged[(unit / merging * stride + unit % stride) * 8 + within] = sum;
            }
        }
        sync_cube();
        for at in range_stepped(unit, stride * 8, units) {
            let mut sum = 0.0f32;
            for team in 0..units / merging {
                sum += staged[team * (stride * 8) + at];
            }
            let within = at / (spec.lanes * 8);
            let channel = at % (spec.lanes * 8) + own * spec.lanes * 8;
            if within < tile.len && channel < layout.heads.dim {
                let gate =
                    gate_factor(gates, first_row + within, head * layout.heads.dim + channel, results.own_gate());
                out[result_start(first_row + within, head, part, results) + channel] = sum * gate;
            }
        }
    }
}

/// Averages the results of an attention's parts by their weights, with one unit for each output.
#[cube]
pub fn merge(
    spans: &[Words],
    parts: &[f32],
    gates: &[f32],
    out: &mut [f32],
    #[comptime] spec: Results,
    #[comptime] hardware: Hardware,
) {
    let dim = spec.heads.dim;
    let index = cube_index() * UNITS + unit_index();
    let width = spec.heads.query * dim;
    if index / width >= row_count(spans) {
        terminate!();
    }
    let first = index / dim * (spec.parts * (dim + 1));
    await_inputs(hardware);
    let gate = gate_factor(gates, index / width, index % width, spec.gate);
    let mut top = LOWEST.runtime();
    #[unroll]
    for part in 0..spec.parts {
        top = max(top, parts[first + (part * (dim + 1) + dim)]);
    }
    let mut sum = 0.0f32;
    let mut whole = 0.0f32;
    #[unroll]
    for part in 0..spec.parts {
        let weight = (parts[first + (part * (dim + 1) + dim)] - top).exp();
        sum += weight * parts[first + part * (dim + 1) + index % dim];
        whole += weight;
    }
    out[index] = sum / whole * gate;
}
