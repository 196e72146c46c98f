//! The ops that need only their operands.

use std::ops::{self, Range};

use antiphon_weights::Tensor;

use super::Builder;
use crate::{
    Activation, CacheId, CacheKind, Combine, Gather, History, HistoryId, Index, Past, Pointwise, Sampling, SpaceId,
    Window,
    graph::{NodeId, Op},
};

/// Rows by channels, somewhere in a graph. Values add and multiply with the usual operators.
#[derive(Clone, Copy)]
pub struct Value<'b> {
    pub(super) builder: &'b Builder<'b>,
    pub(super) id: NodeId,
    pub(super) space: SpaceId,
    pub(super) width: usize,
}

impl<'b> Value<'b> {
    fn then(self, op: Op, space: SpaceId, width: usize) -> Self {
        let path = self.builder.graph.borrow().nodes[self.id].path.clone();
        self.builder.push(op, space, width, &path)
    }

    fn gather(self, gather: Gather, rows: usize) -> Self {
        self.then(Op::Gather(self.id, gather), self.builder.derive(self.space, gather), rows * self.width)
    }

    fn combine(self, other: Self, how: Combine) -> Self {
        assert_eq!((self.space, self.width), (other.space, other.width));
        other.then(Op::Combine(self.id, other.id, how), self.space, self.width)
    }

    /// Its channels.
    pub fn width(self) -> usize {
        self.width
    }

    /// For each row of this value, the sum of one row from each table.
    pub fn lookup(self, tables: &[(Tensor, Index)]) -> Self {
        let width = tables[0].0.row_len();
        let has_tokens = matches!(self.builder.graph.borrow().nodes[self.id].op, Op::Tokens);
        assert!(tables.iter().all(|(table, index)| table.row_len() == width && (has_tokens || *index != Index::Token)));
        self.builder.push(Op::Lookup(self.id, tables.to_vec()), self.space, width, tables[0].0.name())
    }

    /// Applies `activation` to each value.
    pub fn activate(self, activation: Activation) -> Self {
        self.then(Op::Activate(self.id, Pointwise::Plain(activation)), self.space, self.width)
    }

    /// See [`Pointwise::Snake`].
    pub fn snake(self, frequency: Tensor, gain: Tensor) -> Self {
        assert!([&frequency, &gain].iter().all(|tensor| tensor.shape() == [self.width]));
        self.then(Op::Activate(self.id, Pointwise::Snake { frequency, gain }), self.space, self.width)
    }

    /// Some of its channels.
    pub fn channels(self, channels: Range<usize>) -> Self {
        assert!(!channels.is_empty() && channels.end <= self.width);
        self.then(Op::Slice(self.id, channels.start), self.space, channels.len())
    }

    /// The rows under `window` side by side, earliest first: the input of a convolution.
    pub fn window(self, window: Window) -> Self {
        self.gather(Gather::Window(window), window.taps)
    }

    /// Each segment after the earlier rows of its stream that a causal convolution with this unpadded `window` needs.
    /// A segment must be a whole number of strides, and gives one row for each.
    pub fn history(self, window: Window, past: Past) -> Self {
        assert!(window.padding == 0 && window.stride <= window.span());
        let rows = window.span() - window.stride;
        if window.span() == 1 {
            return self;
        }
        let id = HistoryId(self.builder.graph.borrow().histories.len());
        self.builder.graph.borrow_mut().histories.push(History { rows, width: self.width, past });
        self.then(
            Op::History(self.id, id, window.stride),
            self.builder.derive(self.space, Gather::Prefix(rows)),
            self.width,
        )
    }

    /// Each segment between mirror images of `rows` of its rows. It must have more than that.
    pub fn mirror(self, rows: usize) -> Self {
        if rows == 0 { self } else { self.gather(Gather::Mirror(rows), 1) }
    }

    /// Cuts each row into `times` rows. A causal transposed convolution is a product and then this.
    pub fn unfold(self, times: usize) -> Self {
        assert!(self.width.is_multiple_of(times));
        let gather = Gather::Unfold(times);
        self.then(Op::Gather(self.id, gather), self.builder.derive(self.space, gather), self.width / times)
    }

    /// One row for each segment: the mean of each channel, and then its standard deviation, whose square is raised
    /// to `least_variance`. With `scores`, rows are weighted by the softmax of each channel's scores over the segment.
    pub fn pool(self, scores: Option<Self>, least_variance: f32) -> Self {
        assert!(scores.is_none_or(|scores| (scores.space, scores.width) == (self.space, self.width)));
        let op = Op::Pool(self.id, scores.map(|scores| scores.id), least_variance);
        self.then(op, self.builder.derive(self.space, Gather::Last), 2 * self.width)
    }

    /// Repeats each segment's one row for every row of `like`.
    pub fn broadcast(self, like: Self) -> Self {
        assert!(self.builder.is_one_row(self.space));
        self.then(Op::Gather(self.id, Gather::Broadcast), like.space, self.width)
    }

    /// Taking its channels as indices, sums a row of `table` for each: channel c names one of the `rows` from
    /// `first + c * rows`. An index outside `0..rows`, such as -1, adds nothing.
    pub fn embed(self, table: Tensor, first: usize, rows: usize) -> Self {
        assert!(first + self.width * rows <= table.shape()[0] && rows <= 1 << 24);
        let (width, path) = (table.row_len(), table.name().to_string());
        self.builder.push(Op::Embed { indices: self.id, table, first, rows }, self.space, width, &path)
    }

    /// The index of each row's largest channel, the lowest of equals.
    pub fn pick(self) -> Self {
        self.then(Op::Pick(self.id), self.space, 1)
    }

    /// The first and second half of the channels.
    pub fn halves(self) -> (Self, Self) {
        let half = self.width / 2;
        (self.channels(0..half), self.channels(half..2 * half))
    }

    /// The last row of each segment.
    pub fn last(self) -> Self {
        self.gather(Gather::Last, 1)
    }

    /// Taking this value as queries, the probability that `head` gives each row of a fixed cache. The result has
    /// `span` channels, zero beyond the cache's length.
    pub fn attention_weights(self, cache: CacheId, head: usize, scale: f32, span: usize) -> Self {
        let heads = self.builder.heads(cache, CacheKind::Fixed);
        assert!(self.width == heads.query * heads.dim && head < heads.query);
        self.then(Op::Weights { query: self.id, cache, head, scale }, self.space, span)
    }

    /// Taking this value as a router's logits, sends each row to its `count` likeliest experts (the lowest of
    /// equals), weighted by the softmax of their logits.
    pub fn route(self, count: usize) -> Routes<'b> {
        assert!((1..=self.width).contains(&count));
        let space = self.builder.space(Some((self.space, Gather::Repeat(count))));
        Routes { value: self.then(Op::Route(self.id), self.space, 2 * count), space, experts: self.width }
    }

    /// Taking this value as logits, one row per segment, picks for each segment a token that is not `suppressed`,
    /// by the call's [`Sampling`](crate::Sampling). List the result in a program to get choices.
    pub fn choose(self, suppressed: &[u32]) -> Self {
        self.draw(suppressed, 0)
    }

    /// [`choose`](Self::choose) by each segment's settings number `setting`. The result is the token, to
    /// [`embed`](Self::embed). A program may draw many times.
    pub fn draw(self, suppressed: &[u32], setting: usize) -> Self {
        assert!(self.builder.is_one_row(self.space) && self.width <= Sampling::DRAW_STRIDE as usize);
        let suppressed = suppressed.iter().copied().filter(|&token| (token as usize) < self.width).collect();
        self.then(Op::Choose(self.id, suppressed, setting), self.space, 1)
    }
}

/// The experts that each row goes to. The rows of all those visits form a space of their own.
#[derive(Clone, Copy)]
pub struct Routes<'b> {
    pub(super) value: Value<'b>,
    pub(super) space: SpaceId,
    pub(super) experts: usize,
}

impl<'b> Routes<'b> {
    /// For each row, the numbers of its experts from the likeliest down, and then their weights.
    pub fn value(self) -> Value<'b> {
        self.value
    }

    /// A copy of each row of `x` for each of its experts, for [`crate::Module::routed`].
    pub fn spread(self, x: Value<'b>) -> Value<'b> {
        assert_eq!(x.space, self.value.space);
        let op = x.builder.graph.borrow().nodes[x.id].op.clone();
        match op {
            // A product absorbs a gather and a norm only in that order.
            Op::Norm(id, kind, affine) => {
                let spread = self.spread(Value { id, ..x });
                x.then(Op::Norm(spread.id, kind, affine), self.space, x.width)
            }
            _ => x.then(Op::Gather(x.id, Gather::Repeat(self.value.width / 2)), self.space, x.width),
        }
    }

    /// The weighted sum of each row's `routed` results, plus `shared` times the sigmoid of the one channel of `gate`.
    pub fn mix(self, routed: Value<'b>, shared: Value<'b>, gate: Value<'b>) -> Value<'b> {
        let space = self.value.space;
        assert_eq!([routed.space, shared.space, gate.space], [self.space, space, space]);
        assert_eq!([routed.width, gate.width], [shared.width, 1]);
        let op = Op::Mix { routed: routed.id, routes: self.value.id, shared: shared.id, gate: gate.id };
        routed.then(op, space, shared.width)
    }
}

impl ops::Add for Value<'_> {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, Combine::Add)
    }
}

impl ops::Mul for Value<'_> {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        self.combine(other, Combine::Mul)
    }
}
