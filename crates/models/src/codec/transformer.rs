//! The transformer in the middle of a codec: causal, over a sliding window, with a learned scale on each branch.

use antiphon_graph::{
    Activation, AttentionSpec, Bias, CacheKind, Heads, Keys, Matrix, Module, NormKind, Pairing, Reach, Rope, Value,
};
use serde::Deserialize;

use super::{layers::scaled_linear, moshi::Layout};
use crate::config::{Count, Size};

#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    /// Layer norms with biases, and GELU.
    Mimi(Layout),
    /// RMS norms and SwiGLU.
    Qwen3Tts,
}

/// The defaults are Mimi's.
#[derive(Clone, Deserialize)]
#[serde(default)]
pub struct Config {
    pub hidden_size: Size<{ 1 << 14 }>,
    intermediate_size: Size,
    num_hidden_layers: Count,
    num_attention_heads: Count,
    num_key_value_heads: Option<Count>,
    head_dim: Option<Count>,
    /// It counts the current row.
    sliding_window: Option<Size<{ 1 << 14 }>>,
    #[serde(alias = "rms_norm_eps")]
    norm_eps: f32,
    hidden_act: Option<String>,
    attention_bias: bool,
    // The releases have the first; transformers 5 saves it under the second.
    rope_theta: f32,
    rope_parameters: Option<RopeParameters>,
    rope_scaling: Option<RopeParameters>,
}

#[derive(Clone, Deserialize)]
struct RopeParameters {
    rope_theta: Option<f32>,
    #[serde(alias = "type")]
    rope_type: Option<String>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            hidden_size: Size(512),
            intermediate_size: Size(2048),
            num_hidden_layers: Size(8),
            num_attention_heads: Size(8),
            num_key_value_heads: None,
            head_dim: None,
            sliding_window: None,
            norm_eps: 1e-5,
            hidden_act: None,
            attention_bias: false,
            rope_theta: 10_000.0,
            rope_parameters: None,
            rope_scaling: None,
        }
    }
}

impl Config {
    fn heads(&self) -> Heads {
        let query = self.num_attention_heads.0;
        Heads {
            query,
            key_value: self.num_key_value_heads.map_or(query, |heads| heads.0),
            dim: self.head_dim.map_or(self.hidden_size.0 / query, |dim| dim.0),
        }
    }

    fn theta(&self) -> f32 {
        self.rope_parameters.as_ref().and_then(|rope| rope.rope_theta).unwrap_or(self.rope_theta)
    }

    /// Why it cannot be built with `activation`, as transformers names that, if it cannot.
    pub fn fault(&self, activation: &str) -> Option<String> {
        let Heads { query, key_value, dim } = self.heads();
        let mut ropes = self.rope_parameters.iter().chain(&self.rope_scaling);
        Some(if !query.is_multiple_of(key_value) || dim == 0 || !dim.is_multiple_of(2) {
            format!("{query} query and {key_value} key/value heads of {dim} channels do not fit together")
        } else if ropes.any(|rope| rope.rope_type.as_ref().is_some_and(|kind| kind != "default")) {
            "only unscaled rotary positions are supported".into()
        } else if self.theta() <= 0.0 || self.norm_eps <= 0.0 {
            "rope_theta and the norms' epsilon must be above zero".into()
        } else if self.attention_bias || self.hidden_act.as_ref().is_some_and(|name| name != activation) {
            format!("only attention_bias = false and hidden_act = {activation:?} are supported")
        } else {
            return None;
        })
    }

    /// All the layers, without a final norm.
    pub fn apply<'b>(&self, module: &Module<'b>, style: Style, mut x: Value<'b>) -> Value<'b> {
        for index in 0..self.num_hidden_layers.0 {
            let layer = module.at("layers").at(index);
            let scale = |name| layer.at(name).tensor("scale", &[self.hidden_size.0]);
            let attention = layer.at("self_attn");
            let attended = self.attend(&attention, style, self.norm(&layer.at("input_layernorm"), style, x));
            x = x + scaled_linear(&attention.at("o_proj"), attended, &scale("self_attn_layer_scale"), Bias::No);

            let (mlp, normed) = (layer.at("mlp"), self.norm(&layer.at("post_attention_layernorm"), style, x));
            let up = |name| mlp.at(name).linear(normed, self.intermediate_size.0, Bias::No);
            let (down, inner) = match style {
                Style::Mimi(_) => ("fc2", up("fc1").activate(Activation::Gelu)),
                Style::Qwen3Tts => ("down_proj", up("gate_proj").activate(Activation::Silu) * up("up_proj")),
            };
            x = x + scaled_linear(&mlp.at(down), inner, &scale("mlp_layer_scale"), Bias::No);
        }
        x
    }

    pub fn norm<'b>(&self, module: &Module<'b>, style: Style, x: Value<'b>) -> Value<'b> {
        match style {
            Style::Mimi(_) => module.norm(x, NormKind::Layer, Bias::Yes, self.norm_eps),
            Style::Qwen3Tts => module.norm(x, NormKind::Rms, Bias::No, self.norm_eps),
        }
    }

    fn attend<'b>(&self, module: &Module<'b>, style: Style, x: Value<'b>) -> Value<'b> {
        let usual_window = if style == Style::Qwen3Tts { 72 } else { 250 };
        let (heads, back) = (self.heads(), self.sliding_window.map_or(usual_window, |window| window.0) - 1);
        let (pairing, [query, keys, values]) = if style == Style::Mimi(Layout::Moshi) {
            let width = heads.query * heads.dim;
            let stacked = Matrix::new(module.tensor("in_proj_weight", &[3 * width, x.width()]));
            let project = |part| module.product(x, stacked.slice(part * width..(part + 1) * width), None);
            (Pairing::Adjacent, [0, 1, 2].map(project))
        } else {
            let parts = [("q_proj", heads.query), ("k_proj", heads.key_value), ("v_proj", heads.key_value)];
            (Pairing::Halves, parts.map(|(name, count)| module.at(name).linear(x, count * heads.dim, Bias::No)))
        };
        let spec = AttentionSpec {
            rope: Some(Rope::new(pairing, heads.dim, self.theta())),
            reach: Reach { back: Some(back), ..Reach::CAUSAL },
            ..AttentionSpec::new(heads)
        };
        let cache = module.builder().cache(CacheKind::Sliding(back), heads);
        module.attend(query, Keys::Appended(keys, values, cache), &spec)
    }
}
