//! The kernels of codecs that look along a stream, each channel alone.

use antiphon_graph::{History, Past};
use cubecl::prelude::*;

use super::{
    Hardware, Real, Strided, Words,
    cube::{UNITS, await_inputs, cube_index, unit_index},
    math::{LOWEST, Shaping, shape},
    source::{Source, channel_offset, locate},
    table::{row_count, segment_count, span_of, tile_at},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Prefix {
    pub history: History,
    pub input: Strided,
    pub shaping: Shaping,
}

/// One value of the input, shaped.
#[cube]
fn shaped(x: &[f32], frequency: &[f32], gain: &[f32], row: usize, channel: usize, #[comptime] spec: Prefix) -> f32 {
    shape(x[row * spec.input.stride + spec.input.offset + channel], frequency, gain, channel, spec.shaping)
}

/// Writes each segment after its history, with one unit for each value. `spans` are those of the output.
///
/// A segment of n rows moves the history up by n. So that none is overwritten before it is read, rows of the history
/// that are n apart all go to the unit of the first.
#[cube]
pub fn prefix(
    spans: &[Words],
    parent: &[Words],
    slots: &[Words],
    x: &[f32],
    frequency: &[f32],
    gain: &[f32],
    history: &mut [f32],
    out: &mut [f32],
    #[comptime] spec: Prefix,
    #[comptime] hardware: Hardware,
) {
    let rows = comptime![spec.history.rows];
    let width = comptime![spec.history.width];
    let index = cube_index() * UNITS + unit_index();
    let channel = index % width;
    let tile = tile_at(spans, index / width, 1usize);
    if tile.len == 0 {
        terminate!();
    }
    let own = span_of(parent, tile.segment);
    let kept = span_of(slots, tile.segment).start * (rows * width) + channel;
    await_inputs(hardware);
    if tile.first >= rows {
        out[index] = shaped(x, frequency, gain, own.start + tile.first - rows, channel, spec);
    } else if tile.first < own.len {
        let mut blank = 0.0f32;
        if comptime![spec.history.past == Past::Held] {
            blank = shaped(x, frequency, gain, own.start, channel, spec);
        }
        for row in range_stepped(tile.first, rows, own.len) {
            let next = row + own.len;
            let old = select(own.position > 0, history[kept + row * width], blank);
            let moved = select(own.position > 0, history[kept + min(next, comptime![rows.max(1) - 1]) * width], blank);
            let fresh = shaped(x, frequency, gain, own.start + max(next, rows) - rows, channel, spec);
            out[(tile.span.start + row) * width + channel] = old;
            history[kept + row * width] = select(next < rows, moved, fresh);
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Depthwise {
    pub source: Source,
    pub outputs: usize,
    pub biased: bool,
}

/// One unit for each value.
#[cube]
pub fn depthwise(
    spans: &[Words],
    parent: &[Words],
    x: &[f32],
    weights: &[f32],
    bias: &[f32],
    out: &mut [f32],
    #[comptime] spec: Depthwise,
    #[comptime] hardware: Hardware,
) {
    let source = spec.source;
    let taps = comptime![source.depth() / source.width];
    let index = cube_index() * UNITS + unit_index();
    let output = index % spec.outputs;
    if index / spec.outputs >= row_count(spans) {
        terminate!();
    }
    let row = locate(spans, parent, index / spec.outputs, source);
    let mut factors = Array::<f32>::new(taps);
    #[unroll]
    for tap in 0..taps {
        factors[tap] = weights[tap * spec.outputs + output];
    }
    let mut sum = 0.0f32;
    if spec.biased {
        sum = bias[output];
    }
    await_inputs(hardware);
    #[unroll]
    for tap in 0..taps {
        let channel = output % source.width + tap * source.width;
        if channel >= row.from && channel < row.to {
            sum += factors[tap] * x[row.base + channel_offset(channel, source)];
        }
    }
    out[index] = sum;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Pool {
    pub width: usize,
    pub input: Strided,
    pub scores: Option<Strided>,
    pub least_variance: Real,
}

#[cube]
fn score_at(scores: &[f32], row: usize, channel: usize, #[comptime] spec: Pool) -> f32 {
    let mut score = 0.0f32;
    if spec.scores.is_some() {
        let rows = comptime![spec.scores.expect("checked above")];
        score = scores[row * rows.stride + rows.offset + channel];
    }
    score
}

/// The weighted mean and deviation over a segment, with one unit for each channel. `spans` are those of the input.
#[cube]
pub fn pool(
    spans: &[Words],
    x: &[f32],
    scores: &[f32],
    out: &mut [f32],
    #[comptime] spec: Pool,
    #[comptime] hardware: Hardware,
) {
    let index = cube_index() * UNITS + unit_index();
    let segment = index / spec.width;
    let channel = index % spec.width;
    if segment >= segment_count(spans) {
        terminate!();
    }
    let span = span_of(spans, segment);
    await_inputs(hardware);
    let mut top = LOWEST.runtime();
    for row in span.start..span.start + span.len {
        top = max(top, score_at(scores, row, channel, spec));
    }
    let mut whole = 0.0f32;
    let mut sum = 0.0f32;
    for row in span.start..span.start + span.len {
        let weight = (score_at(scores, row, channel, spec) - top).exp();
        whole += weight;
        sum += weight * x[row * spec.input.stride + spec.input.offset + channel];
    }
    let mean = sum / whole;
    let mut squares = 0.0f32;
    for row in span.start..span.start + span.len {
        let deviation = x[row * spec.input.stride + spec.input.offset + channel] - mean;
        squares += (score_at(scores, row, channel, spec) - top).exp() * deviation * deviation;
    }
    out[segment * (2 * spec.width) + channel] = mean;
    out[segment * (2 * spec.width) + spec.width + channel] = max(squares / whole, spec.least_variance.get()).sqrt();
}
