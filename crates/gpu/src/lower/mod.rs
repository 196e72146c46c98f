//! Turns a program into kernel launches, for every call of one [`Shape`]. It knows a device only by its
//! [`Hardware`].

mod attention;
mod delta;
mod experts;
mod product;
mod shape;

use antiphon_graph::{
    CacheId, Index, NormKind, Plan, Precision, SpaceId, StateId,
    plan::{self, Affine, Step, TableId, VectorId, View, WeightId},
};

pub use self::shape::{Shape, bucket};
use self::{attention::Attending, experts::Routing};
use crate::{
    device::Binding,
    kernels::{
        Hardware, Kernel, Real, Strided,
        choose::{Choose, SETTING_RECORDS},
        cube::UNITS,
        group_norm::{self, GroupNorm},
        heads::Cache,
        rows::{Lookup, Map, Prepare},
        source::{Norm, Source},
        table::{RECORD_WORDS, tile_count},
    },
    storage::{Storage, float_format},
    table::{Section, Table},
};

/// A buffer that a launch names.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Resource {
    Scratch(usize),
    Cache(CacheId),
    Matrices(StateId),
    History(StateId),
    Weights(WeightId),
    Pool,
    Entries(TableId),
    Vector(VectorId),
    /// A constant with these contents.
    Words(Vec<u32>),
}

type Argument = Binding<Resource>;

pub struct Launch {
    pub kernel: Kernel,
    pub cubes: usize,
    /// It may start before the previous one ends.
    pub early: bool,
    /// In the order of the kernel's parameters.
    pub arguments: Vec<Argument>,
}

/// What the host does for the pool of experts.
pub enum Pause {
    /// It reads the routes back, and finds a slot for each of their experts.
    Claim { routes: View, group: usize },
    /// It uploads those that were missing, while the device runs the launches since the claim.
    Load,
}

/// Launches that need nothing from the host once they start.
#[derive(Default)]
pub struct Phase {
    /// These come first.
    pub pauses: Vec<Pause>,
    pub launches: Vec<Launch>,
    /// It writes the call's choices.
    pub chooses: bool,
}

pub struct Lowered {
    /// One, unless experts are pooled.
    pub phases: Vec<Phase>,
    pub table: Table,
    /// The words that each scratch buffer needs: the program's own, and then each [`Temporary`].
    pub scratch: Vec<usize>,
}

impl Lowered {
    pub fn launches(&self) -> impl Iterator<Item = &Launch> {
        self.phases.iter().flat_map(|phase| &phase.launches)
    }

    pub fn resources(&self) -> impl Iterator<Item = &Resource> {
        let arguments = self.launches().flat_map(|launch| &launch.arguments);
        arguments.filter_map(|argument| if let Binding::Buffer(resource) = argument { Some(resource) } else { None })
    }
}

/// The scratch buffers that lowering adds. The first three last for one step, and the others until the next router.
#[derive(Clone, Copy)]
enum Temporary {
    First,
    Second,
    Third,
    Groups,
    Order,
}

pub struct Model {
    pub plan: Plan,
    pub storage: Storage,
    pub precision: Precision,
}

impl Model {
    pub fn new(plan: Plan, precision: Precision) -> Self {
        Self { storage: Storage::new(&plan, precision), plan, precision }
    }

    pub fn cache(&self, id: CacheId) -> Cache {
        Cache { heads: self.plan.caches[id.0].heads, format: float_format(self.precision) }
    }

    pub fn lower(&self, shape: &Shape, hardware: Hardware, table_alignment: usize) -> Lowered {
        let program = &self.plan.programs[shape.program.0];
        let scratch = program.buffer_lens(|space| shape.rows(space)).collect();
        let lowered = Lowered { phases: vec![Phase::default()], table: Table::new(table_alignment), scratch };
        let mut lowering =
            Lowering { model: self, shape, hardware, lowered, written: Vec::new(), routing: Routing::default() };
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
    routing: Routing,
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
            Step::Attention { query, keys, ref spec, norms, gate, out } => {
                self.attention(&Attending { query, keys, spec, norms, gate, out });
            }
            Step::Delta { ref delta, state, out } => self.delta(delta, state, out),
            Step::Route { logits, group, out } => self.route(logits, group, out),
            Step::Mix { routed, routes, shared, gate, residual, out } => {
                self.mix([routed, routes, shared, gate], residual, out);
            }
            Step::Store { keys, values, cache } => self.replace(keys, values, cache),
            Step::Weights { query, cache, head, scale, out } => self.weights(query, cache, head, scale, out),
            Step::Choose { logits, ref suppressed } => self.choose(logits, suppressed),
        }
    }

    fn phase(&mut self) -> &mut Phase {
        self.lowered.phases.last_mut().expect("it starts with one")
    }

    fn launch(&mut self, kernel: Kernel, cubes: usize, arguments: Vec<Argument>) {
        self.phase().launches.push(Launch { kernel, cubes, early: true, arguments });
    }

    /// Holds back the last launch until the one before has ended. Cubes that start early crowd on to the cores that
    /// come free first, which costs a long kernel of few cubes far more than the overlap saves.
    fn start_late(&mut self) {
        self.phase().launches.last_mut().expect("something was launched").early = false;
    }

    fn pause(&mut self, pause: Pause) {
        if !self.phase().launches.is_empty() {
            self.lowered.phases.push(Phase::default());
        }
        self.phase().pauses.push(pause);
    }

    fn section(&mut self, section: Section, words: usize) -> Argument {
        Binding::Table(self.lowered.table.offset(section, words))
    }

    /// A section with a header, and `each` records for each segment.
    fn records(&mut self, section: Section, each: usize) -> Argument {
        self.section(section, (1 + each * self.shape.segments) * RECORD_WORDS)
    }

    fn spans(&mut self, view: View) -> Argument {
        self.records(Section::Spans(view.space), 1)
    }

    /// The number of a temporary buffer that has room for `words`.
    fn reserve(&mut self, which: Temporary, words: usize) -> usize {
        let (sizes, program) = (&mut self.lowered.scratch, &self.model.plan.programs[self.shape.program.0]);
        let buffer = program.buffer_count() + which as usize;
        sizes.resize(sizes.len().max(buffer + 1), 0);
        sizes[buffer] = sizes[buffer].max(words);
        buffer
    }

    fn temporary(&mut self, which: Temporary, words: usize) -> Argument {
        Binding::Buffer(Resource::Scratch(self.reserve(which, words)))
    }

    fn tiles(&self, space: SpaceId, tile_rows: usize) -> usize {
        tile_count(self.shape.rows(space), self.shape.segments, tile_rows)
    }

    fn lookup(&mut self, tables: &[(TableId, Index)], out: View) {
        for (at, &(table, index)) in tables.iter().enumerate() {
            let entries = self.model.storage.tables[table.0];
            let spec = Lookup { table: entries.packing, index, adds: at > 0 };
            let tokens = match index {
                Index::Token => self.section(Section::Tokens(out.space), self.shape.rows(out.space)),
                Index::Position => Binding::Unused,
            };
            let entries = Binding::Buffer(entries.tied.map_or(Resource::Entries(table), Resource::Weights));
            let arguments = vec![self.spans(out), tokens, entries.clone(), entries, scratch(out)];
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
        let (spans, moments) = (self.spans(out), self.temporary(Temporary::First, 2 * tiles));
        let [gain, shift] = affine(Some(learned));
        self.launch(Kernel::Moments(spec), tiles, vec![spans.clone(), scratch(input), moments.clone()]);
        self.launch(Kernel::GroupNorm(spec), tiles, vec![spans, scratch(input), moments, gain, shift, scratch(out)]);
    }

    fn choose(&mut self, logits: View, suppressed: &[u32]) {
        let (spec, segments) = (Choose { logits: strided(logits), width: logits.width }, self.shape.segments);
        let (needs, mask_words) = (self.shape.needs, logits.width.div_ceil(32));
        let settings = self.records(Section::Settings(logits.space), SETTING_RECORDS);
        let adjustments = self.section(Section::Adjustments, needs.adjustments * RECORD_WORDS);
        let masks = if needs.masked {
            self.section(Section::Masks(mask_words), segments * mask_words)
        } else {
            Binding::Unused
        };
        let surveyed = [
            self.temporary(Temporary::First, segments * spec.padded()),
            self.temporary(Temporary::Second, segments * 3 * spec.groups()),
        ];
        let candidates = self.temporary(Temporary::Third, segments * 2 * spec.padded());
        let inputs = [settings.clone(), adjustments, masks, words(spec.allowed(suppressed)), scratch(logits)];
        let cubes = segments * spec.surveys_per_segment(self.hardware);
        self.launch(Kernel::Survey(spec), cubes, [&inputs[..], &surveyed].concat());
        self.launch(
            Kernel::Choose(spec),
            segments,
            [&[settings][..], &surveyed, &[candidates, Binding::Choices]].concat(),
        );
        self.phase().chooses = true;
    }
}
