//! A graph after fusion: what a fast backend runs.
//!
//! Each program is a list of steps over a few scratch buffers. A step never writes a buffer that it reads, and
//! its output is dense from the start of its buffer.

use antiphon_weights::Tensor;

use crate::{
    Activation, AttentionSpec, CacheId, CacheSpec, Combine, Gather, Graph, Index, Keys, Matrix, NormKind, Precision,
    SpaceId, fuse,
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

/// The matrix of a product.
#[derive(Debug, Clone, PartialEq)]
pub struct Weight {
    /// Its rows.
    pub matrix: Matrix,
    /// The first half of the rows are gates, and the second half the values that they multiply.
    pub gated: bool,
    /// It reads the program's input, such as a waveform, whose quiet detail rounding would bury.
    pub reads_input: bool,
    /// See [`crate::Module::sensitive`].
    pub sensitive: bool,
}

impl Weight {
    /// The format that this weight and its activations take in a model of the given precision.
    pub fn precision(&self, model: Precision) -> Precision {
        match model {
            _ if self.reads_input => Precision::F32,
            Precision::Int8 | Precision::Int4 if self.sensitive => Precision::Bf16,
            _ => model,
        }
    }
}

/// With y = source x matrix + bias, the output is activation(y) + residual. For a [gated](Weight::gated) weight it
/// is activation(first half of y) * second half of y + residual.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Product {
    /// The activations.
    pub source: Source,
    /// The matrix.
    pub weight: WeightId,
    /// One term per row of the matrix.
    pub bias: Option<VectorId>,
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
    Activate { input: View, activation: Activation, out: View },
    /// A sum or product that no product absorbed.
    Combine { inputs: [View; 2], how: Combine, out: View },
    /// Rotates, appends to the cache if there is one, and attends.
    Attention { query: View, keys: Keys<View>, spec: AttentionSpec, out: View },
    /// Replaces the contents of a fixed cache.
    Store { keys: View, values: View, cache: CacheId },
    /// One head's probabilities over a fixed cache, and zeros from the cache's length up to the output's width.
    Weights { query: View, cache: CacheId, head: usize, scale: f32, out: View },
    /// Writes the call's choices from one row of logits per segment, which it leaves unchanged.
    Choose { logits: View, suppressed: Vec<u32> },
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
            | Self::Weights { out, .. } => Some(*out),
            Self::Store { .. } | Self::Choose { .. } => None,
        }
    }

    /// The views that it reads, and the one that it writes.
    pub(crate) fn views_mut(&mut self) -> (Vec<&mut View>, Option<&mut View>) {
        match self {
            Self::Lookup { out, .. } => (vec![], Some(out)),
            Self::Product(Product { source, residual, out, .. }) => {
                ([&mut source.view].into_iter().chain(residual).collect(), Some(out))
            }
            Self::Prepare { source: Source { view: input, .. }, out }
            | Self::GroupNorm { input, out, .. }
            | Self::Activate { input, out, .. }
            | Self::Attention { query: input, keys: Keys::Stored(_), out, .. }
            | Self::Weights { query: input, out, .. } => (vec![input], Some(out)),
            Self::Combine { inputs: [a, b], out, .. } => (vec![a, b], Some(out)),
            Self::Attention { query, keys: Keys::Own(k, v) | Keys::Appended(k, v, _), out, .. } => {
                (vec![query, k, v], Some(out))
            }
            Self::Store { keys, values, .. } => (vec![keys, values], None),
            Self::Choose { logits, .. } => (vec![logits], None),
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
    /// How many row spaces there are.
    pub spaces: usize,
    /// The matrices of products.
    pub weights: Vec<Weight>,
    /// Biases and norm weights.
    pub vectors: Vec<Vec<f32>>,
    /// Embedding tables, as [rows, width].
    pub tables: Vec<Tensor>,
}

impl Plan {
    /// Fuses every program of `graph`.
    pub fn new(graph: &Graph) -> Self {
        let mut plan = Self { caches: graph.caches.clone(), spaces: graph.spaces.len(), ..Self::default() };
        for program in &graph.programs {
            let fused = fuse::fuse(graph, program, &mut plan);
            plan.programs.push(fused);
        }
        plan
    }
}
