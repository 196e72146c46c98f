//! One row of gated DeltaNet in one kernel, which fetches its state before its input exists.

use cubecl::prelude::*;

use super::{
    Hardware, Quad, Words,
    cube::{Fold, await_inputs, cube_fold, cube_index, unit_index},
    delta::{
        Layer, Teams, advance, history_index, inverse_length, kept_share, load_columns, norm_factor, origin,
        store_columns,
    },
    math::{quad_at, sigmoid, silu, splat, total},
    table::{segment_count, span_of},
};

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
