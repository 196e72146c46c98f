//! What the kernels of gated DeltaNet share. A decoding step is [`super::delta_step`], and longer segments take
//! [`super::delta_prompt`].
//!
//! A *column* of a head's matrix is the memory of one value channel. Columns do not depend on each other, so a team
//! keeps a few in its registers and shares out their keys.
//!
//! A head's *channels* are its query, its key and its value, each padded to whole quads. Value heads that share a key
//! head each keep their own history of it, so no two cubes share any state. A kernel's `places` give each segment's slot.

use antiphon_graph::{DeltaSpec, Sharing};
use cubecl::prelude::*;

use super::{
    Quad, Real, Strided,
    cube::{Fold, team_fold, unit_index},
    math::{ln_1p, splat, total},
    table::Tile,
};

/// The layout of a layer's state, and of a prompt's convolved rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Sizes(pub DeltaSpec);

impl Sizes {
    /// The padded length of a query, a key or a column.
    pub fn keys(self) -> usize {
        self.0.key_dim.next_power_of_two().max(4)
    }

    pub(super) fn channels(self) -> usize {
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
    pub(super) fn quads(self) -> usize {
        self.sizes.keys() / 4 / self.lanes
    }

    pub fn cubes_per_head(self) -> usize {
        self.sizes.0.value_dim.div_ceil(self.units / self.lanes * self.columns)
    }
}

/// Where one of a head's channels comes from.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(super) struct Origin {
    /// Among the mixed channels. Padding repeats a real one.
    pub channel: usize,
    /// One, or zero for padding.
    pub share: f32,
}

#[cube]
pub(super) fn origin(head: usize, channel: usize, #[comptime] sizes: Sizes) -> Origin {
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
pub(super) fn history_index(state: usize, tap: usize, channel: usize, #[comptime] sizes: Sizes) -> usize {
    (state * comptime![sizes.0.taps - 1] + tap) * sizes.channels() + channel
}

/// The input under `tap` of the convolution at the row of `tile`.
#[cube]
pub(super) fn input_under(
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
pub(super) fn kept_share(decay: f32, rate: f32) -> f32 {
    (rate * (max(decay, 0.0f32) + ln_1p((-decay.abs()).exp()))).exp()
}

#[cube]
pub(super) fn inverse_length(squares: f32, #[comptime] lanes: usize) -> f32 {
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
pub(super) fn load_columns(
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
pub(super) fn store_columns(
    matrices: &mut [Quad],
    state: usize,
    first: usize,
    cells: &Array<Quad>,
    #[comptime] teams: Teams,
) {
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
pub(super) fn advance(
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
pub(super) fn norm_factor(squares: f32, #[comptime] layer: Layer) -> f32 {
    (squares / comptime![layer.sizes.0.value_dim as f32] + layer.epsilon.get()).inverse_sqrt()
}
