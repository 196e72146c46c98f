//! Chooses a product's kernel and its sizes.

use antiphon_graph::{Precision, plan};

use super::{Lowering, Resource, affine, scratch, source, strided, vector};
use crate::{
    device::Binding,
    kernels::{
        Hardware, Kernel,
        gemm::{Gemm, Tile},
        gemv::Gemv,
        product::Product,
    },
};

/// The multiplications for each core up to which reading the matrix once per row is faster than staging tiles.
const GEMV_WORK_PER_CORE: usize = 48 << 10;

/// The octets of weights that a unit of the row kernel can keep in registers.
const GEMV_OCTETS: usize = 10;

impl Lowering<'_> {
    pub(super) fn product(&mut self, step: &plan::Product) {
        let (format, gated) = self.model.weights[step.weight.0];
        let (rows, mut from) = (self.shape.rows(step.out.space), step.source);
        let mut product = Product {
            source: source(&from),
            format,
            columns: if gated { 2 * step.out.width } else { step.out.width },
            gated,
            biased: step.bias.is_some(),
            activation: step.activation,
            residual: step.residual.map(strided),
        };
        let depth = product.source.depth();
        let by_row = rows == 1 || rows * product.columns * depth <= GEMV_WORK_PER_CORE * self.hardware.cores;
        if !by_row && from.norm.is_some() {
            let view = self.temporary(step.out.space, rows, depth);
            self.prepare(&from, view);
            from = plan::Source { view, gather: None, norm: None };
            product.source = source(&from);
        }

        let mut arguments = vec![self.spans(step.out), self.spans(from.view), scratch(from.view)];
        let (kernel, cubes) = if by_row {
            arguments.extend(affine(from.norm.map(|(_, affine)| affine)));
            let spec = gemv(product, self.hardware);
            (Kernel::Gemv(spec), rows * spec.cubes_per_row())
        } else {
            let spec = Gemm { product, tile: tile(product, rows, self.hardware) };
            (Kernel::Gemm(spec), rows.div_ceil(spec.tile.rows) * spec.cubes_across())
        };
        arguments.extend([Resource::Weights(step.weight), Resource::Scales(step.weight)].map(Binding::Buffer));
        arguments.extend([vector(step.bias), step.residual.map_or(Binding::Unused, scratch), scratch(step.out)]);
        self.launch(kernel, cubes, arguments);
    }
}

/// Wide teams finish soonest. A matrix that would fill the device anyway gets narrower ones, which waste less.
fn gemv(product: Product, hardware: Hardware) -> Gemv {
    let (octets, enough_units) = (product.octets(), 256 * hardware.cores);
    let mut lanes = octets.next_power_of_two().min(hardware.plane);
    let columns = if product.gated || product.columns * lanes > 2 * enough_units { 2 } else { 1 };
    let most = GEMV_OCTETS / columns;
    while lanes > 4 && product.columns / columns * lanes > enough_units && octets.div_ceil(lanes / 2) <= most {
        lanes /= 2;
    }
    let own = octets.div_ceil(lanes);
    Gemv { product, lanes, columns, held: own.div_ceil(own.div_ceil(most)) }
}

/// The largest tile that still gives every core a cube.
fn tile(product: Product, rows: usize, hardware: Hardware) -> Tile {
    let tensor_cores = hardware.tensor_cores && product.format != Precision::F32;
    let padded = |columns| product.columns.next_multiple_of(columns);
    // Rows, columns, octets and units. Small tiles stage more depth, since they wait for memory once per stage.
    let sizes = if tensor_cores {
        [(128, if padded(96) < padded(128) { 96 } else { 128 }, 8, 256), (64, 64, 8, 128), (32, 32, 16, 128)]
    } else {
        [(128, 64, 4, 256), (64, 64, 4, 256), (32, 32, 8, 128)]
    };
    let tiles = sizes.map(|(rows, columns, octets, units)| Tile { rows, columns, octets, units, tensor_cores });
    let fills = |tile: &Tile| {
        rows >= tile.rows && rows.div_ceil(tile.rows) * product.columns.div_ceil(tile.columns) >= hardware.cores
    };
    let mut tile = tiles.into_iter().find(fills).unwrap_or(tiles[2]);
    if tile.shared_bytes() > hardware.shared_bytes {
        tile.octets /= 2;
        tile.units = tile.units.min(tile.rows * tile.octets);
    }
    tile
}
