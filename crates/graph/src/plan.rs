//! A graph after fusion: what a fast backend runs.
//!
//! Each program is a list of steps over a few scratch buffers. A step never writes a buffer that it reads, and
//! its output is dense from the start of its buffer.

use antiphon_weights::{BLOCK, Coding, Tensor};

use crate::{
    Activation, AttentionSpec, CacheId, CacheSpec, Combine, Delta, DeltaSpec, Gather, Graph, History, HistoryId, Index,
    Keys, Matrix, NormKind, Pointwise, Precision, SpaceId, StateId, fuse,
};

/// An index into [`Plan::weights`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct WeightId(pub usize);

/// An index into [`Plan::vectors`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct VectorId(pub usize);

/// An index into [`Plan::tables`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct TableId(pub usize);

/// Some channels of a scratch buffer: row r is the `width` values from `r * stride + offset`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct View {
    /// Which of the program's buffers.
    pub buffer: usize,
    /// Whose rows it has.
    pub space: SpaceId,
    /// Values between rows.
    pub stride: usize,
    /// The first channel.
    pub offset: usize,
    /// Channels.
    pub width: usize,
}

/// The learned part of a normalisation.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Affine {
    /// A factor per channel.
    pub weight: VectorId,
    /// A term per channel.
    pub bias: Option<VectorId>,
    /// Added to the variance.
    pub epsilon: f32,
}

/// Rows as a step reads them: gathered into the space of the step's output, then normalised.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Source {
    /// The stored rows.
    pub view: View,
    /// How they become the output's rows, if the spaces differ.
    pub gather: Option<Gather>,
    /// Applied to each gathered row.
    pub norm: Option<(NormKind, Affine)>,
}

/// How a backend holds the values of a matrix.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Format {
    /// 32-bit floats.
    F32,
    /// bfloat16.
    Bf16,
    /// Codes in blocks of 32, with 16-bit scales and offsets.
    Blocks(Coding),
}

impl Format {
    /// The format of values that are `stored` in some coding, or as floats, in a model of the given precision.
    /// Rounding twice would only lose more, so what is already quantised stays as it is outside the exact path.
    pub fn of(stored: Option<Coding>, model: Precision) -> Self {
        match (model, stored) {
            (Precision::F32, _) => Self::F32,
            (_, Some(coding)) => Self::Blocks(coding),
            (Precision::Bf16, None) => Self::Bf16,
            (Precision::Int8, None) => Self::Blocks(Coding::Int8),
            (Precision::Int4, None) => Self::Blocks(Coding::Int4),
        }
    }

    /// The bytes of 32 values.
    pub const fn block_bytes(self) -> usize {
        match self {
            Self::F32 => 4 * BLOCK,
            Self::Bf16 => 2 * BLOCK,
            Self::Blocks(coding) => coding.bits() * BLOCK / 8 + 2 * (coding.scales() + coding.has_offset() as usize),
        }
    }
}

/// The matrix of a product.
#[derive(Debug, Clone, PartialEq)]
pub struct Weight {
    /// Its rows, expert by expert.
    pub matrix: Matrix,
    /// How many matrices of one shape it stacks: one, unless its products have [routes](Product::routes).
    pub experts: usize,
    /// The first half of each expert's rows are gates, and the second half the values that they multiply.
    pub gated: bool,
    /// It reads the program's input, such as a waveform, whose quiet detail rounding would bury.
    pub reads_input: bool,
    /// See [`crate::Module::sensitive`].
    pub sensitive: bool,
}

impl Weight {
    /// The format that it takes in a model of the given precision. If that is its [own](Matrix::coding) coding, a
    /// backend can take its blocks as they are.
    pub fn format(&self, model: Precision) -> Format {
        let precision = match model {
            _ if self.reads_input => Precision::F32,
            Precision::Int8 | Precision::Int4 if self.sensitive => Precision::Bf16,
            _ => model,
        };
        Format::of(self.matrix.coding(), precision)
    }

    /// The rows of each expert.
    pub fn outputs(&self) -> usize {
        self.matrix.rows() / self.experts
    }

    /// The matrix of one expert.
    pub fn expert(&self, expert: usize) -> Matrix {
        let rows = self.outputs();
        self.matrix.slice(expert * rows..(expert + 1) * rows)
    }

    /// The memory that one expert takes, before any padding of its rows.
    pub fn expert_bytes(&self, model: Precision) -> usize {
        self.outputs() * self.matrix.depth().div_ceil(BLOCK) * self.format(model).block_bytes()
    }
}

/// With y = source x matrix + bias + addend, the output is activation(y) + residual. For a [gated](Weight::gated)
/// weight it is activation(first half of y) * second half of y + residual.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Product {
    /// The activations.
    pub source: Source,
    /// The matrix.
    pub weight: WeightId,
    /// The result of a [`Step::Route`] that chose k experts: output row r takes the matrix of the expert that
    /// channel `r % k` of its row `r / k` names.
    pub routes: Option<View>,
    /// One term per row of the matrix.
    pub bias: Option<VectorId>,
    /// As wide as y, in the output's space.
    pub addend: Option<View>,
    /// Always present for a gated weight.
    pub activation: Option<Activation>,
    /// Added last.
    pub residual: Option<View>,
    /// Where the result goes.
    pub out: View,
}

/// One unit of work. The ops of the same names in [`crate::Module`] and [`crate::Value`] say more.
#[derive(Debug, Clone, PartialEq)]
#[allow(missing_docs, reason = "each variant describes its fields")]
pub enum Step {
    /// The sum of one row from each table.
    Lookup { tables: Vec<(TableId, Index)>, out: View },
    /// Writes out a source that no product absorbed. With neither gather nor norm it is a copy.
    Prepare { source: Source, out: View },
    /// A matrix product with its neighbours.
    Product(Product),
    /// Normalises each segment over all its rows and channels.
    GroupNorm { input: View, affine: Affine, out: View },
    /// An activation that no product absorbed.
    Activate { input: View, activation: Pointwise<VectorId>, out: View },
    /// Writes each segment's history and then its own rows, after any activation, and keeps the last as its history.
    History { input: View, activation: Option<Pointwise<VectorId>>, history: HistoryId, out: View },
    /// Output j is the bias plus the sum over taps t of `weight[t * outputs + j]` times channel `j % C` of that tap.
    /// The source is a window over C channels, without a norm.
    Depthwise { source: Source, weight: VectorId, bias: Option<VectorId>, out: View },
    /// The residual plus, for each channel c of `indices` that is in `0..rows`, that row from `first + c * rows`.
    Embed { indices: View, table: TableId, first: usize, rows: usize, residual: Option<View>, out: View },
    /// The weighted mean and deviation of each channel over a segment.
    Pool { input: View, scores: Option<View>, least_variance: f32, out: View },
    /// The index of each row's largest channel, as a float.
    Pick { input: View, out: View },
    /// A sum or product that no product absorbed.
    Combine { inputs: [View; 2], how: Combine, out: View },
    /// Norms each head of queries and keys, rotates, appends to the cache if there is one, attends, and multiplies
    /// by the sigmoid of the gate.
    Attention {
        query: View,
        keys: Keys<View>,
        spec: AttentionSpec,
        norms: Option<[Affine; 2]>,
        gate: Option<View>,
        out: View,
    },
    /// A gated DeltaNet.
    Delta { delta: Delta<View, VectorId>, state: StateId, out: View },
    /// Writes the numbers of each row's k likeliest experts, best first, as floats, and then their k weights. The
    /// routed products that follow, up to the next such step, use the weights of [group](Plan::expert_groups) `group`.
    Route { logits: View, group: usize, out: View },
    /// The weighted sum of each row's k `routed` rows, plus `shared` times the sigmoid of `gate`, plus `residual`.
    Mix { routed: View, routes: View, shared: View, gate: View, residual: Option<View>, out: View },
    /// Replaces the contents of a fixed cache.
    Store { keys: View, values: View, cache: CacheId },
    /// One head's probabilities over a fixed cache, and zeros from the cache's length up to the output's width.
    Weights { query: View, cache: CacheId, head: usize, scale: f32, out: View },
    /// Makes choice number `draw` of each segment, by its settings number `setting`, from one row of logits, which
    /// it leaves unchanged. If later steps read the token, it also goes to `out`, as a float.
    Choose { logits: View, suppressed: Vec<u32>, setting: usize, draw: usize, out: Option<View> },
}

impl Step {
    /// The view that it writes, if any.
    pub fn output(&self) -> Option<View> {
        match self {
            Self::Lookup { out, .. }
            | Self::Prepare { out, .. }
            | Self::Product(Product { out, .. })
            | Self::GroupNorm { out, .. }
            | Self::Activate { out, .. }
            | Self::Combine { out, .. }
            | Self::Attention { out, .. }
            | Self::Delta { out, .. }
            | Self::Route { out, .. }
            | Self::Mix { out, .. }
            | Self::History { out, .. }
            | Self::Depthwise { out, .. }
            | Self::Embed { out, .. }
            | Self::Pool { out, .. }
            | Self::Pick { out, .. }
            | Self::Weights { out, .. } => Some(*out),
            Self::Choose { out, .. } => *out,
            Self::Store { .. } => None,
        }
    }

    /// The views that it reads, and the one that it writes.
    pub(crate) fn views_mut(&mut self) -> (Vec<&mut View>, Option<&mut View>) {
        match self {
            Self::Lookup { out, .. } => (vec![], Some(out)),
            Self::Product(Product { source, routes, addend, residual, out, .. }) => {
                ([&mut source.view].into_iter().chain(routes).chain(addend).chain(residual).collect(), Some(out))
            }
            Self::Prepare { source: Source { view: input, .. }, out }
            | Self::Depthwise { source: Source { view: input, .. }, out, .. }
            | Self::History { input, out, .. }
            | Self::Pick { input, out }
            | Self::GroupNorm { input, out, .. }
            | Self::Activate { input, out, .. }
            | Self::Route { logits: input, out, .. }
            | Self::Weights { query: input, out, .. } => (vec![input], Some(out)),
            Self::Combine { inputs: [a, b], out, .. } => (vec![a, b], Some(out)),
            Self::Attention { query, keys, gate, out, .. } => {
                let fresh = match keys {
                    Keys::Own(k, v) | Keys::Appended(k, v, _) => vec![k, v],
                    Keys::Stored(_) => vec![],
                };
                (fresh.into_iter().chain([query]).chain(gate).collect(), Some(out))
            }
            Self::Delta { delta: Delta { mixed, gate, decay, strength, .. }, out, .. } => {
                (vec![mixed, gate, decay, strength], Some(out))
            }
            Self::Mix { routed, routes, shared, gate, residual, out } => {
                ([routed, routes, shared, gate].into_iter().chain(residual).collect(), Some(out))
            }
            Self::Store { keys, values, .. } => (vec![keys, values], None),
            Self::Embed { indices: input, residual: other, out, .. } | Self::Pool { input, scores: other, out, .. } => {
                ([input].into_iter().chain(other).collect(), Some(out))
            }
            Self::Choose { logits, out, .. } => (vec![logits], out.as_mut()),
        }
    }
}

/// A fused program.
#[derive(Debug, Clone)]
pub struct Program {
    /// As the model named it.
    pub name: String,
    /// Where the call's values go before the first step. A program that takes tokens has none.
    pub input: Option<View>,
    /// The work, in order, each with the module path of its main op.
    pub steps: Vec<(String, Step)>,
    /// The dense views that become [`crate::Outputs::values`].
    pub outputs: Vec<View>,
    /// Its [choices](crate::Outputs::choices) for each segment.
    pub draws: usize,
    /// The [settings](crate::Call::sampling) that they take for each segment.
    pub settings: usize,
    /// For each buffer, the space and width of everything that it holds in turn.
    pub(crate) buffers: Vec<Vec<(SpaceId, usize)>>,
}

impl Program {
    /// How many scratch buffers it uses.
    pub fn buffer_count(&self) -> usize {
        self.buffers.len()
    }

    /// How many values each scratch buffer must hold, given the rows of each space.
    pub fn buffer_lens<'a>(&'a self, rows: impl Fn(SpaceId) -> usize + 'a) -> impl Iterator<Item = usize> + 'a {
        self.buffers
            .iter()
            .map(move |shapes| shapes.iter().map(|&(space, width)| rows(space) * width).max().unwrap_or(0))
    }
}

/// A model's fused programs and the constants that they share, each listed once.
#[derive(Debug, Clone, Default)]
pub struct Plan {
    /// By [`crate::ProgramId`].
    pub programs: Vec<Program>,
    /// By [`CacheId`].
    pub caches: Vec<CacheSpec>,
    /// By [`StateId`].
    pub states: Vec<DeltaSpec>,
    /// By [`HistoryId`].
    pub histories: Vec<History>,
    /// How many row spaces there are.
    pub spaces: usize,
    pub(crate) rules: Vec<Option<(SpaceId, Gather)>>,
    /// The matrices of products.
    pub weights: Vec<Weight>,
    /// Biases and norm weights.
    pub vectors: Vec<Vec<f32>>,
    /// Embedding tables, as [rows, width].
    pub tables: Vec<Tensor>,
    /// For each router, the weights of its experts.
    pub expert_groups: Vec<Vec<WeightId>>,
    /// If set, a backend holds only this many of those experts at a time, by the rules of [`crate::ExpertSlots`].
    pub expert_slots: Option<usize>,
}

impl Plan {
    /// Fuses every program of `graph`.
    pub fn new(graph: &Graph) -> Self {
        let mut plan = Self {
            caches: graph.caches.clone(),
            states: graph.states.clone(),
            histories: graph.histories.clone(),
            spaces: graph.spaces.len(),
            rules: graph.spaces.clone(),
            ..Self::default()
        };
        for program in &graph.programs {
            let fused = fuse::fuse(graph, program, &mut plan);
            plan.programs.push(fused);
        }
        plan
    }

    /// The parent of a derived space, and how its rows are made.
    pub fn rule(&self, space: SpaceId) -> Option<(SpaceId, Gather)> {
        self.rules[space.0]
    }

    /// The most experts that a router sends one row to: the fewest [slots](Self::expert_slots) that can work.
    pub fn experts_per_row(&self) -> usize {
        let steps = self.programs.iter().flat_map(|program| &program.steps);
        steps.map(|(_, step)| if let Step::Route { out, .. } = step { out.width / 2 } else { 0 }).max().unwrap_or(0)
    }

    /// The most rows in a call, so that the experts that they need of a layer always fit in the slots together.
    pub fn most_rows(&self) -> usize {
        let is_tight =
            |&slots: &usize| self.expert_groups.iter().flatten().any(|id| self.weights[id.0].experts > slots);
        self.expert_slots.filter(is_tight).map_or(usize::MAX, |slots| slots / self.experts_per_row())
    }
}
