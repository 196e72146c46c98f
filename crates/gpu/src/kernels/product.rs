//! What the product kernels share.
//!
//! A *column* of a product is a row of its matrix. A gated matrix is packed with each gate just before its value,
//! so that one unit has both.

use antiphon_graph::{Activation, Format};
use cubecl::prelude::*;

use super::{Strided, experts::Routes, math::activate, packed::Packing, source::Source};

/// Where the matrix of each expert is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Routed {
    pub routes: Routes,
    /// The matrices are in slots, which a kernel's `homes` give, instead of in the experts' order.
    pub pooled: bool,
    /// The words from one matrix to the next, and before the first.
    pub matrices: Strided,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Product {
    pub source: Source,
    pub format: Format,
    pub routed: Option<Routed>,
    pub columns: usize,
    pub gated: bool,
    pub biased: bool,
    pub addend: Option<Strided>,
    pub activation: Option<Activation>,
    pub residual: Option<Strided>,
}

impl Product {
    pub fn packing(self) -> Packing {
        Packing { rows: self.columns, depth: self.source.depth(), format: self.format }
    }

    /// Octets in a row of the matrix.
    pub fn octets(self) -> usize {
        self.packing().octets()
    }

    /// Columns in a bundle.
    pub fn bundle(self) -> usize {
        self.packing().bundle()
    }

    /// Columns for each channel of the output.
    pub fn group(self) -> usize {
        if self.gated { 2 } else { 1 }
    }

    /// Channels of the output, which is dense.
    pub(super) fn width(self) -> usize {
        self.columns / self.group()
    }

    /// Channels in one store, for a unit with a quad of columns.
    pub(super) fn vector(self) -> usize {
        let residual = self.residual.map_or(0, |rows| rows.stride | rows.offset);
        if (self.width() | residual).is_multiple_of(4 / self.group()) { 4 / self.group() } else { 1 }
    }
}

/// The load at which the matrix of `expert` starts.
#[cube]
pub fn matrix_start(homes: &[u32], expert: usize, #[comptime] routed: Routed) -> usize {
    let place = if routed.pooled { homes[expert] as usize } else { expert };
    place * comptime![routed.matrices.stride / 4] + comptime![routed.matrices.offset / 4]
}

/// Where a column is in the model's own order. For one that does not exist, where some other is.
#[cube]
fn unpacked(column: usize, #[comptime] spec: Product) -> usize {
    let column = min(column, spec.columns - 1);
    column % spec.group() * spec.width() + column / spec.group()
}

#[cube]
pub fn bias_of(bias: &[f32], column: usize, #[comptime] spec: Product) -> f32 {
    let mut term = 0.0f32;
    if spec.biased {
        term = bias[unpacked(column, spec)];
    }
    term
}

#[cube]
pub fn addend_of(addend: &[f32], row: usize, column: usize, #[comptime] spec: Product) -> f32 {
    let mut term = 0.0f32;
    if spec.addend.is_some() {
        let rows = comptime![spec.addend.expect("checked above")];
        term = addend[row * rows.stride + rows.offset + unpacked(column, spec)];
    }
    term
}

/// An output before its residual, from the first and last of its columns.
#[cube]
pub fn activated(first: f32, last: f32, #[comptime] spec: Product) -> f32 {
    let value = activate(first, spec.activation);
    if spec.gated { value * last } else { value }
}

#[cube]
pub fn residual_index(row: usize, channel: usize, #[comptime] spec: Product) -> usize {
    let rows = comptime![spec.residual.expect("a product with a residual")];
    row * rows.stride + rows.offset + channel
}
