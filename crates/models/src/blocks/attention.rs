//! Multi-head attention with its four projections.

use antiphon_graph::{AttentionSpec, Bias, CacheId, CacheKind, Keys, Module, Reach, Value};

/// What differs between families.
pub struct Attention {
    pub spec: AttentionSpec,
    /// Of the query, key, value and output projections.
    pub biases: [Bias; 4],
    /// The name of the output projection.
    pub output: &'static str,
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
        let (query, (keys, values)) = (self.query(module, x), self.keys_and_values(module, x));
        let cache = module.builder().cache(CacheKind::Growing, self.spec.heads);
        let spec = AttentionSpec { reach: Reach::CAUSAL, ..self.spec.clone() };
        self.project(module, module.attend(query, Keys::Appended(keys, values, cache), &spec), x.width())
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
