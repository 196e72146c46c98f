//! The ops and their parameters, as plain data.

use std::ops::Range;

use antiphon_weights::Tensor;

use crate::{Delta, DeltaSpec, Matrix, StateId};

/// A row space: values in the same space have the same rows for each segment.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct SpaceId(pub usize);

/// A key/value cache, of which every slot has its own copy.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct CacheId(pub usize);

/// One runnable part of a graph.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ProgramId(pub usize);

pub(crate) type NodeId = usize;

/// A function applied to each value.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Activation {
    /// The exact form, x (1 + erf(x / sqrt 2)) / 2.
    Gelu,
    /// x sigmoid(x).
    Silu,
    /// The hyperbolic tangent.
    Tanh,
    /// x above zero, and exp(x) - 1 below.
    Elu,
    /// The larger of x and zero.
    Relu,
    /// 1 / (1 + exp(-x)).
    Sigmoid,
}

/// A function applied to each value, which may have weights `W` for each channel.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Pointwise<W> {
    /// One without weights.
    Plain(Activation),
    /// x + gain sin²(frequency x).
    Snake {
        /// In radians.
        frequency: W,
        /// The height of the ripple.
        gain: W,
    },
}

/// A convolution's memory of earlier rows, of which every slot has its own copy and one snapshot.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct HistoryId(pub usize);

/// The rows that a stream is taken to have had before its first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Past {
    /// Zeros.
    Silent,
    /// Copies of its first row.
    Held,
}

/// A declared history. Like all recurrent state, it starts afresh at position 0 and otherwise goes on from its end.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct History {
    /// How many rows it keeps.
    pub rows: usize,
    /// Their channels.
    pub width: usize,
    /// What it holds at first.
    pub past: Past,
}

/// How two values of one shape become one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Combine {
    /// Their sum.
    Add,
    /// Their product, value by value.
    Mul,
}

/// How a row is normalised.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum NormKind {
    /// Remove the mean, then divide by the root mean square.
    Layer,
    /// Divide by the root mean square.
    Rms,
}

/// The rows under a convolution: output row r covers input rows from `r * stride - padding`, and rows outside the
/// segment are zero.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Window {
    /// Input rows per output row.
    pub taps: usize,
    /// Input rows between the starts of two output rows.
    pub stride: usize,
    /// Rows of zeros at each end.
    pub padding: usize,
    /// Input rows from one tap to the next.
    pub dilation: usize,
}

impl Window {
    /// Neighbouring rows, without padding.
    pub const fn new(taps: usize, stride: usize) -> Self {
        Self { taps, stride, padding: 0, dilation: 1 }
    }

    /// Input rows from the first tap to the last.
    pub const fn span(self) -> usize {
        (self.taps - 1) * self.dilation + 1
    }

    /// The output rows for `len` input rows.
    pub fn rows(self, len: usize) -> usize {
        (len + 2 * self.padding).checked_sub(self.span()).map_or(0, |room| room / self.stride + 1)
    }
}

/// How the rows of a derived space are made from those of its parent, within each segment.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Gather {
    /// Neighbouring rows side by side, earliest first.
    Window(Window),
    /// Only the last row.
    Last,
    /// Each row this many times over, once for each expert that it is routed to.
    Repeat(usize),
    /// The segment between mirror images of this many of its rows, each leaving out the row at the edge.
    Mirror(usize),
    /// The segment after this many rows of [`History`]. No [source](crate::plan::Source) gathers this way.
    Prefix(usize),
    /// Each row cut into this many rows. That moves no value, so no source gathers this way either.
    Unfold(usize),
    /// The segment's only row, for each row that it has in another space. No space is made this way.
    Broadcast,
}

/// What selects a row of a table.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Index {
    /// The call's token for this row.
    Token,
    /// This row's position in its stream.
    Position,
}

/// The head layout of an attention. Query head h reads key/value head `h / (query / key_value)`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Heads {
    /// Query heads.
    pub query: usize,
    /// Key/value heads.
    pub key_value: usize,
    /// Channels per head.
    pub dim: usize,
}

impl Heads {
    /// The key/value head that query head `head` reads.
    pub fn shared(self, head: usize) -> usize {
        head / (self.query / self.key_value)
    }
}

/// Which two channels of a head rotate together.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Pairing {
    /// 2i and 2i + 1.
    Adjacent,
    /// i and i + the number of frequencies.
    Halves,
}

/// Rotary position embedding: pair i turns by `position * frequencies[i]`, multiplied in f32. Channels beyond the
/// pairs stay as they are.
#[derive(Debug, Clone, PartialEq)]
pub struct Rope {
    /// Which channels form pair i.
    pub pairing: Pairing,
    /// Radians per position.
    pub frequencies: Vec<f32>,
}

impl Rope {
    /// The usual geometric series from 1 towards 1 / `theta`, over the first `dims` channels.
    pub fn new(pairing: Pairing, dims: usize, theta: f32) -> Self {
        Self { pairing, frequencies: (0..dims).step_by(2).map(|i| 1.0 / theta.powf(i as f32 / dims as f32)).collect() }
    }

    /// The two channels of pair `i`.
    pub fn pair(&self, i: usize) -> (usize, usize) {
        match self.pairing {
            Pairing::Adjacent => (2 * i, 2 * i + 1),
            Pairing::Halves => (i, i + self.frequencies.len()),
        }
    }
}

/// How many positions before and after its own a query sees. `None` is no limit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Reach {
    /// Earlier positions.
    pub back: Option<usize>,
    /// Later positions.
    pub ahead: Option<usize>,
}

impl Reach {
    /// Every key.
    pub const ALL: Self = Self { back: None, ahead: None };
    /// No later key.
    pub const CAUSAL: Self = Self { back: None, ahead: Some(0) };

    /// The keys, out of `count`, that a query level with key `at` sees.
    pub fn keys(self, at: usize, count: usize) -> Range<usize> {
        self.back.map_or(0, |back| at.saturating_sub(back))..self.ahead.map_or(count, |ahead| count.min(at + ahead + 1))
    }
}

/// The settings of an attention.
#[derive(Debug, Clone, PartialEq)]
pub struct AttentionSpec {
    /// The head layout.
    pub heads: Heads,
    /// The factor on each score.
    pub scale: f32,
    /// Applied to queries and new keys.
    pub rope: Option<Rope>,
    /// The mask.
    pub reach: Reach,
    /// Keeps its keys, values and probabilities out of integer formats.
    pub sensitive: bool,
    /// With a [frame](CacheKind::Frame) cache, the position of each segment's one row, whatever its stream's is.
    pub position: Option<usize>,
}

impl AttentionSpec {
    /// Unmasked attention without positions, scaled by 1 / sqrt(dim).
    pub fn new(heads: Heads) -> Self {
        Self {
            heads,
            scale: (heads.dim as f32).sqrt().recip(),
            rope: None,
            reach: Reach::ALL,
            sensitive: false,
            position: None,
        }
    }
}

/// Where an attention finds its keys and values.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Keys<V> {
    /// The segment's own rows: keys, then values.
    Own(V, V),
    /// A cache of any kind but fixed, after the segment's keys (rotated) and values are written to it at
    /// the segment's position.
    Appended(V, V, CacheId),
    /// All of a [fixed](CacheKind::Fixed) cache that an earlier call stored. No rotation or mask applies.
    Stored(CacheId),
}

impl<V> Keys<V> {
    /// The same source, with its keys and values converted.
    pub fn map<W>(self, mut convert: impl FnMut(V) -> W) -> Keys<W> {
        match self {
            Self::Own(k, v) => Keys::Own(convert(k), convert(v)),
            Self::Appended(k, v, cache) => Keys::Appended(convert(k), convert(v), cache),
            Self::Stored(cache) => Keys::Stored(cache),
        }
    }

    /// The keys and values that this call supplies.
    pub fn fresh(self) -> Option<(V, V)> {
        match self {
            Self::Own(k, v) | Self::Appended(k, v, _) => Some((k, v)),
            Self::Stored(_) => None,
        }
    }
}

/// How a cache is written.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum CacheKind {
    /// Row by row, by its attention. Writing at an earlier position discards what followed.
    Growing,
    /// All at once, replacing what was there, as for cross-attention.
    Fixed,
    /// Like a growing one, for an attention that [reaches](Reach::back) this many rows back. It cannot be rewound,
    /// and holds only the rows from [`first_kept`](Self::first_kept).
    Sliding(usize),
    /// Up to this many rows, written one at a time at [fixed positions](AttentionSpec::position), and often
    /// several times in one program: the steps of a depth decoder within a frame of audio.
    Frame(usize),
}

impl CacheKind {
    /// The first row that a segment at `position` needs kept. It moves seldom, by a multiple of 32 rows, and
    /// by at least as many as then have to be moved.
    pub fn first_kept(self, position: usize) -> usize {
        let Self::Sliding(back) = self else { return 0 };
        let step = (2 * back + 1).next_multiple_of(32);
        position.saturating_sub(back) / step * step
    }
}

/// A declared key/value cache.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct CacheSpec {
    /// How it is written.
    pub kind: CacheKind,
    /// The layout of the attention that reads it.
    pub heads: Heads,
}

/// The learned part of a normalisation.
#[derive(Debug, Clone)]
pub struct Affine {
    /// A factor per channel.
    pub weight: Tensor,
    /// A term per channel.
    pub bias: Option<Tensor>,
    /// Added to the variance.
    pub epsilon: f32,
}

#[derive(Debug, Clone)]
pub(crate) struct Linear {
    /// One, or one for each expert.
    pub matrices: Vec<Matrix>,
    pub bias: Option<Tensor>,
    /// Names the matrix of each row.
    pub routes: Option<NodeId>,
}

#[derive(Debug, Clone)]
pub(crate) enum Op {
    Input,
    /// The call's tokens: it has rows but no channels.
    Tokens,
    /// The sum of one row from each table, for each row of the first operand.
    Lookup(NodeId, Vec<(Tensor, Index)>),
    Gather(NodeId, Gather),
    Slice(NodeId, usize),
    Norm(NodeId, NormKind, Affine),
    /// Statistics over all rows and channels of a segment.
    GroupNorm(NodeId, Affine),
    Linear(NodeId, Linear),
    /// With the taps side by side in its operand, and the weights as [taps, outputs].
    Depthwise(NodeId, Tensor, Option<Tensor>),
    /// With the number that the rows of each segment must be a multiple of.
    History(NodeId, HistoryId, usize),
    Embed {
        indices: NodeId,
        table: Tensor,
        first: usize,
        rows: usize,
    },
    /// The mean and the deviation of each channel, with the least variance.
    Pool(NodeId, Option<NodeId>, f32),
    Pick(NodeId),
    Activate(NodeId, Pointwise<Tensor>),
    Combine(NodeId, NodeId, Combine),
    Attention {
        query: NodeId,
        keys: Keys<NodeId>,
        spec: AttentionSpec,
        norms: Option<[Affine; 2]>,
        gate: Option<NodeId>,
        /// The attention that wrote the previous position of its frame cache, if this program holds that.
        after: Option<NodeId>,
    },
    Delta(Delta<NodeId, Tensor>, StateId),
    /// The numbers of the chosen experts, then their weights.
    Route(NodeId),
    Mix {
        routed: NodeId,
        routes: NodeId,
        shared: NodeId,
        gate: NodeId,
    },
    Store(NodeId, NodeId, CacheId),
    Weights {
        query: NodeId,
        cache: CacheId,
        head: usize,
        scale: f32,
    },
    /// With the suppressed tokens, and the number of its settings.
    Choose(NodeId, Vec<u32>, usize),
}

impl Op {
    pub(crate) fn operands(&self) -> Vec<NodeId> {
        match *self {
            Self::Input | Self::Tokens => vec![],
            Self::Lookup(x, _)
            | Self::Gather(x, _)
            | Self::Slice(x, _)
            | Self::Norm(x, ..)
            | Self::GroupNorm(x, _)
            | Self::Activate(x, _)
            | Self::Route(x)
            | Self::Weights { query: x, .. }
            | Self::Depthwise(x, ..)
            | Self::History(x, ..)
            | Self::Embed { indices: x, .. }
            | Self::Pick(x)
            | Self::Choose(x, ..) => vec![x],
            Self::Pool(x, scores, _) => [x].into_iter().chain(scores).collect(),
            Self::Combine(a, b, _) | Self::Store(a, b, _) => vec![a, b],
            Self::Linear(x, Linear { routes, .. }) => [x].into_iter().chain(routes).collect(),
            Self::Attention { query, keys, gate, after, .. } => [query]
                .into_iter()
                .chain(keys.fresh().into_iter().flat_map(|(k, v)| [k, v]))
                .chain(gate)
                .chain(after)
                .collect(),
            Self::Delta(Delta { mixed, gate, decay, strength, .. }, _) => vec![mixed, gate, decay, strength],
            Self::Mix { routed, routes, shared, gate } => vec![routed, routes, shared, gate],
        }
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Node {
    pub op: Op,
    pub space: SpaceId,
    pub width: usize,
    /// The PyTorch module that this node is, or follows.
    pub path: String,
    /// See [`crate::Module::sensitive`].
    pub sensitive: bool,
}

#[derive(Debug, Clone)]
pub(crate) struct Program {
    pub name: String,
    /// The nodes that the results need, in order. The first is the input.
    pub nodes: Vec<NodeId>,
    /// The results that are values; stores and choices are not.
    pub outputs: Vec<NodeId>,
    /// Its choices, in order.
    pub draws: Vec<NodeId>,
    /// How many settings those take for each segment.
    pub settings: usize,
}

/// A model: its ops, state and programs, with handles on its weights.
#[derive(Debug, Clone, Default)]
pub struct Graph {
    pub(crate) nodes: Vec<Node>,
    /// The parent and rule of each derived space. Parents come first.
    pub(crate) spaces: Vec<Option<(SpaceId, Gather)>>,
    pub(crate) caches: Vec<CacheSpec>,
    pub(crate) states: Vec<DeltaSpec>,
    pub(crate) histories: Vec<History>,
    pub(crate) programs: Vec<Program>,
}

impl Graph {
    /// The declared caches, by [`CacheId`].
    pub fn caches(&self) -> &[CacheSpec] {
        &self.caches
    }

    /// The declared recurrent states, by [`StateId`].
    pub fn states(&self) -> &[DeltaSpec] {
        &self.states
    }
}
