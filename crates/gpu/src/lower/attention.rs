//! Chooses an attention's kernels and their sizes.

use antiphon_graph::{AttentionSpec, CacheId, Keys, Precision, Rope, plan::View};

use super::{Argument, Lowering, Resource, scratch, strided, words};
use crate::{
    constants::float_format,
    device::Binding,
    kernels::{
        Kernel, Real,
        attend::{Attend, Merge},
        cube::UNITS,
        flash,
        heads::{Attention, Cache, Operand, Rotation, Store, Weights},
        packed::octet_words,
    },
    table::Section,
};

/// From this many rows in the average segment, queries are worth grouping into tiles.
const TILED_ROWS: usize = 8;

/// The most cubes that share one query's keys.
const MAX_PARTS: usize = 16;

/// A cache, and where each segment's rows are in it.
#[derive(Clone)]
struct Place {
    layout: Cache,
    buffer: Argument,
    section: Argument,
}

fn operand(view: View, dim: usize, rope: Option<&Rope>) -> Operand {
    let rope = rope.filter(|rope| !rope.frequencies.is_empty());
    let rotation = rope.map(|rope| Rotation { pairing: rope.pairing, pairs: rope.frequencies.len() });
    Operand { rows: strided(view), dim, rotation }
}

/// See [`Rotation`].
fn turns(dim: usize, rope: Option<&Rope>) -> Argument {
    let Some(rope) = rope else { return Binding::Unused };
    let mut turns = vec![0; dim];
    for (pair, frequency) in rope.frequencies.iter().enumerate() {
        let (first, second) = rope.pair(pair);
        (turns[first], turns[second]) = ((-frequency).to_bits(), frequency.to_bits());
    }
    words(turns)
}

impl Lowering<'_> {
    fn place(&mut self, id: CacheId) -> Place {
        let (buffer, section) = (Binding::Buffer(Resource::Cache(id)), self.section(Section::Places(id)));
        Place { layout: self.model.cache(id), buffer, section }
    }

    fn store(&mut self, [keys, values]: [View; 2], place: Place, rope: Option<&Rope>, appends: bool) {
        let (cache, dim) = (place.layout, place.layout.heads.dim);
        let spec = Store { cache, keys: operand(keys, dim, rope), values: operand(values, dim, None), appends };
        let arguments =
            vec![self.spans(keys), place.section, turns(dim, rope), scratch(keys), scratch(values), place.buffer];
        let units = self.shape.rows(keys.space) * cache.row_octets() / 2;
        self.launch(Kernel::Store(spec), units.div_ceil(UNITS), arguments);
    }

    pub(super) fn replace(&mut self, keys: View, values: View, cache: CacheId) {
        let place = self.place(cache);
        self.store([keys, values], place, None, false);
        self.written.push(cache);
    }

    pub(super) fn weights(&mut self, query: View, cache: CacheId, head: usize, scale: f32, out: View) {
        let place = self.place(cache);
        let spec = Weights { cache: place.layout, query: strided(query), scale: Real::new(scale), width: out.width };
        let arguments =
            vec![self.spans(out), place.section, words(vec![head as u32]), scratch(query), place.buffer, scratch(out)];
        self.launch(Kernel::Weights(spec), self.shape.rows(out.space), arguments);
    }

    pub(super) fn attention(&mut self, query: View, keys: Keys<View>, spec: &AttentionSpec, out: View) {
        let (rows, dim, rope) = (self.shape.rows(out.space), spec.heads.dim, spec.rope.as_ref());
        let (place, settled) = match keys {
            Keys::Own(..) => {
                let layout = Cache { heads: spec.heads, format: float_format(self.model.precision) };
                let buffer = scratch(self.temporary(out.space, rows, layout.row_words()));
                (Place { layout, buffer, section: self.spans(out) }, false)
            }
            Keys::Appended(_, _, id) | Keys::Stored(id) => (self.place(id), !self.written.contains(&id)),
        };
        let appends = matches!(keys, Keys::Appended(..));
        if let Keys::Appended(_, _, id) = keys {
            self.written.push(id);
        }
        let one_row_each = self.shape.rows[out.space.0].is_none();
        let (fused, stored) = if appends && one_row_each { (keys.fresh(), None) } else { (None, keys.fresh()) };
        if let Some((keys, values)) = stored {
            self.store([keys, values], place.clone(), rope, appends);
        }

        let (cache, scale) = (place.layout, Real::new(spec.scale));
        let attention = Attention { cache, query: operand(query, dim, rope), scale, reach: spec.reach, appends };
        let mut arguments = vec![self.spans(out), place.section, turns(dim, rope), scratch(query)];
        let tiled = rows >= TILED_ROWS * self.shape.segments;
        if tiled && self.hardware.tensor_cores && cache.format == Precision::Bf16 && dim <= flash::MAX_DIM {
            arguments.extend([place.buffer, scratch(out)]);
            let cubes = self.tiles(out.space, flash::TILE_ROWS) * cache.heads.query;
            return self.launch(Kernel::Flash(attention), cubes, arguments);
        }

        // Idle cores share out a long cache, where that is worth another kernel.
        let idle = self.hardware.cores / (rows * cache.heads.query);
        let shares = matches!(keys, Keys::Stored(_)) && !tiled && self.shape.long && idle >= 2;
        let parts = if shares { (1 << (2 * idle).ilog2()).min(MAX_PARTS) } else { 1 };
        let fresh = fused.map(|(keys, values)| [operand(keys, dim, rope), operand(values, dim, None)]);
        let spec = Attend { fresh, settled: settled && stored.is_none(), ..self.attend(attention, rows, tiled, parts) };
        let results = if shares { self.temporary(out.space, rows, cache.heads.query * parts * (dim + 1)) } else { out };
        arguments
            .extend(fused.map_or([Binding::Unused, Binding::Unused], |(keys, values)| [keys, values].map(scratch)));
        arguments.extend([place.buffer, scratch(results)]);
        self.launch(Kernel::Attend(spec), self.tiles(out.space, spec.queries) * cache.heads.query * parts, arguments);
        if shares {
            let arguments = vec![self.spans(out), scratch(results), scratch(out)];
            self.launch(
                Kernel::Merge(Merge { heads: cache.heads, parts }),
                (rows * out.width).div_ceil(UNITS),
                arguments,
            );
        }
    }

    fn attend(&self, attention: Attention, rows: usize, tiled: bool, parts: usize) -> Attend {
        let (cache, hardware) = (attention.cache, self.hardware);
        let (octets, cubes) = (cache.octets().next_power_of_two(), rows * cache.heads.query * parts);
        // Units, units in a team, and the words of keys and values that a unit holds.
        let (units, lanes, words) = if tiled {
            (256, (cache.octets() / 4).next_power_of_two(), 32)
        } else if !attention.appends && parts == 1 && cubes <= hardware.cores {
            // Each cube has a core to itself, and a whole recording to read.
            (hardware.units.min(512), octets, 64)
        } else if cubes <= 2 * hardware.cores {
            (256, octets, 32)
        } else {
            // More of these fit on a core at once.
            (128, octets, 32)
        };
        let lanes = lanes.min(hardware.plane);
        let key_words = cache.octets().div_ceil(lanes) * 2 * octet_words(cache.format);
        // A tile's queries take at most 8 KB of shared memory.
        let queries = if tiled { (256 / octets).clamp(1, 32) } else { 1 };
        let (splits, batch) = (units / (lanes * queries), (words / key_words).max(1));
        Attend { attention, fresh: None, settled: false, lanes, queries, splits, batch, parts }
    }
}
