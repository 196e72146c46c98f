//! Multi-head attention with its four projections.

use antiphon_graph::{AttentionSpec, Bias, CacheId, CacheKind, Keys, Matrix, Module, Reach, Value};
use antiphon_weights::Tensor;

use super::RmsNorm;

/// What differs between families.
pub struct Attention {
    pub spec: AttentionSpec,
    /// Of the query, key, value and output projections.
    pub biases: [Bias; 4],
    /// The name of the output projection.
    pub output: &'static str,
    /// Applied to each head of queries and keys in [causal](Self::causal) attention.
    pub head_norm: Option<RmsNorm>,
    /// Whether, in causal attention, each head's queries are followed by a gate on its result.
    pub gated: bool,
}

/// The parts of one cross-attention that other programs need.
pub struct Cross<'b> {
    /// Fills its cache from the encoder's output.
    pub store: Value<'b>,
    pub heads: usize,
    query: Value<'b>,
    cache: CacheId,
    scale: f32,
}

impl<'b> Cross<'b> {
    /// How much `head` attends to each of up to `span` encoder rows.
    pub fn weights(&self, head: usize, span: usize) -> Value<'b> {
        self.query.attention_weights(self.cache, head, self.scale, span)
    }
}

impl Attention {
    pub fn new(spec: AttentionSpec, biases: [Bias; 4], output: &'static str) -> Self {
        Self { spec, biases, output, head_norm: None, gated: false }
    }

    /// The queries (`part` 0) or gates (1) of a gated attention.
    fn query_or_gate<'b>(&self, module: &Module<'b>, x: Value<'b>, part: usize) -> Value<'b> {
        let (module, heads, dim) = (module.at("q_proj"), self.spec.heads.query, self.spec.heads.dim);
        let (both, start) =
            (Matrix::new(module.tensor("weight", &[2 * heads * dim, x.width()])), move |head| (2 * head + part) * dim);
        let bias = (self.biases[0] == Bias::Yes).then(|| {
            let both = module.tensor("bias", &[2 * heads * dim]);
            Tensor::from_rows(both.clone().name(), &[heads * dim], move |_, out| {
                out.chunks_mut(dim).enumerate().for_each(|(head, out)| both.read(start(head), out));
            })
        });
        module.product(x, Matrix::join((0..heads).map(|head| both.slice(start(head)..start(head) + dim))), bias)
    }

    fn query<'b>(&self, module: &Module<'b>, x: Value<'b>) -> Value<'b> {
        module.at("q_proj").linear(x, self.spec.heads.query * self.spec.heads.dim, self.biases[0])
    }

    fn keys_and_values<'b>(&self, module: &Module<'b>, x: Value<'b>) -> (Value<'b>, Value<'b>) {
        let width = self.spec.heads.key_value * self.spec.heads.dim;
        (module.at("k_proj").linear(x, width, self.biases[1]), module.at("v_proj").linear(x, width, self.biases[2]))
    }

    fn project<'b>(&self, module: &Module<'b>, attended: Value<'b>, width: usize) -> Value<'b> {
        module.at(self.output).linear(attended, width, self.biases[3])
    }

    /// Each row attends to its whole segment.
    pub fn bidirectional<'b>(&self, module: &Module<'b>, x: Value<'b>) -> Value<'b> {
        let (query, (keys, values)) = (self.query(module, x), self.keys_and_values(module, x));
        self.project(module, module.attend(query, Keys::Own(keys, values), &self.spec), x.width())
    }

    /// Each row attends to itself and to the earlier rows of its stream.
    pub fn causal<'b>(&self, module: &Module<'b>, x: Value<'b>) -> Value<'b> {
        self.appending(module, x, module.builder().cache(CacheKind::Growing, self.spec.heads), None)
    }

    /// Causal attention over `cache`. With a frame cache, each segment has one row, which stands at `position`.
    pub fn appending<'b>(
        &self,
        module: &Module<'b>,
        x: Value<'b>,
        cache: CacheId,
        position: Option<usize>,
    ) -> Value<'b> {
        let query = if self.gated { self.query_or_gate(module, x, 0) } else { self.query(module, x) };
        let gate = self.gated.then(|| self.query_or_gate(module, x, 1));
        let (keys, values) = self.keys_and_values(module, x);
        let norms = self
            .head_norm
            .map(|norm| ["q_norm", "k_norm"].map(|name| norm.affine(&module.at(name), self.spec.heads.dim)));
        let spec = AttentionSpec { reach: Reach::CAUSAL, position, ..self.spec.clone() };
        self.project(
            module,
            module.attend_with(query, Keys::Appended(keys, values, cache), &spec, norms, gate),
            x.width(),
        )
    }

    /// Each row attends to all of `memory`, without positions.
    pub fn cross<'b>(&self, module: &Module<'b>, x: Value<'b>, memory: Value<'b>) -> (Value<'b>, Cross<'b>) {
        let (keys, values) = self.keys_and_values(module, memory);
        let cache = module.builder().cache(CacheKind::Fixed, self.spec.heads);
        let (store, query) = (module.store(keys, values, cache), self.query(module, x));
        let spec = AttentionSpec { rope: None, ..self.spec.clone() };
        let output = self.project(module, module.attend(query, Keys::Stored(cache), &spec), x.width());
        (output, Cross { store, heads: spec.heads.query, query, cache, scale: spec.scale })
    }
}
