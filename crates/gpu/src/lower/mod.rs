//! Turns a program into kernel launches, for every call of one [`Shape`]. It knows a device only by its
//! [`Hardware`].

mod attention;
mod delta;
mod experts;
mod product;
mod shape;
mod stream;
mod tokens;

use antiphon_graph::{
    CacheId, Combine, HistoryId, NormKind, Plan, Pointwise, Precision, SpaceId, StateId,
    plan::{self, Affine, Step, TableId, VectorId, View, WeightId},
};

pub use self::shape::{Shape, bucket};
use self::{attention::Attending, experts::Routing};
use crate::{
    device::Binding,
    kernels::{
        Hardware, Kernel, Real, Strided,
        cube::UNITS,
        delta::Sizes,
        group_norm::{self, GroupNorm},
        heads::Cache,
        math::Shaping,
        rows::{Map, Prepare},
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
    /// One of [`Model::states`].
    State(usize),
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
    /// The numbers of the choices that it makes for each segment.
    pub draws: Vec<usize>,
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

    /// The words that a slot has in each buffer of recurrent state: two for each DeltaNet, then one for each history.
    pub fn states(&self) -> impl Iterator<Item = usize> {
        let histories = self.plan.histories.iter().map(|history| history.rows * history.width);
        self.plan.states.iter().flat_map(|&spec| Sizes(spec).state()).chain(histories)
    }

    /// The matrices and the history of a DeltaNet, among the [`states`](Self::states).
    fn delta_states(id: StateId) -> [usize; 2] {
        [2 * id.0, 2 * id.0 + 1]
    }

    fn history(&self, id: HistoryId) -> usize {
        2 * self.plan.states.len() + id.0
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

fn optional(view: Option<View>) -> Argument {
    view.map_or(Binding::Unused, scratch)
}

/// With the kernel's `frequency` and `gain`.
fn shaping(function: Option<Pointwise<VectorId>>) -> (Shaping, [Argument; 2]) {
    let (activation, snake) = match function {
        Some(Pointwise::Plain(activation)) => (Some(activation), [None; 2]),
        Some(Pointwise::Snake { frequency, gain }) => (None, [Some(frequency), Some(gain)]),
        None => (None, [None; 2]),
    };
    (Shaping { activation, snake: snake[0].is_some() }, snake.map(vector))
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
            Step::Activate { input, activation, out } => self.map(input, Some(activation), None, out),
            Step::Combine { inputs: [first, second], how, out } => self.map(first, None, Some((second, how)), out),
            Step::History { input, activation, history, out } => self.history(input, activation, history, out),
            Step::Depthwise { ref source, weight, bias, out } => self.depthwise(source, weight, bias, out),
            Step::Pool { input, scores, least_variance, out } => self.pool(input, scores, least_variance, out),
            Step::Embed { indices, table, first, rows, residual, out } => {
                self.embed(indices, table, first, rows, residual, out);
            }
            Step::Pick { input, out } => self.pick(input, out),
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
            Step::Choose { logits, ref suppressed, setting, draw, out } => {
                self.choose(logits, suppressed, setting, draw, out)
            }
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

    /// The cubes that give each value of `view` a unit.
    fn cubes_for_values(&self, view: View) -> usize {
        (self.shape.rows(view.space) * view.width).div_ceil(UNITS)
    }

    fn tiles(&self, space: SpaceId, tile_rows: usize) -> usize {
        tile_count(self.shape.rows(space), self.shape.segments, tile_rows)
    }

    fn prepare(&mut self, from: &plan::Source, narrow: bool, out: View) {
        let [gain, shift] = affine(from.norm.map(|(_, affine)| affine));
        let arguments = vec![self.spans(out), self.spans(from.view), scratch(from.view), gain, shift, scratch(out)];
        let cubes = (self.shape.rows(out.space) * self.hardware.plane).div_ceil(UNITS);
        self.launch(Kernel::Prepare(Prepare { source: source(from), narrow }), cubes, arguments);
    }

    fn map(&mut self, first: View, function: Option<Pointwise<VectorId>>, second: Option<(View, Combine)>, out: View) {
        let ((shaping, [frequency, gain]), other) = (shaping(function), optional(second.map(|(view, _)| view)));
        let second = second.map(|(view, how)| (strided(view), how));
        let spec = Map { width: out.width, first: strided(first), shaping, second };
        let arguments = vec![self.spans(out), scratch(first), frequency, gain, other, scratch(out)];
        self.launch(Kernel::Map(spec), self.cubes_for_values(out), arguments);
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
}
