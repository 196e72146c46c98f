//! Gated DeltaNet. A decoding step is the one kernel [`step`]. Longer segments take three: [`convolve`] and
//! [`finish`] do all rows at once, and only [`scan`] goes through them in turn.
//!
//! A *column* of a head's matrix is the memory of one value channel. Columns do not depend on each other, so a team
//! keeps a few in its registers and shares out their keys.
//!
//! A head's *channels* are its query, its key and its value, each padded to whole quads. Value heads that share a key
//! head each keep their own history of it, so no two cubes share any state. A kernel's `places` give each segment's slot.

use antiphon_graph::{DeltaSpec, Sharing};
use cubecl::prelude::*;

use super::{
    Hardware, Quad, Real, Strided, Words,
    cube::{Fold, UNITS, await_inputs, cube_fold, cube_index, team_fold, unit_index},
    math::{ln_1p, quad_at, sigmoid, silu, splat, total},
    table::{Tile, segment_count, span_of, tile_at},
};

/// The layout of a layer's state, and of the rows that [`convolve`] makes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Sizes(pub DeltaSpec);

impl Sizes {
    /// The padded length of a query, a key or a column.
    pub fn keys(self) -> usize {
        self.0.key_dim.next_power_of_two().max(4)
    }

    fn channels(self) -> usize {
        2 * self.keys() + self.0.value_dim.next_multiple_of(4)
    }

    /// One head of one convolved row: its channels, and a quad that starts with what it keeps and its strength.
    pub fn record(self) -> usize {
        self.channels() + 4
    }

    /// The values of one slot's matrices, and of its history.
    pub fn state(self) -> [usize; 2] {
        [self.0.value_dim * self.keys(), (self.0.taps - 1) * self.channels()].map(|head| head * self.0.value_heads)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Layer {
    pub sizes: Sizes,
    pub mixed: Strided,
    pub gate: Strided,
    pub decay: Strided,
    pub strength: Strided,
    pub epsilon: Real,
}

/// How a cube holds its part of a matrix.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Teams {
    pub sizes: Sizes,
    pub units: usize,
    /// Units in a team: lane l has quads l, l + lanes and so on of each column.
    pub lanes: usize,
    /// Columns of a team.
    pub columns: usize,
}

impl Teams {
    fn quads(self) -> usize {
        self.sizes.keys() / 4 / self.lanes
    }

    pub fn cubes_per_head(self) -> usize {
        self.sizes.0.value_dim.div_ceil(self.units / self.lanes * self.columns)
    }
}

/// Where one of a head's channels comes from.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
struct Origin {
    /// Among the mixed channels. Padding repeats a real one.
    channel: usize,
    /// One, or zero for padding.
    share: f32,
}

#[cube]
fn origin(head: usize, channel: usize, #[comptime] sizes: Sizes) -> Origin {
    let spec = comptime![sizes.0];
    let keys = sizes.keys();
    let key_head = if comptime![spec.sharing == Sharing::Grouped] {
        head / comptime![spec.value_heads / spec.key_heads]
    } else {
        head % spec.key_heads
    };
    let part = min(channel / keys, 2usize);
    let within = channel - part * keys;
    let dim = select(part < 2, spec.key_dim, spec.value_dim);
    let start = part * comptime![spec.key_heads * spec.key_dim] + select(part < 2, key_head, head) * dim;
    Origin { channel: start + min(within, dim - 1), share: f32::cast_from(within < dim) }
}

/// Where a channel's input of `tap` rows after the earliest is in the history. `state` numbers a slot's head.
#[cube]
fn history_index(state: usize, tap: usize, channel: usize, #[comptime] sizes: Sizes) -> usize {
    (state * comptime![sizes.0.taps - 1] + tap) * sizes.channels() + channel
}

/// The input under `tap` of the convolution at the row of `tile`.
#[cube]
fn input_under(
    mixed: &[f32],
    history: &[f32],
    tile: Tile,
    state: usize,
    channel: usize,
    from: Origin,
    #[comptime] tap: usize,
    #[comptime] layer: Layer,
) -> f32 {
    let back = comptime![layer.sizes.0.taps - 1 - tap];
    let row = tile.span.start + max(tile.first, back) - back;
    let mut value = mixed[row * layer.mixed.stride + layer.mixed.offset + from.channel];
    if tile.first < back {
        let kept = history[history_index(state, tile.first + tap, channel, layer.sizes)];
        value = select(tile.span.position > 0, kept, 0.0f32);
    }
    value
}

/// The share of its matrix that a head keeps at a row.
#[cube]
fn kept_share(decay: f32, rate: f32) -> f32 {
    (rate * (max(decay, 0.0f32) + ln_1p((-decay.abs()).exp()))).exp()
}

#[cube]
fn inverse_length(squares: f32, #[comptime] lanes: usize) -> f32 {
    (team_fold(squares, 1usize, lanes, Fold::Sum) + comptime![DeltaSpec::LENGTH_EPSILON]).inverse_sqrt()
}

/// The quad at which this unit's part of `column` starts in the matrices.
#[cube]
fn column_index(state: usize, column: usize, #[comptime] teams: Teams) -> usize {
    let columns = comptime![teams.sizes.0.value_dim];
    (state * columns + min(column, columns - 1)) * (teams.sizes.keys() / 4) + unit_index() % teams.lanes
}

/// This unit's part of the team's columns from `first`, which are zero at the start of a stream.
#[cube]
fn load_columns(
    matrices: &[Quad],
    state: usize,
    first: usize,
    position: usize,
    cells: &mut Array<Quad>,
    #[comptime] teams: Teams,
) {
    #[unroll]
    for at in 0..teams.columns * teams.quads() {
        cells[at] = splat(0.0f32);
        if position > 0 {
            cells[at] =
                matrices[column_index(state, first + at / teams.quads(), teams) + at % teams.quads() * teams.lanes];
        }
    }
}

#[cube]
fn store_columns(matrices: &mut [Quad], state: usize, first: usize, cells: &Array<Quad>, #[comptime] teams: Teams) {
    #[unroll]
    for at in 0..teams.columns * teams.quads() {
        let column = first + at / teams.quads();
        if column < comptime![teams.sizes.0.value_dim] {
            matrices[column_index(state, column, teams) + at % teams.quads() * teams.lanes] = cells[at];
        }
    }
}

/// One row of the recurrence on this team's column `own`. Returns what the query reads from it.
#[cube]
fn advance(
    cells: &mut Array<Quad>,
    query: &Array<Quad>,
    key: &Array<Quad>,
    value: f32,
    kept: f32,
    strength: f32,
    #[comptime] own: usize,
    #[comptime] teams: Teams,
) -> f32 {
    let first = comptime![own * teams.quads()];
    let mut recalled = splat(0.0f32);
    #[unroll]
    for quad in 0..teams.quads() {
        recalled = fma(cells[first + quad], key[quad], recalled);
    }
    let change = strength * (value - kept * team_fold(total(recalled), 1usize, teams.lanes, Fold::Sum));
    let mut read = splat(0.0f32);
    #[unroll]
    for quad in 0..teams.quads() {
        cells[first + quad] = fma(key[quad], splat(change), cells[first + quad] * splat(kept));
        read = fma(cells[first + quad], query[quad], read);
    }
    team_fold(total(read), 1usize, teams.lanes, Fold::Sum)
}

/// The norm's factor for a head, from the sum of its squares.
#[cube]
fn norm_factor(squares: f32, #[comptime] layer: Layer) -> f32 {
    (squares / comptime![layer.sizes.0.value_dim as f32] + layer.epsilon.get()).inverse_sqrt()
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Step {
    pub layer: Layer,
    /// They cover a whole head.
    pub teams: Teams,
}

/// Segments of one row, with one cube for each head of each.
#[cube]
pub fn step(
    spans: &[Words],
    places: &[Words],
    mixed: &[f32],
    decays: &[f32],
    strengths: &[f32],
    convolution: &[f32],
    rates: &[f32],
    decay_biases: &[f32],
    history: &mut [f32],
    gates: &[f32],
    gain: &[f32],
    matrices: &mut [Quad],
    out: &mut [f32],
    #[comptime] spec: Step,
    #[comptime] hardware: Hardware,
) {
    let layer = spec.layer;
    let teams = spec.teams;
    let sizes = layer.sizes;
    let delta = comptime![sizes.0];
    let row = cube_index() / delta.value_heads;
    let head = cube_index() % delta.value_heads;
    if row >= segment_count(spans) {
        terminate!();
    }
    let unit = unit_index();
    let position = span_of(spans, row).position;
    let state = span_of(places, row).start * delta.value_heads + head;
    let first = unit / teams.lanes * teams.columns;
    let mut cells = Array::<Quad>::new(teams.columns * teams.quads());
    load_columns(&*matrices, state, first, position, &mut cells, teams);

    // All of the convolution but its last tap is known already.
    let rounds = comptime![sizes.channels().div_ceil(teams.units)];
    let mut past = Array::<f32>::new(rounds * delta.taps);
    let mut sums = Array::<f32>::new(rounds);
    let mut last_taps = Array::<f32>::new(rounds);
    #[unroll]
    for round in 0..rounds {
        let channel = min(unit + round * teams.units, sizes.channels() - 1);
        let taps = origin(head, channel, sizes).channel * delta.taps;
        sums[round] = 0.0f32;
        last_taps[round] = convolution[taps + (delta.taps - 1)];
        #[unroll]
        for tap in 0..delta.taps - 1 {
            let value = select(position > 0, history[history_index(state, tap, channel, sizes)], 0.0f32);
            past[round * delta.taps + tap] = value;
            sums[round] += value * convolution[taps + tap];
        }
    }
    let mut factors = Array::<f32>::new(teams.columns);
    #[unroll]
    for own in 0..teams.columns {
        factors[own] = gain[min(first + own, delta.value_dim - 1)];
    }
    let rate = rates[head];
    let decay_bias = decay_biases[head];
    await_inputs(hardware);

    let kept = kept_share(decays[row * layer.decay.stride + layer.decay.offset + head] + decay_bias, rate);
    let strength = sigmoid(strengths[row * layer.strength.stride + layer.strength.offset + head]);
    #[unroll]
    for own in 0..teams.columns {
        let channel = head * delta.value_dim + min(first + own, delta.value_dim - 1);
        factors[own] *= silu(gates[row * layer.gate.stride + layer.gate.offset + channel]);
    }
    let mut staged = Shared::<[f32]>::new_aligned_slice(sizes.channels(), 16usize);
    #[unroll]
    for round in 0..rounds {
        let channel = unit + round * teams.units;
        let from = origin(head, channel, sizes);
        let value = mixed[row * layer.mixed.stride + layer.mixed.offset + from.channel];
        past[round * delta.taps + delta.taps - 1] = value;
        if channel < sizes.channels() {
            staged[channel] = silu(sums[round] + value * last_taps[round]) * from.share;
        }
    }
    sync_cube();
    #[unroll]
    for at in 0..rounds * delta.taps {
        let channel = unit + at / delta.taps * teams.units;
        if comptime![at % delta.taps > 0] {
            if channel < sizes.channels() {
                history[history_index(state, comptime![at % delta.taps - 1], channel, sizes)] = past[at];
            }
        }
    }

    let mut query = Array::<Quad>::new(teams.quads());
    let mut key = Array::<Quad>::new(teams.quads());
    let mut query_squares = splat(0.0f32);
    let mut key_squares = splat(0.0f32);
    #[unroll]
    for quad in 0..teams.quads() {
        let at = (unit % teams.lanes + quad * teams.lanes) * 4;
        query[quad] = quad_at(&staged, at);
        key[quad] = quad_at(&staged, at + sizes.keys());
        query_squares = fma(query[quad], query[quad], query_squares);
        key_squares = fma(key[quad], key[quad], key_squares);
    }
    let query_factor = inverse_length(total(query_squares), teams.lanes) * comptime![(delta.key_dim as f32).powf(-0.5)];
    let key_factor = inverse_length(total(key_squares), teams.lanes);
    #[unroll]
    for quad in 0..teams.quads() {
        key[quad] *= splat(key_factor);
    }
    let mut squares = 0.0f32;
    #[unroll]
    for own in 0..teams.columns {
        let value = staged[2 * sizes.keys() + min(first + own, delta.value_dim - 1)];
        let read = advance(&mut cells, &query, &key, value, kept, strength, own, teams) * query_factor;
        squares += select(first + own < delta.value_dim && unit % teams.lanes == 0, read * read, 0.0f32);
        factors[own] *= read;
    }
    store_columns(matrices, state, first, &cells, teams);
    let factor = norm_factor(cube_fold(squares, 1usize, teams.units, Fold::Sum, hardware), layer);
    #[unroll]
    for own in 0..teams.columns {
        if first + own < delta.value_dim && unit % teams.lanes == 0 {
            out[cube_index() * delta.value_dim + first + own] = factors[own] * factor;
        }
    }
}

/// Writes the [records](Sizes::record) of every row and head, with one plane for each.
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
