//! The ops and their parameters, as plain data.

use antiphon_weights::Tensor;

use crate::{
    AttentionSpec, CacheId, CacheSpec, Delta, DeltaSpec, Gather, History, HistoryId, Keys, Matrix, SpaceId, StateId,
};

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

/// What selects a row of a table.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Index {
    /// The call's token for this row.
    Token,
    /// This row's position in its stream.
    Position,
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
