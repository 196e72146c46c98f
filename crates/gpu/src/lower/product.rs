//! Chooses a product's kernel and its sizes.

use antiphon_graph::{
    Precision,
    plan::{self, View},
};

use super::{Argument, Lowering, Resource, affine, scratch, source, strided, vector};
use crate::{
    device::Binding,
    kernels::{
        Hardware, Kernel,
        gemm::{Gemm, Tile},
        gemv::Gemv,
        product::Product,
        source::Source,
        strip::{self, Strip},
    },
};

/// The multiplications for each core up to which reading the matrix once per row is faster than staging tiles.
const GEMV_WORK_PER_CORE: usize = 48 << 10;

/// The weights for each core up to which reading the matrix once per eight rows is faster than staging tiles.
const STRIP_WORK_PER_CORE: usize = 64 << 10;

/// The deepest norm whose gain and shift fit in the strip kernel's shared memory.
const STRIP_NORM_DEPTH: usize = 3072;

/// The octets of weights that a unit of the row kernel can keep in registers.
const GEMV_OCTETS: usize = 10;

impl Lowering<'_> {
    pub(super) fn product(&mut self, step: &plan::Product) {
        let (format, gated) = self.model.weights[step.weight.0];
        let product = Product {
            source: source(&step.source),
            format,
            columns: if gated { 2 * step.out.width } else { step.out.width },
            gated,
            biased: step.bias.is_some(),
            activation: step.activation,
            residual: step.residual.map(strided),
        };
        let (rows, depth, cores) = (self.shape.rows(step.out.space), product.source.depth(), self.hardware.cores);
        let (weights, groups) = (product.columns * depth, rows.div_ceil(strip::ROWS));
        let tensor_cores = self.hardware.tensor_cores && format != Precision::F32;
        let suits_strips = (groups == 1 || groups * weights <= STRIP_WORK_PER_CORE * cores)
            && (product.source.norm.is_none() || depth <= STRIP_NORM_DEPTH);

        let (kernel, cubes) = if rows == 1 || !tensor_cores && rows * weights <= GEMV_WORK_PER_CORE * cores {
            let spec = gemv(product, self.hardware);
            (Kernel::Gemv(spec), rows * spec.cubes_per_row())
        } else if tensor_cores && suits_strips {
            let spec = strip(product);
            (Kernel::Strip(spec), groups * spec.cubes_across())
        } else {
            return self.tiled_product(step, product, tensor_cores);
        };
        let mut arguments = self.arguments(step, step.source.view);
        arguments.splice(3..3, affine(step.source.norm.map(|(_, affine)| affine)));
        self.launch(kernel, cubes, arguments);
    }

    /// Tiles would repeat a norm for every column of tiles, so it gets a kernel of its own.
    fn tiled_product(&mut self, step: &plan::Product, mut product: Product, tensor_cores: bool) {
        let (rows, depth, mut view) = (self.shape.rows(step.out.space), product.source.depth(), step.source.view);
        let narrow = product.source.norm.is_some() && tensor_cores && depth.is_multiple_of(8);
        if product.source.norm.is_some() {
            view = self.temporary(step.out.space, rows, if narrow { depth / 2 } else { depth });
            self.prepare(&step.source, narrow, view);
            product.source = Source { rows: strided(view), width: depth, gather: None, norm: None };
        }
        let spec = Gemm { product, narrow, tile: tile(product.columns, rows, tensor_cores, narrow, self.hardware) };
        let arguments = self.arguments(step, view);
        self.launch(Kernel::Gemm(spec), rows.div_ceil(spec.tile.rows) * spec.cubes_across(), arguments);
    }

    /// Those of every product kernel. One that normalises has its gain and shift after the first three.
    fn arguments(&mut self, step: &plan::Product, input: View) -> Vec<Argument> {
        let [weights, scales] = [Resource::Weights(step.weight), Resource::Scales(step.weight)].map(Binding::Buffer);
        let (bias, residual) = (vector(step.bias), step.residual.map_or(Binding::Unused, scratch));
        vec![
            self.spans(step.out),
            self.spans(input),
            scratch(input),
            weights,
            scales,
            bias,
            residual,
            scratch(step.out),
        ]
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

fn strip(product: Product) -> Strip {
    let blocks = product.octets() / 4;
    let planes = blocks.div_ceil(3).next_power_of_two().clamp(4, 16);
    let own = blocks.div_ceil(planes);
    let strips = if product.columns >= 1024 && (product.gated || planes >= 8) { 2 } else { 1 };
    Strip { product, planes, strips, held: own.div_ceil(own.div_ceil(4)) }
}

/// The tile that leaves the busiest core the least to do.
fn tile(columns: usize, rows: usize, tensor_cores: bool, narrow: bool, hardware: Hardware) -> Tile {
    // Rows, columns, octets and units. Each stages as much depth as its registers hold, since it waits for memory
    // once per stage.
    let deepest = if narrow { 8 } else { 4 };
    let sizes: &[_] = if tensor_cores {
        &[(128, 128, deepest, 128), (128, 96, deepest, 128), (64, 64, 8, 128), (32, 32, 16, 128)]
    } else {
        &[(128, 64, 4, 256), (64, 64, 4, 256), (32, 32, 8, 128)]
    };
    // A tile's time is that of the bytes it stages, plus that of its multiplications counted as bytes.
    let (row_bytes, column_bytes, products_per_byte) = match (tensor_cores, narrow) {
        (true, true) => (2, 2, 64),
        (true, false) => (4, 2, 64),
        (false, _) => (4, 4, 8),
    };
    let time = |tile: &Tile| {
        let cubes = rows.div_ceil(tile.rows) * columns.div_ceil(tile.columns);
        let each = tile.rows * row_bytes + tile.columns * column_bytes + tile.rows * tile.columns / products_per_byte;
        cubes.div_ceil(hardware.cores) * each
    };
    let tiles = sizes.iter().map(|&(rows, columns, octets, units)| Tile { rows, columns, octets, units, tensor_cores });
    let mut tile = tiles.min_by_key(time).expect("there are sizes");
    if tile.shared_bytes() > hardware.shared_bytes {
        tile.octets /= 2;
        tile.units = tile.units.min(tile.rows * tile.octets);
    }
    tile
}
