//! Moonshine Tiny and Base: three convolutions over the raw waveform, and transformers with rotary positions. The
//! work grows with the clip's length, since nothing is padded.

use std::path::Path;

use antiphon_graph::{Activation, AttentionSpec, Bias, Builder, Index, Module, NormKind, Pairing, Rope, Value, Window};
use antiphon_weights::{Checkpoint, read_json};
use serde::Deserialize;

use crate::{
    Alignment, CONFIG_FILE, Error, FrontEnd, Programs, Recognizer,
    blocks::{Attention, Cross, bias_if, mlp},
    config::{ActivationName, Count, Size, heads, unsupported},
};

const EPSILON: f32 = 1e-5;
const CONVOLUTIONS: [Window; 3] = [Window::new(127, 64), Window::new(7, 3), Window::new(3, 2)];
/// It was trained on clips of up to 30 s.
const MAX_SAMPLES: usize = 30 * 16_000;

#[derive(Deserialize)]
struct Config {
    vocab_size: Size,
    hidden_size: Size,
    intermediate_size: Size,
    max_position_embeddings: Size,
    encoder_num_hidden_layers: Count,
    encoder_num_attention_heads: Count,
    encoder_num_key_value_heads: Option<Count>,
    #[serde(with = "ActivationName")]
    encoder_hidden_act: Activation,
    decoder_num_hidden_layers: Count,
    decoder_num_attention_heads: Count,
    decoder_num_key_value_heads: Option<Count>,
    #[serde(with = "ActivationName")]
    decoder_hidden_act: Activation,
    #[serde(default)]
    attention_bias: bool,
    tie_word_embeddings: Option<bool>,
    decoder_start_token_id: u32,
    eos_token_id: u32,
    // The releases have the first two at the top level; transformers 5 saves them under the third.
    partial_rotary_factor: Option<f64>,
    rope_theta: Option<f32>,
    #[serde(alias = "rope_scaling")]
    rope_parameters: Option<RopeParameters>,
}

#[derive(Deserialize, Default, Clone)]
struct RopeParameters {
    partial_rotary_factor: Option<f64>,
    rope_theta: Option<f32>,
    rope_type: Option<String>,
}

impl Config {
    fn attention(&self, folder: &Path, query: Count, key_value: Option<Count>) -> Result<Attention, Error> {
        let (heads, nested) =
            (heads(folder, self.hidden_size, query, key_value)?, self.rope_parameters.clone().unwrap_or_default());
        let factor = nested.partial_rotary_factor.or(self.partial_rotary_factor).unwrap_or(0.9);
        let dims = (heads.dim as f64 * factor) as usize;
        if !(1..=heads.dim / 2 * 2).contains(&dims) || nested.rope_type.is_some_and(|kind| kind != "default") {
            return Err(unsupported(folder, "only unscaled rotary positions within each head are supported".into()));
        }
        let rope = Rope::new(Pairing::Adjacent, dims, nested.rope_theta.or(self.rope_theta).unwrap_or(10_000.0));
        let bias = bias_if(self.attention_bias);
        let spec = AttentionSpec { rope: Some(rope), ..AttentionSpec::new(heads) };
        Ok(Attention::new(spec, [bias, bias, bias, Bias::No], "o_proj"))
    }
}

fn norm<'b>(module: Module<'b>, x: Value<'b>) -> Value<'b> {
    module.norm(x, NormKind::Layer, Bias::No, EPSILON)
}

fn encoder<'b>(config: &Config, attention: &Attention, encoder: Module<'b>, samples: Value<'b>) -> Value<'b> {
    let width = config.hidden_size.0;
    let x = encoder.at("conv1").conv1d(samples, width, CONVOLUTIONS[0], Bias::No).activate(Activation::Tanh);
    let x = encoder.at("groupnorm").group_norm(x, EPSILON);
    let x = encoder.at("conv2").conv1d(x, 2 * width, CONVOLUTIONS[1], Bias::Yes).activate(Activation::Gelu);
    let mut x = encoder.at("conv3").conv1d(x, width, CONVOLUTIONS[2], Bias::Yes).activate(Activation::Gelu);
    for index in 0..config.encoder_num_hidden_layers.0 {
        let layer = encoder.at("layers").at(index);
        x = x + attention.bidirectional(&layer.at("self_attn"), norm(layer.at("input_layernorm"), x));
        let normed = norm(layer.at("post_attention_layernorm"), x);
        x = x + mlp(&layer.at("mlp"), normed, config.intermediate_size.0, config.encoder_hidden_act);
    }
    norm(encoder.at("layer_norm"), x)
}

/// The last row's final hidden state, and each layer's cross-attention.
fn decoder<'b>(
    config: &Config,
    attention: &Attention,
    decoder: &Module<'b>,
    memory: Value<'b>,
) -> (Value<'b>, Vec<Cross<'b>>) {
    let width = config.hidden_size.0;
    let embedding = decoder.at("embed_tokens").tensor("weight", &[config.vocab_size.0, width]);
    let (mut x, mut crosses) = (decoder.builder().tokens().lookup(&[(embedding, Index::Token)]), Vec::new());
    for index in 0..config.decoder_num_hidden_layers.0 {
        let layer = decoder.at("layers").at(index);
        x = x + attention.causal(&layer.at("self_attn"), norm(layer.at("input_layernorm"), x));
        let (heard, cross) =
            attention.cross(&layer.at("encoder_attn"), norm(layer.at("post_attention_layernorm"), x), memory);
        x = x + heard;
        crosses.push(cross);
        let normed = norm(layer.at("final_layernorm"), x);
        let (value, gate) = layer.at("mlp.fc1").linear(normed, 2 * config.intermediate_size.0, Bias::Yes).halves();
        x = x + layer.at("mlp.fc2").linear(gate.activate(config.decoder_hidden_act) * value, width, Bias::Yes);
    }
    (norm(decoder.at("norm"), x.last()), crosses)
}

pub fn describe(folder: &Path, checkpoint: &Checkpoint) -> Result<Recognizer, Error> {
    let config: Config = read_json(&folder.join(CONFIG_FILE))?;
    let builder = Builder::new(checkpoint);
    let model = builder.root().at("model");

    let attention = config.attention(folder, config.encoder_num_attention_heads, config.encoder_num_key_value_heads)?;
    let hidden = encoder(&config, &attention, model.at("encoder"), builder.input(1));
    let attention = config.attention(folder, config.decoder_num_attention_heads, config.decoder_num_key_value_heads)?;
    let (last, crosses) = decoder(&config, &attention, &model.at("decoder"), hidden);
    let head = if config.tie_word_embeddings == Some(false) { "proj_out" } else { "model.decoder.embed_tokens" };
    let logits = builder.root().at(head).linear(last, config.vocab_size.0, Bias::No);

    let span = CONVOLUTIONS.iter().fold(MAX_SAMPLES, |rows, window| window.rows(rows));
    let (programs, curated) = Programs::new(&builder, (hidden, logits), &crosses, &[], &[], span);
    Ok(Recognizer {
        graph: builder.finish()?,
        programs,
        front_end: FrontEnd::Waveform {
            least: CONVOLUTIONS.iter().rfold(1, |rows, window| (rows - 1) * window.stride + window.taps),
        },
        max_samples: MAX_SAMPLES,
        max_positions: config.max_position_embeddings.0,
        start: config.decoder_start_token_id,
        end: config.eos_token_id,
        banned_first: [None; 2],
        prompts: None,
        alignment: Alignment { span, hop: CONVOLUTIONS.iter().map(|window| window.stride).product(), curated },
    })
}
