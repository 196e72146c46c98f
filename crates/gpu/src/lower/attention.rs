//! Chooses an attention's kernels and their sizes.

use antiphon_graph::{
    AttentionSpec, CacheId, CacheKind, Format, Keys, Rope,
    plan::{Affine, View},
};

use super::{Argument, Lowering, Resource, Temporary, optional, scratch, strided, vector, words};
use crate::{
    device::Binding,
    kernels::{
        Kernel, Real,
        attend::Attend,
        cube::UNITS,
        flash,
        heads::{Attention, Cache, Operand, Results, Rotation, Store, Weights},
        packed::octet_words,
    },
    storage::float_format,
    table::Section,
};

/// From this many rows in the average segment, queries are worth grouping into tiles.
const TILED_ROWS: usize = 8;

/// The most cubes that share one query's keys. A step over a growing cache may have four times as many.
const MAX_PARTS: usize = 16;

/// The rounds of keys that take a cube about as long as merging parts would.
const UNSHARED_ROUNDS: usize = 3;

/// The fewest keys that are worth a part of a tile of queries.
const FLASH_PART_KEYS: usize = 512;

/// The fields of an attention step.
pub(super) struct Attending<'a> {
    pub query: View,
    pub keys: Keys<View>,
    pub spec: &'a AttentionSpec,
    pub norms: Option<[Affine; 2]>,
    pub gate: Option<View>,
    pub out: View,
}

/// A cache, and where each segment's rows are in it.
#[derive(Clone)]
struct Place {
    layout: Cache,
    buffer: Argument,
    section: Argument,
}

fn operand(view: View, dim: usize, norm: Option<Affine>, rope: Option<&Rope>) -> Operand {
    let rope = rope.filter(|rope| !rope.frequencies.is_empty());
    let rotation = rope.map(|rope| Rotation { pairing: rope.pairing, pairs: rope.frequencies.len() });
    Operand { rows: strided(view), dim, norm: norm.map(|norm| Real::new(norm.epsilon)), rotation }
}

fn gain(norm: Option<Affine>) -> Argument {
    vector(norm.map(|norm| norm.weight))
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
    fn place(&mut self, id: CacheId, rows: View) -> Place {
        let (buffer, section) =
            (Binding::Buffer(Resource::Cache(id)), self.records(Section::Places(id, rows.space), 1));
        Place { layout: self.model.cache(id), buffer, section }
    }

    fn store(
        &mut self,
        [keys, values]: [View; 2],
        place: Place,
        norm: Option<Affine>,
        rope: Option<&Rope>,
        appends: bool,
    ) {
        let (cache, dim) = (place.layout, place.layout.heads.dim);
        let spec =
            Store { cache, keys: operand(keys, dim, norm, rope), values: operand(values, dim, None, None), appends };
        let arguments = vec![
            self.spans(keys),
            place.section,
            turns(dim, rope),
            gain(norm),
            scratch(keys),
            scratch(values),
            place.buffer,
        ];
        let units = self.shape.rows(keys.space) * cache.row_octets() / 2;
        self.launch(Kernel::Store(spec), units.div_ceil(UNITS), arguments);
    }

    pub(super) fn replace(&mut self, keys: View, values: View, cache: CacheId) {
        let place = self.place(cache, keys);
        self.store([keys, values], place, None, None, false);
        self.written.push(cache);
    }

    pub(super) fn weights(&mut self, query: View, cache: CacheId, head: usize, scale: f32, out: View) {
        let place = self.place(cache, out);
        let spec = Weights { cache: place.layout, query: strided(query), scale: Real::new(scale), width: out.width };
        let arguments =
            vec![self.spans(out), place.section, words(vec![head as u32]), scratch(query), place.buffer, scratch(out)];
        self.launch(Kernel::Weights(spec), self.shape.rows(out.space), arguments);
    }

    pub(super) fn attention(&mut self, &Attending { query, keys, spec, norms, gate, out }: &Attending) {
        let (rows, heads, rope) = (self.shape.rows(out.space), spec.heads, spec.rope.as_ref());
        let (dim, [query_norm, key_norm]) = (heads.dim, norms.map_or([None; 2], |norms| norms.map(Some)));
        let (place, settled) = match keys {
            Keys::Own(..) => {
                let layout = Cache { heads, format: float_format(self.model.precision) };
                let buffer = self.temporary(Temporary::First, rows * layout.row_words());
                (Place { layout, buffer, section: self.spans(out) }, false)
            }
            Keys::Appended(_, _, id) | Keys::Stored(id) => (self.place(id, out), !self.written.contains(&id)),
        };
        let appends = matches!(keys, Keys::Appended(..));
        if let Keys::Appended(_, _, id) = keys {
            self.written.push(id);
        }
        let fuses = appends && self.shape.has_one_row_each(out.space);
        let (fused, stored) = if fuses { (keys.fresh(), None) } else { (None, keys.fresh()) };
        if let Some((keys, values)) = stored {
            self.store([keys, values], place.clone(), key_norm, rope, appends);
        }

        let (cache, gates) = (place.layout, optional(gate));
        let mut attention = Attention {
            cache,
            query: operand(query, dim, query_norm, rope),
            scale: Real::new(spec.scale),
            reach: spec.reach,
            appends,
            results: Results { heads, gate: gate.map(strided), parts: 1 },
        };
        let spans = match spec.position {
            Some(position) => self.records(Section::Placed(out.space, position), 1),
            None => self.spans(out),
        };
        let mut arguments =
            vec![spans, place.section, turns(dim, rope), gain(query_norm), scratch(query), gates.clone()];
        let tiled = rows >= TILED_ROWS * self.shape.segments;
        let history = match keys {
            Keys::Appended(_, _, id) => match self.model.plan.caches[id.0].kind {
                CacheKind::Sliding(rows) | CacheKind::Frame(rows) => rows,
                _ => self.shape.needs.history.min(spec.reach.back.unwrap_or(usize::MAX)),
            },
            Keys::Own(..) | Keys::Stored(_) => 0,
        };
        let on_tensor_cores =
            tiled && self.hardware.tensor_cores && cache.format == Format::Bf16 && dim <= flash::MAX_DIM;
        let (kernel, tile_rows, results) = if on_tensor_cores {
            let wanted = history / FLASH_PART_KEYS;
            attention.results.parts = self.parts(rows.div_ceil(flash::TILE_ROWS) * heads.query, wanted.min(MAX_PARTS));
            (Kernel::Flash(attention), flash::TILE_ROWS, attention.results)
        } else {
            let wanted = match keys {
                Keys::Stored(_) if !tiled && self.shape.needs.long => MAX_PARTS,
                Keys::Appended(..) if !tiled => {
                    let alone = self.attend(attention, rows, tiled);
                    Some(history / (alone.splits * alone.batch)).filter(|&rounds| rounds > UNSHARED_ROUNDS).unwrap_or(1)
                }
                _ => 1,
            };
            attention.results.parts = self.parts(rows * heads.query, wanted);
            let fresh =
                fused.map(|(keys, values)| [operand(keys, dim, key_norm, rope), operand(values, dim, None, None)]);
            let mut spec =
                Attend { fresh, settled: settled && stored.is_none(), ..self.attend(attention, rows, tiled) };
            if appends {
                spec.batch = spec.batch.min(history.div_ceil(spec.splits).max(1));
            }
            arguments.push(gain(key_norm));
            arguments
                .extend(fused.map_or([Binding::Unused, Binding::Unused], |(keys, values)| [keys, values].map(scratch)));
            (Kernel::Attend(spec), spec.queries, attention.results)
        };

        let cubes = self.tiles(out.space, tile_rows) * heads.query * results.parts;
        let part_words = rows * heads.query * results.parts * results.pitch();
        let parts = (results.parts > 1).then(|| self.temporary(Temporary::Second, part_words));
        arguments.extend([place.buffer, parts.clone().unwrap_or(scratch(out))]);
        self.launch(kernel, cubes, arguments);
        if let Some(parts) = parts {
            let arguments = vec![self.spans(out), parts, gates, scratch(out)];
            self.launch(Kernel::Merge(results), self.cubes_for_values(out), arguments);
        }
    }

    /// Into how many parts to cut the keys of each of `cubes`, so that cores that would be idle share them out.
    fn parts(&self, cubes: usize, wanted: usize) -> usize {
        let idle = self.hardware.cores / cubes;
        if idle < 2 { 1 } else { 1 << wanted.clamp(1, (2 * idle).min(4 * MAX_PARTS)).ilog2() }
    }

    fn attend(&self, attention: Attention, rows: usize, tiled: bool) -> Attend {
        let (cache, hardware, parts) = (attention.cache, self.hardware, attention.results.parts);
        let (octets, cubes) = (cache.octets().next_power_of_two(), rows * cache.heads.query * parts);
        // Units, units in a team, and the words of keys and values that a unit holds.
        let (units, lanes, words) = if tiled {
            (256, (cache.octets() / 4).next_power_of_two(), 32)
        } else if !attention.appends && parts == 1 && cubes <= hardware.cores {
            // Each cube has a core to itself, and a whole recording to read.
            (hardware.units.min(512), octets, 64)
        } else if cubes <= 2 * hardware.cores {
            (256, octets, if octets >= 32 { 64 } else { 32 })
        } else {
            // More of these fit on a core at once.
            (128, octets, 32)
        };
        let lanes = lanes.min(hardware.plane);
        let key_words = cache.octets().div_ceil(lanes) * 2 * octet_words(cache.format);
        // A tile's queries take at most 8 KB of shared memory.
        let queries = if tiled { (256 / octets).clamp(1, 32) } else { 1 };
        let (splits, batch) = (units / (lanes * queries), (words / key_words).max(1));
        Attend { attention, fresh: None, settled: false, lanes, queries, splits, batch }
    }
}
