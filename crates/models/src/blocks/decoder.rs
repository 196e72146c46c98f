//! The pre-norm layers of Llama, Qwen3 and Qwen3.5, from embeddings to final hidden states.

use antiphon_graph::{Bias, CacheId, Module, Routes, Value};

use super::{Attention, DeltaNet, Experts, RmsNorm, gated_mlp};

pub struct Decoder {
    pub norm: RmsNorm,
    /// One for each layer.
    pub mixers: Vec<Mixer>,
    pub attention: Attention,
    pub feed_forward: FeedForward,
}

/// How a layer reads earlier rows.
#[derive(Clone, Copy)]
pub enum Mixer {
    Attention,
    Delta(DeltaNet),
}

pub enum FeedForward {
    Dense { inner: usize, bias: Bias },
    Experts(Experts),
}

/// Rows partway through a decoder.
#[derive(Clone)]
pub struct Hidden<'b> {
    pub rows: Value<'b>,
    /// Those of each layer of experts so far.
    pub routes: Vec<Routes<'b>>,
}

/// Where a row stands in a frame of audio.
#[derive(Clone, Copy)]
pub struct FramePlace {
    pub position: usize,
    /// Whether its attention and feed-forward weights are its own, in child modules named by the position.
    pub own_weights: bool,
}

impl Decoder {
    /// Everything in which rows read each other: all but the last feed-forward block and the final norm. The caller
    /// can drop the rows that it does not need before it calls [`finish`](Self::finish).
    pub fn mix<'b>(&self, module: &Module<'b>, embeddings: Value<'b>) -> Hidden<'b> {
        let mut hidden = Hidden { rows: embeddings, routes: Vec::new() };
        for (index, mixer) in self.mixers.iter().enumerate() {
            let (layer, x) = (module.at("layers").at(index), hidden.rows);
            let normed = self.norm.apply(&layer.at("input_layernorm"), x);
            hidden.rows = x + match mixer {
                Mixer::Attention => self.attention.causal(&layer.at("self_attn"), normed),
                Mixer::Delta(delta) => delta.apply(&layer.at("linear_attn"), normed),
            };
            if index + 1 < self.mixers.len() {
                self.feed(&layer, layer.at("mlp"), &mut hidden);
            }
        }
        hidden
    }

    /// The rest of the decoder after [`mix`](Self::mix).
    pub fn finish<'b>(&self, module: &Module<'b>, mut hidden: Hidden<'b>) -> Hidden<'b> {
        let layer = module.at("layers").at(self.mixers.len() - 1);
        self.feed(&layer, layer.at("mlp"), &mut hidden);
        Hidden { rows: self.norm.apply(&module.at("norm"), hidden.rows), ..hidden }
    }

    /// One position of a frame through layers of attention, each with one of the frame `caches`. It leaves out the
    /// final norm.
    pub fn step<'b>(&self, module: &Module<'b>, row: Value<'b>, caches: &[CacheId], place: FramePlace) -> Value<'b> {
        let mut hidden = Hidden { rows: row, routes: Vec::new() };
        for (index, &cache) in caches.iter().enumerate() {
            let (layer, x) = (module.at("layers").at(index), hidden.rows);
            let part = |name| if place.own_weights { layer.at(name).at(place.position) } else { layer.at(name) };
            let normed = self.norm.apply(&layer.at("input_layernorm"), x);
            hidden.rows = x + self.attention.appending(&part("self_attn"), normed, cache, Some(place.position));
            self.feed(&layer, part("mlp"), &mut hidden);
        }
        hidden.rows
    }

    fn feed<'b>(&self, layer: &Module<'b>, mlp: Module<'b>, hidden: &mut Hidden<'b>) {
        let normed = self.norm.apply(&layer.at("post_attention_layernorm"), hidden.rows);
        let change = match self.feed_forward {
            FeedForward::Dense { inner, bias } => gated_mlp(&mlp, normed, inner, bias),
            FeedForward::Experts(experts) => {
                let (change, routes) = experts.apply(&mlp, normed);
                hidden.routes.push(routes);
                change
            }
        };
        hidden.rows = hidden.rows + change;
    }

    /// The DeltaNet that its recurrent layers share the sizes of, if it has any.
    pub fn delta_net(&self) -> Option<DeltaNet> {
        self.mixers.iter().find_map(|mixer| if let Mixer::Delta(delta) = mixer { Some(*delta) } else { None })
    }

    /// Why its sizes cannot work together, if they cannot.
    pub fn fault(&self) -> Option<String> {
        let heads = self.attention.spec.heads;
        if !heads.query.is_multiple_of(heads.key_value) {
            return Some(format!("{} key/value heads do not divide {} query heads", heads.key_value, heads.query));
        }
        if let Some(DeltaNet { spec, .. }) = self.delta_net()
            && !spec.value_heads.is_multiple_of(spec.key_heads)
        {
            return Some(format!("{} key heads do not divide {} value heads", spec.key_heads, spec.value_heads));
        }
        match self.feed_forward {
            FeedForward::Experts(Experts { count, chosen, .. }) if chosen > count => {
                Some(format!("it chooses {chosen} of {count} experts"))
            }
            _ => None,
        }
    }
}
