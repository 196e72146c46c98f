//! Activations as a product reads them: gathered, and then normalised.

use antiphon_graph::{Gather, Window};
use cubecl::prelude::*;

use super::{
    Inputs, Quad, Real, Strided, Words,
    cube::{Fold, team_fold},
    math::{four, splat, total},
    table::{segment_of, span_of},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Norm {
    /// The mean is removed.
    pub centred: bool,
    /// It has a term per channel.
    pub shifted: bool,
    pub epsilon: Real,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Source {
    pub rows: Strided,
    /// Channels in a stored row.
    pub width: usize,
    pub gather: Option<Gather>,
    pub norm: Option<Norm>,
}

impl Source {
    fn window(self) -> Window {
        match self.gather {
            Some(Gather::Window(window)) => window,
            _ => Window::new(1, 1),
        }
    }

    fn repeats(self) -> usize {
        if let Some(Gather::Repeat(times)) = self.gather { times } else { 1 }
    }

    fn mirrored(self) -> Option<usize> {
        if let Some(Gather::Mirror(rows)) = self.gather { Some(rows) } else { None }
    }

    /// Channels in a gathered row.
    pub fn depth(self) -> usize {
        self.window().taps * self.width
    }

    pub(super) fn is_shifted(self) -> bool {
        self.norm.is_some_and(|norm| norm.shifted)
    }

    /// Channels in one load.
    pub(super) fn vector(self) -> usize {
        if (self.rows.stride | self.rows.offset | self.width).is_multiple_of(4) { 4 } else { 1 }
    }
}

/// A gathered row, whose channels outside `from..to` are zero.
#[derive(CubeType, Clone)]
#[expand(derive(Clone))]
pub struct Row {
    /// Where channel zero would be. It wraps around when padding precedes the buffer.
    pub base: usize,
    pub from: usize,
    pub to: usize,
}

/// Finds `row`, which must exist. `spans` are those of the gathered rows and `parent` those of the stored ones.
#[cube]
pub fn locate(spans: &[Words], parent: &[Words], row: usize, #[comptime] source: Source) -> Row {
    let mut stored = row;
    let mut from = 0usize;
    let mut to = source.depth().runtime();
    if comptime![source.repeats() > 1] {
        stored = row / source.repeats();
    } else if comptime![!matches!(source.gather, None | Some(Gather::Repeat(_)))] {
        let segment = segment_of(spans, row, 1usize);
        let span = span_of(parent, segment);
        if comptime![matches!(source.gather, Some(Gather::Last | Gather::Broadcast))] {
            stored = span.start + span.len - 1;
        } else if comptime![source.mirrored().is_some()] {
            let rows = comptime![source.mirrored().expect("checked above")];
            let within = row - span_of(spans, segment).start;
            let ahead = max(within, rows) - min(within, rows);
            stored = span.start + min(ahead, 2 * (span.len - 1) - ahead);
        } else {
            let window = source.window();
            let first = (row - span_of(spans, segment).start) * window.stride;
            stored = span.start + first - window.padding;
            if comptime![window.padding > 0] {
                let spare = comptime![window.dilation - 1];
                from = (max(first, window.padding) - first + spare) / window.dilation * source.width;
                to = min((max(span.len + window.padding, first) - first + spare) / window.dilation, window.taps)
                    * source.width;
            }
        }
    }
    Row { base: stored * source.rows.stride + source.rows.offset, from, to }
}

/// Where a channel of a gathered row is, from its base.
#[cube]
pub fn channel_offset(channel: usize, #[comptime] source: Source) -> usize {
    let apart = comptime![source.rows.stride * source.window().dilation];
    if comptime![source.width == apart || source.depth() == source.width] {
        channel
    } else {
        channel / source.width * apart + channel % source.width
    }
}

/// The four channels from `channel`, a multiple of four, before normalisation.
#[cube]
pub fn load_quad(x: &[Inputs], row: &Row, channel: usize, #[comptime] source: Source) -> Quad {
    let vector = source.vector();
    let mut quad = splat(0.0f32);
    #[unroll]
    for part in 0..4 / vector {
        let at = channel + part * vector;
        if at >= row.from && at < row.to {
            let loaded = x[(row.base + channel_offset(at, source)) / vector];
            if comptime![vector == 4] {
                quad = Quad::cast_from(loaded);
            } else {
                quad.insert(part, loaded.extract(0usize));
            }
        }
    }
    quad
}

/// A normalised value is `(value - mean) * factor`.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Statistics {
    pub mean: f32,
    pub factor: f32,
}

/// One for each of the four channels from `channel` that is below `depth`, and zero for the others.
#[cube]
fn inside(channel: usize, #[comptime] depth: usize) -> Quad {
    if comptime![depth % 4 == 0] {
        splat(f32::cast_from(channel < depth))
    } else {
        Quad::cast_from(four::<bool>(channel < depth, channel + 1 < depth, channel + 2 < depth, channel + 3 < depth))
    }
}

/// The statistics of a row, found by a team of `lanes`. Without a norm, they change nothing.
#[cube]
pub fn statistics(
    x: &[Inputs],
    row: &Row,
    lane: usize,
    #[comptime] lanes: usize,
    #[comptime] source: Source,
) -> Statistics {
    let mut mean = 0.0f32;
    let mut factor = 1.0f32;
    if source.norm.is_some() {
        let norm = comptime![source.norm.expect("checked above")];
        let depth = source.depth();
        let rounds = comptime![depth.div_ceil(4 * lanes)];
        // Unrolled, the loads are all in flight at once and the second pass reuses them.
        let short = comptime![rounds <= 10 && source.vector() == 4];
        if norm.centred {
            let mut sum = splat(0.0f32);
            #[unroll(short)]
            for round in 0..rounds {
                sum += load_quad(x, row, (round * lanes + lane) * 4, source);
            }
            mean = team_fold(total(sum), 1usize, lanes, Fold::Sum) / depth as f32;
        }
        let mut squares = splat(0.0f32);
        #[unroll(short)]
        for round in 0..rounds {
            let channel = (round * lanes + lane) * 4;
            let centred = load_quad(x, row, channel, source) - splat(mean) * inside(channel, depth);
            squares += centred * centred;
        }
        let variance = team_fold(total(squares), 1usize, lanes, Fold::Sum) / depth as f32;
        factor = (variance + norm.epsilon.get()).inverse_sqrt();
    }
    Statistics { mean, factor }
}
