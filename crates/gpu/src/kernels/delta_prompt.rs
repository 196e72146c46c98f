//! Gated DeltaNet over many rows. [`convolve`] and [`finish`] do all rows at once, and only [`scan`] goes through them
//! in turn.

use cubecl::prelude::*;

use super::{
    Hardware, Quad, Words,
    cube::{Fold, UNITS, await_inputs, cube_index, team_fold, unit_index},
    delta::{
        Layer, Teams, advance, history_index, input_under, inverse_length, kept_share, load_columns, norm_factor,
        origin, store_columns,
    },
    math::{quad_at, sigmoid, silu},
    table::{segment_count, span_of, tile_at},
};

/// Writes the [records](super::delta::Sizes::record) of every row and head, with one plane for each.
#[cube]
pub fn convolve(
    spans: &[Words],
    places: &[Words],
    mixed: &[f32],
    decays: &[f32],
    strengths: &[f32],
    convolution: &[f32],
    rates: &[f32],
    decay_biases: &[f32],
    history: &[f32],
    records: &mut [f32],
    #[comptime] layer: Layer,
    #[comptime] hardware: Hardware,
) {
    let sizes = layer.sizes;
    let delta = comptime![sizes.0];
    let lanes = comptime![hardware.plane.min(sizes.keys())];
    let index = (cube_index() * UNITS + unit_index()) / hardware.plane;
    let lane = unit_index() % hardware.plane;
    let row = index / delta.value_heads;
    let head = index % delta.value_heads;
    let tile = tile_at(spans, row, 1usize);
    if tile.len == 0 {
        terminate!();
    }
    let state = span_of(places, tile.segment).start * delta.value_heads + head;
    await_inputs(hardware);

    let rounds = comptime![sizes.channels().div_ceil(lanes)];
    let short = comptime![rounds <= 16];
    let mut values = Array::<f32>::new(rounds);
    let mut query_squares = 0.0f32;
    let mut key_squares = 0.0f32;
    #[unroll(short)]
    for round in 0..rounds {
        let channel = min(round * lanes + lane % lanes, sizes.channels() - 1);
        let from = origin(head, channel, sizes);
        let mut sum = 0.0f32;
        #[unroll]
        for tap in 0..delta.taps {
            let input = input_under(mixed, history, tile, state, channel, from, tap, layer);
            sum += input * convolution[from.channel * delta.taps + tap];
        }
        let value = silu(sum) * from.share;
        query_squares += select(channel / sizes.keys() == 0, value * value, 0.0f32);
        key_squares += select(channel / sizes.keys() == 1, value * value, 0.0f32);
        values[round] = value;
    }
    let kept =
        kept_share(decays[row * layer.decay.stride + layer.decay.offset + head] + decay_biases[head], rates[head]);
    let strength = sigmoid(strengths[row * layer.strength.stride + layer.strength.offset + head]);
    let query_factor = inverse_length(query_squares, lanes) * comptime![(delta.key_dim as f32).powf(-0.5)];
    let key_factor = inverse_length(key_squares, lanes);
    let start = index * sizes.record();
    #[unroll(short)]
    for round in 0..rounds {
        let channel = round * lanes + lane;
        let factor =
            select(channel < sizes.keys(), query_factor, select(channel < 2 * sizes.keys(), key_factor, 1.0f32));
        if lane < lanes && channel < sizes.channels() {
            records[start + channel] = values[round] * factor;
        }
    }
    if lane == 0 {
        records[start + sizes.channels()] = kept;
        records[start + sizes.channels() + 1] = strength;
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Scan {
    pub teams: Teams,
    /// Records in shared memory at once: a multiple of `unrolled`.
    pub rows: usize,
    /// Rows whose work the compiler may interleave.
    pub unrolled: usize,
}

impl Scan {
    fn record_quads(self) -> usize {
        self.teams.sizes.record() / 4
    }

    fn passes(self) -> usize {
        (self.rows * self.record_quads()).div_ceil(self.teams.units)
    }
}

/// Fetches this unit's share of the records of a head from row `first`. Those beyond `last` repeat it.
#[cube]
fn fetch_records(
    records: &[Quad],
    head: usize,
    first: usize,
    last: usize,
    held: &mut Array<Quad>,
    #[comptime] spec: Scan,
) {
    #[unroll]
    for pass in 0..spec.passes() {
        let at = unit_index() + pass * spec.teams.units;
        let row = min(first + at / spec.record_quads(), last);
        let record = row * comptime![spec.teams.sizes.0.value_heads] + head;
        held[pass] = records[record * spec.record_quads() + at % spec.record_quads()];
    }
}

/// Runs the recurrence over each segment, and writes what the queries read. It fetches the next records while it
/// works through those in shared memory.
#[cube]
pub fn scan(
    spans: &[Words],
    places: &[Words],
    records: &[Quad],
    matrices: &mut [Quad],
    out: &mut [f32],
    #[comptime] spec: Scan,
    #[comptime] hardware: Hardware,
) {
    let teams = spec.teams;
    let sizes = teams.sizes;
    let delta = comptime![sizes.0];
    let segment = cube_index() / teams.cubes_per_head() / delta.value_heads;
    let head = cube_index() / teams.cubes_per_head() % delta.value_heads;
    if segment >= segment_count(spans) {
        terminate!();
    }
    let unit = unit_index();
    let lane = unit % teams.lanes;
    let span = span_of(spans, segment);
    let end = span.start + span.len;
    let state = span_of(places, segment).start * delta.value_heads + head;
    let first = (cube_index() % teams.cubes_per_head() * teams.units + unit) / teams.lanes * teams.columns;
    let mut cells = Array::<Quad>::new(teams.columns * teams.quads());
    load_columns(&*matrices, state, first, span.position, &mut cells, teams);
    await_inputs(hardware);

    let mut held = Array::<Quad>::new(spec.passes());
    fetch_records(records, head, span.start, end - 1, &mut held, spec);
    let mut staged = Shared::<[f32]>::new_aligned_slice(spec.rows * sizes.record(), 16usize);
    for top in range_stepped(span.start, end, spec.rows) {
        sync_cube();
        #[unroll]
        for pass in 0..spec.passes() {
            let at = unit + pass * teams.units;
            if at < spec.rows * spec.record_quads() {
                #[unroll]
                for within in 0..4usize {
                    staged[at * 4 + within] = held[pass].extract(within);
                }
            }
        }
        sync_cube();
        fetch_records(records, head, top + spec.rows, end - 1, &mut held, spec);
        for done in range_stepped(0usize, min(spec.rows, end - top), spec.unrolled) {
            let mut reads = Array::<f32>::new(spec.unrolled * teams.columns);
            #[unroll]
            for within in 0..spec.unrolled {
                let row = top + done + within;
                let record = (done + within) * sizes.record();
                let mut query = Array::<Quad>::new(teams.quads());
                let mut key = Array::<Quad>::new(teams.quads());
                #[unroll]
                for quad in 0..teams.quads() {
                    query[quad] = quad_at(&staged, record + (lane + quad * teams.lanes) * 4);
                    key[quad] = quad_at(&staged, record + (lane + quad * teams.lanes) * 4 + sizes.keys());
                }
                // A row beyond the end changes nothing.
                let kept = select(row < end, staged[record + sizes.channels()], 1.0f32);
                let strength = select(row < end, staged[record + sizes.channels() + 1], 0.0f32);
                #[unroll]
                for own in 0..teams.columns {
                    let value = staged[record + 2 * sizes.keys() + min(first + own, delta.value_dim - 1)];
                    reads[within * teams.columns + own] =
                        advance(&mut cells, &query, &key, value, kept, strength, own, teams);
                }
            }
            // A store between two rows would keep the second one's loads behind it.
            #[unroll]
            for at in 0..spec.unrolled * teams.columns {
                let row = top + done + at / teams.columns;
                let column = first + at % teams.columns;
                if lane == 0 && row < end && column < delta.value_dim {
                    out[(row * delta.value_heads + head) * delta.value_dim + column] = reads[at];
                }
            }
        }
    }
    store_columns(matrices, state, first, &cells, teams);
}

/// Norms and gates what [`scan`] wrote, with one plane for each row and head. A segment's last row leaves the history.
#[cube]
pub fn finish(
    spans: &[Words],
    places: &[Words],
    mixed: &[f32],
    history: &mut [f32],
    gates: &[f32],
    gain: &[f32],
    out: &mut [f32],
    #[comptime] layer: Layer,
    #[comptime] hardware: Hardware,
) {
    let sizes = layer.sizes;
    let delta = comptime![sizes.0];
    let lanes = hardware.plane;
    let index = (cube_index() * UNITS + unit_index()) / lanes;
    let lane = unit_index() % lanes;
    let row = index / delta.value_heads;
    let head = index % delta.value_heads;
    let tile = tile_at(spans, row, 1usize);
    if tile.len == 0 {
        terminate!();
    }
    let state = span_of(places, tile.segment).start * delta.value_heads + head;
    await_inputs(hardware);

    let rounds = comptime![delta.value_dim.div_ceil(lanes)];
    let short = comptime![rounds <= 16];
    let mut values = Array::<f32>::new(rounds);
    let mut squares = 0.0f32;
    #[unroll(short)]
    for round in 0..rounds {
        let channel = min(round * lanes + lane, delta.value_dim - 1);
        let read = out[index * delta.value_dim + channel];
        let gate = gates[row * layer.gate.stride + layer.gate.offset + head * delta.value_dim + channel];
        squares += select(round * lanes + lane < delta.value_dim, read * read, 0.0f32);
        values[round] = read * gain[channel] * silu(gate);
    }
    let factor = norm_factor(team_fold(squares, 1usize, lanes, Fold::Sum), layer);
    #[unroll(short)]
    for round in 0..rounds {
        if round * lanes + lane < delta.value_dim {
            out[index * delta.value_dim + round * lanes + lane] = values[round] * factor;
        }
    }
    if tile.first + 1 == tile.span.len {
        for channel in range_stepped(lane, sizes.channels(), lanes) {
            let from = origin(head, channel, sizes);
            let mut inputs = Array::<f32>::new(delta.taps);
            #[unroll]
            for tap in 1..delta.taps {
                inputs[tap] = input_under(mixed, &*history, tile, state, channel, from, tap, layer);
            }
            #[unroll]
            for tap in 1..delta.taps {
                history[history_index(state, tap - 1, channel, sizes)] = inputs[tap];
            }
        }
    }
}
