//! The interface that models are written against.

use std::{
    cell::RefCell,
    fmt::Display,
    ops::{self, Range},
};

use antiphon_weights::{Checkpoint, Tensor};

use crate::{
    Activation, Affine, AttentionSpec, CacheId, CacheKind, CacheSpec, Combine, Delta, Error, Gather, Graph, Heads,
    History, HistoryId, Index, Keys, Matrix, NormKind, Past, Pointwise, ProgramId, Reach, Sampling, SpaceId, StateId,
    Window,
    graph::{Linear, Node, NodeId, Op, Program},
};

/// Whether a module has a `bias` tensor.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Bias {
    /// It has one.
    Yes,
    /// It has none.
    No,
}

/// Records a model's ops. The first missing or misshapen weight is reported by [`finish`](Self::finish), so model
/// code needs no error handling. Ops whose shapes disagree are a bug in the model, and panic.
pub struct Builder<'c> {
    checkpoint: &'c Checkpoint,
    graph: RefCell<Graph>,
    error: RefCell<Option<antiphon_weights::Error>>,
}

impl<'c> Builder<'c> {
    /// An empty graph over the weights of `checkpoint`.
    pub fn new(checkpoint: &'c Checkpoint) -> Self {
        Self { checkpoint, graph: RefCell::default(), error: RefCell::default() }
    }

    /// The module with the empty path.
    pub fn root(&self) -> Module<'_> {
        Module { builder: self, path: String::new(), sensitive: false }
    }

    /// Rows of `width` channels that each call supplies.
    pub fn input(&self, width: usize) -> Value<'_> {
        self.push(Op::Input, self.space(None), width, "input")
    }

    /// Token ids that each call supplies, for [`Value::lookup`].
    pub fn tokens(&self) -> Value<'_> {
        self.push(Op::Tokens, self.space(None), 0, "tokens")
    }

    /// Declares a key/value cache.
    pub fn cache(&self, kind: CacheKind, heads: Heads) -> CacheId {
        let caches = &mut self.graph.borrow_mut().caches;
        caches.push(CacheSpec { kind, heads });
        CacheId(caches.len() - 1)
    }

    /// Names the ops that `results` depend on, which must have one input. Programs may share ops.
    pub fn program(&self, name: &str, results: &[Value<'_>]) -> ProgramId {
        let graph = &mut *self.graph.borrow_mut();
        let mut live = vec![false; graph.nodes.len()];
        results.iter().for_each(|result| live[result.id] = true);
        for id in (0..live.len()).rev() {
            if live[id] {
                graph.nodes[id].op.operands().into_iter().for_each(|operand| live[operand] = true);
            }
        }
        let nodes: Vec<NodeId> = (0..live.len()).filter(|&id| live[id]).collect();
        let count = |test: fn(&Op) -> bool| nodes.iter().filter(|&&id| test(&graph.nodes[id].op)).count();
        assert_eq!(count(|op| matches!(op, Op::Input | Op::Tokens)), 1, "{name} needs exactly one input");
        let setting = |id: NodeId| if let Op::Choose(.., setting) = graph.nodes[id].op { Some(setting) } else { None };
        let draws: Vec<NodeId> = nodes.iter().copied().filter(|&id| setting(id).is_some()).collect();
        let settings = draws.iter().filter_map(|&id| setting(id)).max().map_or(0, |last| last + 1);
        // A backend may keep the visits to experts in any order.
        let is_spread = |result: &Value| matches!(graph.spaces[result.space.0], Some((_, Gather::Repeat(_))));
        assert!(!results.iter().any(is_spread), "{name} returns rows that are not mixed yet");
        let outputs = results
            .iter()
            .map(|result| result.id)
            .filter(|id| graph.nodes[*id].width > 0 && !draws.contains(id))
            .collect();
        graph.programs.push(Program { name: name.into(), nodes, outputs, draws, settings });
        ProgramId(graph.programs.len() - 1)
    }

    /// The graph, or the first weight that could not be had.
    pub fn finish(self) -> Result<Graph, Error> {
        self.error.into_inner().map_or(Ok(self.graph.into_inner()), |error| Err(error.into()))
    }

    fn space(&self, rule: Option<(SpaceId, Gather)>) -> SpaceId {
        let spaces = &mut self.graph.borrow_mut().spaces;
        spaces.push(rule);
        SpaceId(spaces.len() - 1)
    }

    /// The space that `gather` makes of `parent`. Values of equal length share one, so that they can be added.
    fn derive(&self, parent: SpaceId, gather: Gather) -> SpaceId {
        let known = {
            let spaces = &self.graph.borrow().spaces;
            let lost =
                |window: Window| (window.stride == 1).then(|| (window.span() - 1).checked_sub(2 * window.padding))?;
            match (spaces[parent.0], gather) {
                (Some((outer, Gather::Prefix(rows))), Gather::Window(window)) if lost(window) == Some(rows) => {
                    Some(outer)
                }
                (Some((outer, Gather::Mirror(rows))), Gather::Window(window)) if lost(window) == Some(2 * rows) => {
                    Some(outer)
                }
                _ => spaces.iter().position(|&rule| rule == Some((parent, gather))).map(SpaceId),
            }
        };
        known.unwrap_or_else(|| self.space(Some((parent, gather))))
    }

    fn is_one_row(&self, space: SpaceId) -> bool {
        matches!(self.graph.borrow().spaces[space.0], Some((_, Gather::Last)))
    }

    fn push(&self, op: Op, space: SpaceId, width: usize, path: &str) -> Value<'_> {
        let nodes = &mut self.graph.borrow_mut().nodes;
        nodes.push(Node { op, space, width, path: path.into(), sensitive: false });
        Value { builder: self, id: nodes.len() - 1, space, width }
    }

    fn heads(&self, cache: CacheId, kind: CacheKind) -> Heads {
        let spec = self.graph.borrow().caches[cache.0];
        assert_eq!(spec.kind, kind);
        spec.heads
    }
}

/// A PyTorch module path, and the ops that have weights under it.
#[derive(Clone)]
pub struct Module<'b> {
    builder: &'b Builder<'b>,
    path: String,
    sensitive: bool,
}

impl<'b> Module<'b> {
    /// A child module.
    pub fn at(&self, name: impl Display) -> Self {
        let path = if self.path.is_empty() { name.to_string() } else { format!("{}.{name}", self.path) };
        Self { path, ..*self }
    }

    /// Marks the products and attention under this module as ones whose rounding errors the model amplifies, so
    /// that they stay in floating point at every precision.
    pub fn sensitive(self, sensitive: bool) -> Self {
        Self { sensitive, ..self }
    }

    /// The builder that this module records into.
    pub fn builder(&self) -> &'b Builder<'b> {
        self.builder
    }

    /// The tensor `name` of this module.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Tensor {
        let name = self.at(name).path;
        self.builder.checkpoint.get(&name, shape).unwrap_or_else(|error| {
            self.builder.error.borrow_mut().get_or_insert(error);
            Tensor::seeded(0, &name, shape)
        })
    }

    fn bias(&self, bias: Bias, width: usize) -> Option<Tensor> {
        (bias == Bias::Yes).then(|| self.tensor("bias", &[width]))
    }

    fn affine(&self, width: usize, bias: Bias, epsilon: f32) -> Affine {
        Affine { weight: self.tensor("weight", &[width]), bias: self.bias(bias, width), epsilon }
    }

    fn multiply(&self, x: Value<'b>, linear: Linear) -> Value<'b> {
        let width = linear.matrices[0].rows();
        assert!(
            linear.matrices.iter().all(|matrix| (matrix.rows(), matrix.depth()) == (width, x.width)),
            "{}",
            self.path
        );
        let product = self.builder.push(Op::Linear(x.id, linear), x.space, width, &self.path);
        self.builder.graph.borrow_mut().nodes[product.id].sensitive = self.sensitive;
        product
    }

    fn own_product(&self, x: Value<'b>, shape: &[usize], bias: Bias) -> Value<'b> {
        self.product(x, Matrix::new(self.tensor("weight", shape)), self.bias(bias, shape[0]))
    }

    /// A linear layer with the given rows, for a tensor that holds several layers.
    pub fn product(&self, x: Value<'b>, matrix: Matrix, bias: Option<Tensor>) -> Value<'b> {
        self.multiply(x, Linear { matrices: vec![matrix], bias, routes: None })
    }

    /// Multiplies each row of a [spread](Routes::spread) value by the matrix of its own expert.
    pub fn routed(&self, x: Value<'b>, routes: Routes<'b>, experts: Vec<Matrix>) -> Value<'b> {
        assert!(x.space == routes.space && experts.len() == routes.experts, "{}", self.path);
        self.multiply(x, Linear { matrices: experts, bias: None, routes: Some(routes.value.id) })
    }

    /// `nn.Linear` to `width` channels.
    pub fn linear(&self, x: Value<'b>, width: usize, bias: Bias) -> Value<'b> {
        self.own_product(x, &[width, x.width], bias)
    }

    /// `nn.Conv1d` along the rows of each segment, to `width` channels.
    pub fn conv1d(&self, x: Value<'b>, width: usize, window: Window, bias: Bias) -> Value<'b> {
        self.own_product(x.window(window), &[width, x.width, window.taps], bias)
    }

    /// A convolution of each channel alone, over a [window](Value::window) of C channels, with `weight` as [taps,
    /// outputs]. Output j reads channel j % C, so there may be several for each.
    pub fn depthwise(&self, window: Value<'b>, weight: Tensor, bias: Option<Tensor>) -> Value<'b> {
        let &[taps, width] = weight.shape() else { panic!("{}", self.path) };
        let is_window = matches!(self.builder.graph.borrow().nodes[window.id].op, Op::Gather(_, Gather::Window(own)) if own.taps == taps);
        assert!(is_window && width.is_multiple_of(window.width / taps), "{}", self.path);
        self.builder.push(Op::Depthwise(window.id, weight, bias), window.space, width, &self.path)
    }

    /// `nn.LayerNorm` or `nn.RMSNorm`.
    pub fn norm(&self, x: Value<'b>, kind: NormKind, bias: Bias, epsilon: f32) -> Value<'b> {
        self.norm_with(x, kind, self.affine(x.width, bias, epsilon))
    }

    /// A norm with the given weights, for those that are stored in another form.
    pub fn norm_with(&self, x: Value<'b>, kind: NormKind, affine: Affine) -> Value<'b> {
        self.builder.push(Op::Norm(x.id, kind, affine), x.space, x.width, &self.path)
    }

    /// `nn.GroupNorm` with one group: its statistics span all rows and channels of a segment.
    pub fn group_norm(&self, x: Value<'b>, epsilon: f32) -> Value<'b> {
        self.builder.push(Op::GroupNorm(x.id, self.affine(x.width, Bias::Yes, epsilon)), x.space, x.width, &self.path)
    }

    /// Softmax attention, with the heads side by side in the result.
    pub fn attend(&self, query: Value<'b>, keys: Keys<Value<'b>>, spec: &AttentionSpec) -> Value<'b> {
        self.attend_with(query, keys, spec, None, None)
    }

    /// Attention that first takes the RMS norm of each head of queries and of keys, with those two `norms`, and
    /// multiplies its result by the sigmoid of `gate`.
    pub fn attend_with(
        &self,
        query: Value<'b>,
        keys: Keys<Value<'b>>,
        spec: &AttentionSpec,
        norms: Option<[Affine; 2]>,
        gate: Option<Value<'b>>,
    ) -> Value<'b> {
        let Heads { query: heads, key_value, dim } = spec.heads;
        assert!(query.width == heads * dim && heads.is_multiple_of(key_value), "{}", self.path);
        assert!(spec.rope.as_ref().is_none_or(|rope| 2 * rope.frequencies.len() <= dim), "{}", self.path);
        assert!(
            norms.iter().flatten().all(|norm| norm.weight.shape() == [dim] && norm.bias.is_none()),
            "{}",
            self.path
        );
        assert!(gate.is_none_or(|gate| (gate.space, gate.width) == (query.space, query.width)), "{}", self.path);
        if let Some((k, v)) = keys.fresh() {
            assert!([k, v].iter().all(|x| (x.space, x.width) == (query.space, key_value * dim)), "{}", self.path);
        }
        let mut after = None;
        match keys {
            Keys::Own(..) => {}
            Keys::Appended(_, _, cache) => {
                let declared = self.builder.graph.borrow().caches[cache.0];
                let suits = match (declared.kind, spec.position) {
                    (CacheKind::Growing, None) => true,
                    (CacheKind::Sliding(back), None) => spec.reach == Reach { back: Some(back), ..Reach::CAUSAL },
                    (CacheKind::Frame(rows), Some(position)) => position < rows && self.builder.is_one_row(query.space),
                    _ => false,
                };
                assert!(suits && declared.heads == spec.heads, "{}", self.path);
                after = self.builder.graph.borrow().nodes.iter().rposition(|node| {
                    matches!(&node.op, Op::Attention { keys: Keys::Appended(.., own), spec: earlier, .. }
                        if *own == cache && node.space == query.space && earlier.position.is_some_and(|at| Some(at + 1) == spec.position))
                });
            }
            Keys::Stored(cache) => {
                assert_eq!(self.builder.heads(cache, CacheKind::Fixed), spec.heads);
                assert!(spec.rope.is_none() && norms.is_none() && spec.reach == Reach::ALL, "{}", self.path);
            }
        }
        let spec = AttentionSpec { sensitive: self.sensitive, ..spec.clone() };
        let op =
            Op::Attention { query: query.id, keys: keys.map(|x| x.id), spec, norms, gate: gate.map(|x| x.id), after };
        self.builder.push(op, query.space, query.width, &self.path)
    }

    /// A gated DeltaNet, with a state of its own.
    pub fn delta(&self, delta: Delta<Value<'b>, Tensor>) -> Value<'b> {
        let (spec, space) = (delta.spec, delta.mixed.space);
        let (heads, width) = (spec.value_heads, spec.value_heads * spec.value_dim);
        let shapes = delta.clone().map(|x| (x.space, x.width), |tensor| tensor.shape().iter().product::<usize>());
        assert!(
            heads.is_multiple_of(spec.key_heads)
                && [shapes.mixed, shapes.gate, shapes.decay, shapes.strength]
                    == [spec.channels(), width, heads, heads].map(|width| (space, width))
                && [shapes.convolution, shapes.rate, shapes.decay_bias, shapes.norm]
                    == [spec.channels() * spec.taps, heads, heads, spec.value_dim],
            "{}",
            self.path
        );
        let state = StateId(self.builder.graph.borrow().states.len());
        self.builder.graph.borrow_mut().states.push(spec);
        self.builder.push(Op::Delta(delta.map(|x| x.id, |tensor| tensor), state), space, width, &self.path)
    }

    /// Replaces the contents of a fixed cache. The result has no channels: list it in a program to run it.
    pub fn store(&self, keys: Value<'b>, values: Value<'b>, cache: CacheId) -> Value<'b> {
        let heads = self.builder.heads(cache, CacheKind::Fixed);
        assert!([keys, values].iter().all(|x| (x.space, x.width) == (keys.space, heads.key_value * heads.dim)));
        self.builder.push(Op::Store(keys.id, values.id, cache), keys.space, 0, &self.path)
    }
}

/// Rows by channels, somewhere in a graph. Values add and multiply with the usual operators.
#[derive(Clone, Copy)]
pub struct Value<'b> {
    builder: &'b Builder<'b>,
    id: NodeId,
    space: SpaceId,
    width: usize,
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
    value: Value<'b>,
    space: SpaceId,
    experts: usize,
}

impl<'b> Routes<'b> {
    /// For each row, the numbers of its experts from the likeliest down, and then their weights.
    pub fn value(self) -> Value<'b> {
        self.value
    }

    /// A copy of each row of `x` for each of its experts, for [`Module::routed`].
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
