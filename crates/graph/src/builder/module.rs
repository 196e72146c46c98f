//! The ops that have weights or state, under the checkpoint's names.

use std::fmt::Display;

use antiphon_weights::Tensor;

use super::{Builder, Routes, Value};
use crate::{
    Affine, AttentionSpec, CacheId, CacheKind, Delta, Gather, Heads, Keys, Matrix, NormKind, Reach, StateId, Window,
    graph::{Linear, Op},
};

/// Whether a module has a `bias` tensor.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Bias {
    /// It has one.
    Yes,
    /// It has none.
    No,
}

/// A PyTorch module path, and the ops that have weights under it.
#[derive(Clone)]
pub struct Module<'b> {
    pub(super) builder: &'b Builder<'b>,
    pub(super) path: String,
    pub(super) sensitive: bool,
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
