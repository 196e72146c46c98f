//! Chooses a product's kernel and its sizes.

use antiphon_graph::{
    Format, Gather,
    plan::{self, View},
};

use super::{Argument, Lowering, Temporary, affine, optional, scratch, source, strided, vector};
use crate::kernels::{
    Hardware, Kernel,
    cube::UNITS,
    gemm::{Gemm, Tile},
    gemv::Gemv,
    packed::octet_words,
    product::Product,
    source::Source,
    strip::{self, Strip},
    table::tile_count,
};

/// The multiplications for each core up to which reading the matrix once per row is faster than staging tiles.
const GEMV_WORK_PER_CORE: usize = 48 << 10;

/// The weights for each core up to which reading the matrix once per eight rows is faster than staging tiles.
const STRIP_WORK_PER_CORE: usize = 64 << 10;

/// Without tensor cores, so many rows always read the matrix once each.
const GEMV_ROWS: usize = 4;

/// The most columns in a team of the row kernel, and the most registers that a unit fills from memory.
const GEMV_COLUMNS: usize = 16;
const GEMV_WORDS: usize = 144;

/// The multiplications for each core from which a tiled product is a long kernel.
const LONG_WORK_PER_CORE: usize = 4 << 20;

/// Columns from which rounding the source first saves more than its kernel costs, and a depth of many stages.
const LARGE: usize = 1024;

/// The shared memory that the strip kernel needs besides a norm's gain and shift.
const STRIP_SHARED_BYTES: usize = 20 << 10;

impl Lowering<'_> {
    pub(super) fn product(&mut self, step: &plan::Product) {
        let (stack, (routed, [homes, matrices])) = (self.model.storage.stack(step.weight), self.matrices(step));
        let product = Product {
            source: source(&step.source),
            format: stack.packing.format,
            routed,
            columns: stack.packing.rows,
            gated: stack.gated,
            biased: step.bias.is_some(),
            addend: step.addend.map(strided),
            activation: step.activation,
            residual: step.residual.map(strided),
        };
        let (rows, depth, cores) = (self.shape.rows(step.out.space), product.source.depth(), self.hardware.cores);
        let (weights, groups) = (product.columns * depth, rows.div_ceil(strip::ROWS));
        let tensor_cores = self.hardware.tensor_cores && product.format != Format::F32;
        let suits_rows = match routed {
            // Few of the rows share an expert.
            Some(routed) => rows <= routed.routes.count.max(stack.experts),
            None if tensor_cores => rows == 1,
            None => rows <= GEMV_ROWS || rows * weights <= GEMV_WORK_PER_CORE * cores,
        };
        let suits_strips = (groups == 1 || groups * weights <= STRIP_WORK_PER_CORE * cores)
            && (product.source.norm.is_none() || STRIP_SHARED_BYTES + 8 * depth <= self.hardware.shared_bytes);

        let [gain, shift] = affine(step.source.norm.map(|(_, affine)| affine));
        let (kernel, cubes, input, own) = if suits_rows {
            let spec = gemv(product, rows, self.hardware);
            let own = vec![gain, shift, optional(step.routes), homes];
            (Kernel::Gemv(spec), rows * spec.cubes_per_row(), step.source.view, own)
        } else if tensor_cores && suits_strips && routed.is_none() {
            let spec = strip(product);
            (Kernel::Strip(spec), groups * spec.cubes_across(), step.source.view, vec![gain, shift])
        } else {
            let (spec, input) = self.gemm(step, product, tensor_cores);
            let own: Vec<Argument> = self.grouped(step, routed).into_iter().chain([homes]).collect();
            (Kernel::Gemm(spec), row_tiles(product, rows, spec.tile) * spec.cubes_across(), input, own)
        };
        let first = [self.spans(step.out), self.spans(input), scratch(input)];
        let [addend, residual] = [step.addend, step.residual].map(optional);
        let last = [matrices.clone(), matrices, vector(step.bias), addend, residual, scratch(step.out)];
        self.launch(kernel, cubes, [&first[..], &own, &last].concat());
        if matches!(kernel, Kernel::Gemm(_)) && rows * weights >= LONG_WORK_PER_CORE * cores {
            self.start_late();
        }
    }

    /// The kernel, and what it reads. Tiles would repeat a norm for every column of tiles, so that runs first, as
    /// does the rounding of a source that many tiles read.
    fn gemm(&mut self, step: &plan::Product, mut product: Product, tensor_cores: bool) -> (Gemm, View) {
        let (depth, mut view) = (product.source.depth(), step.source.view);
        let is_normed = product.source.norm.is_some();
        let is_reread = product.source.gather.is_none() && product.columns >= LARGE && depth >= LARGE / 2;
        let narrow = (is_normed || is_reread) && tensor_cores && depth.is_multiple_of(8);
        if is_normed || narrow {
            // Copies of a row share its norm.
            let gather = step.source.gather.filter(|gather| matches!(gather, Gather::Repeat(_)));
            let (space, before) =
                if gather.is_some() { (view.space, None) } else { (step.out.space, step.source.gather) };
            let width = if narrow { depth / 2 } else { depth };
            let buffer = self.reserve(Temporary::First, self.shape.rows(space) * width);
            view = View { buffer, space, stride: width, offset: 0, width };
            self.prepare(&plan::Source { gather: before, ..step.source }, narrow, view);
            product.source = Source { rows: strided(view), width: depth, gather, norm: None };
        }
        let tile = tile(product, self.shape.rows(step.out.space), tensor_cores, narrow, self.hardware);
        (Gemm { product, narrow, tile }, view)
    }
}

/// Wide teams with few columns finish soonest. A matrix that would fill the device anyway gives each unit more to do.
fn gemv(product: Product, rows: usize, hardware: Hardware) -> Gemv {
    // Widening codes is work that more units share. Without overlap, only more units hide the wait for memory.
    let (octets, is_light) = (product.octets(), hardware.overlap && product.bundle() == 1);
    let enough_units = hardware.cores * if is_light { 256 } else { 2048 };
    // The registers for an octet of depth: weights with their sides, activations and gains.
    let column_words = octet_words(product.format) + usize::from(product.bundle() > 1);
    let words = |columns: usize| columns * column_words + if product.source.norm.is_some() { 16 } else { 8 };
    let fits = |lanes: usize, columns: usize| columns <= lanes && octets.div_ceil(lanes) * words(columns) <= GEMV_WORDS;
    let (mut lanes, mut columns) = (octets.next_power_of_two().min(UNITS), product.bundle().max(product.group()));
    while rows * product.columns.div_ceil(columns) * lanes > enough_units {
        let is_wasteful = 7 * octets.next_multiple_of(lanes) > 8 * octets;
        let can_narrow = lanes > 4 && fits(lanes / 2, columns);
        if !(is_wasteful && can_narrow) && columns < GEMV_COLUMNS && fits(lanes, 2 * columns) {
            columns *= 2;
        } else if can_narrow {
            lanes /= 2;
        } else {
            break;
        }
    }
    let own = octets.div_ceil(lanes);
    Gemv { product, lanes, columns, held: own.div_ceil(own.div_ceil((GEMV_WORDS / words(columns)).max(1))) }
}

fn strip(product: Product) -> Strip {
    let (blocks, least) = (product.octets() / 4, product.bundle().div_ceil(2));
    let planes = blocks.div_ceil(3).next_power_of_two().clamp(4 * least, 16);
    let own = blocks.div_ceil(planes);
    let strips = if product.columns >= 1024 && (product.gated || planes >= 8) { 2 } else { least };
    Strip { product, planes, strips, held: own.div_ceil(own.div_ceil(4)) }
}

/// Each expert has tiles of its own.
fn row_tiles(product: Product, rows: usize, tile: Tile) -> usize {
    product.routed.map_or(rows.div_ceil(tile.rows), |routed| tile_count(rows, routed.routes.experts, tile.rows))
}

/// The tile that leaves the busiest core the least to do.
fn tile(product: Product, rows: usize, tensor_cores: bool, narrow: bool, hardware: Hardware) -> Tile {
    // Rows, columns, octets and units. Each stages as much depth as its registers hold, since it waits for memory
    // once per stage.
    let deepest = if narrow { 8 } else { 4 };
    let sizes: &[_] = match (tensor_cores, product.routed) {
        (true, None) => &[(128, 128, deepest, 128), (128, 96, deepest, 128), (64, 64, 8, 128), (32, 32, 16, 128)],
        (true, Some(_)) => &[(64, 128, 8, 128), (32, 128, 8, 128)],
        (false, None) => &[(128, 64, 4, 256), (64, 64, 4, 256), (32, 32, 8, 128)],
        (false, Some(_)) => &[(64, 64, 4, 256), (32, 128, 4, 128), (16, 64, 8, 128)],
    };
    // A tile's time is that of the bytes it stages, plus that of its multiplications counted as bytes.
    let (row_bytes, column_bytes, products_per_byte) = match (tensor_cores, narrow) {
        (true, true) => (2, 2, 64),
        (true, false) => (4, 2, 64),
        (false, _) => (4, 4, 8),
    };
    let time = |tile: &Tile| {
        let cubes = row_tiles(product, rows, *tile) * product.columns.div_ceil(tile.columns);
        let each = tile.rows * row_bytes + tile.columns * column_bytes + tile.rows * tile.columns / products_per_byte;
        cubes.div_ceil(hardware.cores) * each
    };
    let tiles = sizes.iter().map(|&(rows, columns, octets, units)| Tile { rows, columns, octets, units, tensor_cores });
    let mut tile = tiles.min_by_key(time).expect("there are sizes");
    // A cube that has a core to itself has no other to hide its waits, but has all the registers.
    let cubes = row_tiles(product, rows, tile) * product.columns.div_ceil(tile.columns);
    if tensor_cores && cubes <= hardware.cores && product.source.depth() >= LARGE {
        let units = if tile.rows >= 64 { 256 } else { tile.units };
        tile = Tile { octets: 2 * tile.octets, units, ..tile };
    }
    if tile.shared_bytes() > hardware.shared_bytes {
        tile.octets /= 2;
        tile.units = tile.units.min(tile.rows * tile.octets);
    }
    tile
}
