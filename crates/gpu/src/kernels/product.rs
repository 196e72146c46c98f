//! What the product kernels share.
//!
//! A *column* of a product is a row of its matrix. A gated matrix is packed with each gate just before its value,
//! so that one unit has both.

use antiphon_graph::{Activation, Precision};
use cubecl::prelude::*;

use super::{Strided, math::activate, packed::BLOCK, source::Source};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Product {
    pub source: Source,
    pub format: Precision,
    pub columns: usize,
    pub gated: bool,
    pub biased: bool,
    pub activation: Option<Activation>,
    pub residual: Option<Strided>,
}

impl Product {
    /// Octets in a row of the matrix.
    pub fn octets(self) -> usize {
        self.source.depth().next_multiple_of(BLOCK) / 8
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

/// The bias of a column. For one that does not exist, any number.
#[cube]
pub fn bias_of(bias: &[f32], column: usize, #[comptime] spec: Product) -> f32 {
    let mut term = 0.0f32;
    if spec.biased {
        let column = min(column, spec.columns - 1);
        term = bias[column % spec.group() * spec.width() + column / spec.group()];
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
