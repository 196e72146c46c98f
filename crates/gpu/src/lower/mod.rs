//! Turns a program into kernel launches, for every call of one [`Shape`]. It knows a device only by its
//! [`Hardware`].

mod attention;
mod product;

use antiphon_graph::{
    CacheId, CacheSpec, Index, NormKind, Plan, Precision, ProgramId, SpaceId,
    plan::{self, Affine, Program, Step, TableId, VectorId, View, WeightId},
};

use crate::{
    constants::{float_format, table_format},
    device::Binding,
    kernels::{
        Hardware, Kernel, Real, Strided,
        choose::Choose,
        cube::UNITS,
        group_norm::{self, GroupNorm},
        heads::Cache,
        rows::{Lookup, Map, Prepare},
        source::{Norm, Source},
        table::{RECORD_WORDS, tile_count},
    },
    table::{Batch, Section, Table},
};

/// Rounds up by at most a quarter, to one of a few sizes.
pub fn bucket(count: usize) -> usize {
    count.next_multiple_of(1 << count.max(4).ilog2().saturating_sub(2))
}

/// More keys than one cube reads in a single round.
const LONG_CACHE: usize = 512;

/// The calls that can share launches.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Shape {
    pub program: ProgramId,
    /// At most this many.
    pub segments: usize,
    /// For each space, at most this many rows, or `None` if every segment has exactly one.
    rows: Vec<Option<usize>>,
    /// A slot has more than [`LONG_CACHE`] rows in some cache.
    long: bool,
}

impl Shape {
    pub fn of(batch: &Batch, model: &Model) -> Self {
        let rows = (0..model.spaces).map(|space| Self::rows_of(batch, space)).collect();
        Self {
            program: batch.call.program,
            segments: Self::segments_of(batch),
            rows,
            long: Self::is_long(batch, model),
        }
    }

    /// The same as comparing with [`of`](Self::of), without allocating.
    pub fn covers(&self, batch: &Batch, model: &Model) -> bool {
        (self.program, self.segments) == (batch.call.program, Self::segments_of(batch))
            && self.rows.iter().enumerate().all(|(space, &rows)| rows == Self::rows_of(batch, space))
            && self.long == Self::is_long(batch, model)
    }

    fn is_long(batch: &Batch, model: &Model) -> bool {
        (0..model.caches.len()).any(|cache| batch.longest(CacheId(cache)) > LONG_CACHE)
    }

    /// Coarse, so that a shrinking batch passes through few shapes.
    fn segments_of(batch: &Batch) -> usize {
        batch.segments.len().next_power_of_two()
    }

    fn rows_of(batch: &Batch, space: usize) -> Option<usize> {
        let rows = batch.rows(SpaceId(space)).len();
        (rows != batch.segments.len()).then(|| bucket(rows))
    }

    fn rows(&self, space: SpaceId) -> usize {
        self.rows[space.0].unwrap_or(self.segments)
    }
}

/// A buffer that a launch names.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Resource {
    Scratch(usize),
    Cache(CacheId),
    Weights(WeightId),
    Scales(WeightId),
    Entries(TableId),
    Vector(VectorId),
    /// A constant with these contents.
    Words(Vec<u32>),
}

type Argument = Binding<Resource>;

pub struct Launch {
    pub kernel: Kernel,
    pub cubes: usize,
    /// In the order of the kernel's parameters.
    pub arguments: Vec<Argument>,
}

pub struct Lowered {
    pub launches: Vec<Launch>,
    pub table: Table,
    /// The words that each scratch buffer needs: the program's own, and last a temporary for use within a step.
    pub scratch: Vec<usize>,
}

/// What lowering needs of a model. It keeps no handle on the checkpoint.
pub struct Model {
    pub programs: Vec<Program>,
    spaces: usize,
    caches: Vec<CacheSpec>,
    precision: Precision,
    /// The format of each weight, and whether it is gated.
    weights: Vec<(Precision, bool)>,
    /// The format of each table.
    tables: Vec<Precision>,
}

impl Model {
    pub fn new(plan: &Plan, precision: Precision) -> Self {
        let weights = plan.weights.iter().map(|weight| (weight.precision(precision), weight.gated)).collect();
        let tables = (0..plan.tables.len()).map(|id| table_format(plan, TableId(id), precision)).collect();
        Self {
            programs: plan.programs.clone(),
            spaces: plan.spaces,
            caches: plan.caches.clone(),
            precision,
            weights,
            tables,
        }
    }

    pub fn cache(&self, id: CacheId) -> Cache {
        Cache { heads: self.caches[id.0].heads, format: float_format(self.precision) }
    }

    pub fn lower(&self, shape: &Shape, hardware: Hardware, table_alignment: usize) -> Lowered {
        let program = &self.programs[shape.program.0];
        let scratch = program.buffer_lens(|space| shape.rows(space)).chain([0]).collect();
        let lowered = Lowered { launches: Vec::new(), table: Table::new(table_alignment), scratch };
        let mut lowering = Lowering { model: self, shape, hardware, lowered, written: Vec::new() };
        program.steps.iter().for_each(|(_, step)| lowering.step(step));
        lowering.lowered
    }
}

struct Lowering<'a> {
    model: &'a Model,
    shape: &'a Shape,
    hardware: Hardware,
    lowered: Lowered,
    /// The caches that the launches so far write.
    written: Vec<CacheId>,
}

fn scratch(view: View) -> Argument {
    Binding::Buffer(Resource::Scratch(view.buffer))
}

fn vector(id: Option<VectorId>) -> Argument {
    id.map_or(Binding::Unused, |id| Binding::Buffer(Resource::Vector(id)))
}

fn words(words: Vec<u32>) -> Argument {
    Binding::Buffer(Resource::Words(words))
}

/// The gain and shift of a norm.
fn affine(affine: Option<Affine>) -> [Argument; 2] {
    [vector(affine.map(|affine| affine.weight)), vector(affine.and_then(|affine| affine.bias))]
}

fn strided(view: View) -> Strided {
    Strided { stride: view.stride, offset: view.offset }
}

fn source(source: &plan::Source) -> Source {
    let norm = source.norm.map(|(kind, affine)| Norm {
        centred: kind == NormKind::Layer,
        shifted: affine.bias.is_some(),
        epsilon: Real::new(affine.epsilon),
    });
    Source { rows: strided(source.view), width: source.view.width, gather: source.gather, norm }
}

impl Lowering<'_> {
    fn step(&mut self, step: &Step) {
        match *step {
            Step::Lookup { ref tables, out } => self.lookup(tables, out),
            Step::Prepare { ref source, out } => self.prepare(source, false, out),
            Step::Product(ref product) => self.product(product),
            Step::GroupNorm { input, affine, out } => self.group_norm(input, affine, out),
            Step::Activate { input, activation, out } => {
                let spec = Map { width: out.width, first: strided(input), activation: Some(activation), second: None };
                self.map(spec, [scratch(input), Binding::Unused], out);
            }
            Step::Combine { inputs: [first, second], how, out } => {
                let operand = Some((strided(second), how));
                let spec = Map { width: out.width, first: strided(first), activation: None, second: operand };
                self.map(spec, [scratch(first), scratch(second)], out);
            }
            Step::Attention { query, keys, ref spec, out } => self.attention(query, keys, spec, out),
            Step::Store { keys, values, cache } => self.replace(keys, values, cache),
            Step::Weights { query, cache, head, scale, out } => self.weights(query, cache, head, scale, out),
            Step::Choose { logits, ref suppressed } => {
                let spec = Choose { logits: strided(logits), width: logits.width, units: self.hardware.units };
                let arguments = vec![
                    self.section(Section::Bans),
                    words(spec.allowed(suppressed)),
                    scratch(logits),
                    Binding::Choices,
                ];
                self.launch(Kernel::Choose(spec), self.shape.segments, arguments);
            }
        }
    }

    fn launch(&mut self, kernel: Kernel, cubes: usize, arguments: Vec<Argument>) {
        self.lowered.launches.push(Launch { kernel, cubes, arguments });
    }

    fn section(&mut self, section: Section) -> Argument {
        let words = match section {
            Section::Tokens(space) => self.shape.rows(space),
            _ => (1 + self.shape.segments) * RECORD_WORDS,
        };
        Binding::Table(self.lowered.table.offset(section, words))
    }

    fn spans(&mut self, view: View) -> Argument {
        self.section(Section::Spans(view.space))
    }

    /// The temporary buffer, as dense rows of `width` in `space`.
    fn temporary(&mut self, space: SpaceId, rows: usize, width: usize) -> View {
        let buffer = self.lowered.scratch.len() - 1;
        self.lowered.scratch[buffer] = self.lowered.scratch[buffer].max(rows * width);
        View { buffer, space, stride: width, offset: 0, width }
    }

    fn tiles(&self, space: SpaceId, tile_rows: usize) -> usize {
        tile_count(self.shape.rows(space), self.shape.segments, tile_rows)
    }

    fn lookup(&mut self, tables: &[(TableId, Index)], out: View) {
        for (at, &(table, index)) in tables.iter().enumerate() {
            let spec = Lookup { width: out.width, format: self.model.tables[table.0], index, adds: at > 0 };
            let tokens = if index == Index::Token { self.section(Section::Tokens(out.space)) } else { Binding::Unused };
            let arguments = vec![self.spans(out), tokens, Binding::Buffer(Resource::Entries(table)), scratch(out)];
            self.launch(Kernel::Lookup(spec), self.shape.rows(out.space), arguments);
        }
    }

    fn prepare(&mut self, from: &plan::Source, narrow: bool, out: View) {
        let [gain, shift] = affine(from.norm.map(|(_, affine)| affine));
        let arguments = vec![self.spans(out), self.spans(from.view), scratch(from.view), gain, shift, scratch(out)];
        let cubes = (self.shape.rows(out.space) * self.hardware.plane).div_ceil(UNITS);
        self.launch(Kernel::Prepare(Prepare { source: source(from), narrow }), cubes, arguments);
    }

    fn map(&mut self, spec: Map, [first, second]: [Argument; 2], out: View) {
        let arguments = vec![self.spans(out), first, second, scratch(out)];
        self.launch(Kernel::Map(spec), (self.shape.rows(out.space) * out.width).div_ceil(UNITS), arguments);
    }

    fn group_norm(&mut self, input: View, learned: Affine, out: View) {
        let (shifted, epsilon) = (learned.bias.is_some(), Real::new(learned.epsilon));
        let spec = GroupNorm { rows: strided(input), width: input.width, shifted, epsilon };
        let tiles = self.tiles(out.space, group_norm::TILE_ROWS);
        let (spans, moments, [gain, shift]) =
            (self.spans(out), self.temporary(out.space, tiles, 2), affine(Some(learned)));
        self.launch(Kernel::Moments(spec), tiles, vec![spans.clone(), scratch(input), scratch(moments)]);
        let arguments = vec![spans, scratch(input), scratch(moments), gain, shift, scratch(out)];
        self.launch(Kernel::GroupNorm(spec), tiles, arguments);
    }
}
