//! Whisper: two convolutions over a 30 s spectrogram, and transformers with stored positions. A prompt of control
//! tokens selects the language and the task.

use std::{collections::BTreeMap, path::Path};

use antiphon_graph::{Activation, AttentionSpec, Bias, Builder, Index, Module, NormKind, Value, Window};
use antiphon_weights::{Checkpoint, read_json};
use serde::Deserialize;

use crate::{
    Alignment, CONFIG_FILE, Error, FrontEnd, GENERATION_FILE, Programs, Prompts, Recognizer,
    blocks::{Attention, Cross, mlp},
    config::{ActivationName, Count, Size, heads},
    recognizer::MEL_HOP,
};

const EPSILON: f32 = 1e-5;
/// Spectrogram frames per encoder row.
const STRIDE: usize = 2;

#[derive(Deserialize)]
struct Config {
    vocab_size: Size,
    d_model: Size,
    num_mel_bins: Size<512>,
    max_source_positions: Size<15_000>,
    max_target_positions: Size,
    encoder_layers: Count,
    encoder_attention_heads: Count,
    encoder_ffn_dim: Size,
    decoder_layers: Count,
    decoder_attention_heads: Count,
    decoder_ffn_dim: Size,
    #[serde(with = "ActivationName")]
    activation_function: Activation,
    tie_word_embeddings: Option<bool>,
    decoder_start_token_id: u32,
    eos_token_id: u32,
}

impl Config {
    /// In 8 bits throughout, Whisper tiny makes measurably more word errors than in f32, and wider models do not.
    /// Most of its rounding error comes from the encoder's first attention and from the decoder's layers.
    fn is_fragile(&self) -> bool {
        self.d_model.0 < 512
    }
}

#[derive(Deserialize)]
struct Generation {
    no_timestamps_token_id: u32,
    #[serde(default)]
    lang_to_id: BTreeMap<String, u32>,
    #[serde(default)]
    task_to_id: BTreeMap<String, u32>,
    is_multilingual: Option<bool>,
    suppress_tokens: Option<Vec<u32>>,
    begin_suppress_tokens: Option<Vec<u32>>,
    alignment_heads: Option<Vec<(usize, usize)>>,
}

impl Generation {
    fn prompts(&self) -> Prompts {
        let multilingual = self.is_multilingual != Some(false);
        let language = |(name, &token): (&String, _)| (name.trim_matches(['<', '|', '>']).into(), token);
        let task = |name| self.task_to_id.get(name).copied().filter(|_| multilingual);
        Prompts {
            languages: self.lang_to_id.iter().filter(|_| multilingual).map(language).collect(),
            transcribe: task("transcribe"),
            translate: task("translate"),
            no_timestamps: self.no_timestamps_token_id,
            // No config names it, but it has this place in every release.
            no_speech: self.no_timestamps_token_id.saturating_sub(1),
        }
    }
}

fn attention(folder: &Path, config: &Config, count: Count) -> Result<Attention, Error> {
    let spec = AttentionSpec::new(heads(folder, config.d_model, count, None)?);
    Ok(Attention::new(spec, [Bias::Yes, Bias::No, Bias::Yes, Bias::Yes], "out_proj"))
}

fn norm<'b>(module: Module<'b>, x: Value<'b>) -> Value<'b> {
    module.norm(x, NormKind::Layer, Bias::Yes, EPSILON)
}

fn encoder<'b>(config: &Config, attention: &Attention, encoder: Module<'b>, mel: Value<'b>) -> Value<'b> {
    let (width, window) = (config.d_model.0, |stride| Window { padding: 1, ..Window::new(3, stride) });
    let x = encoder.at("conv1").conv1d(mel, width, window(1), Bias::Yes).activate(Activation::Gelu);
    let x = encoder.at("conv2").conv1d(x, width, window(STRIDE), Bias::Yes).activate(Activation::Gelu);
    let positions = encoder.at("embed_positions").tensor("weight", &[config.max_source_positions.0, width]);
    let mut x = x + x.lookup(&[(positions, Index::Position)]);
    for index in 0..config.encoder_layers.0 {
        let layer = encoder.at("layers").at(index);
        x = x + attention.bidirectional(
            &layer.at("self_attn").sensitive(config.is_fragile() && index == 0),
            norm(layer.at("self_attn_layer_norm"), x),
        );
        x = x + mlp(
            &layer,
            norm(layer.at("final_layer_norm"), x),
            config.encoder_ffn_dim.0,
            config.activation_function,
        );
    }
    norm(encoder.at("layer_norm"), x)
}

/// The last row's final hidden state, and each layer's cross-attention.
fn decoder<'b>(
    config: &Config,
    attention: &Attention,
    decoder: Module<'b>,
    memory: Value<'b>,
) -> (Value<'b>, Vec<Cross<'b>>) {
    let table = |name, rows: Size| decoder.at(name).tensor("weight", &[rows.0, config.d_model.0]);
    let mut x = decoder.builder().tokens().lookup(&[
        (table("embed_tokens", config.vocab_size), Index::Token),
        (table("embed_positions", config.max_target_positions), Index::Position),
    ]);
    let mut crosses = Vec::new();
    for index in 0..config.decoder_layers.0 {
        let layer = decoder.at("layers").at(index).sensitive(config.is_fragile());
        x = x + attention.causal(&layer.at("self_attn"), norm(layer.at("self_attn_layer_norm"), x));
        let (heard, cross) =
            attention.cross(&layer.at("encoder_attn"), norm(layer.at("encoder_attn_layer_norm"), x), memory);
        x = x + heard;
        crosses.push(cross);
        x = x + mlp(
            &layer,
            norm(layer.at("final_layer_norm"), x),
            config.decoder_ffn_dim.0,
            config.activation_function,
        );
    }
    (norm(decoder.at("layer_norm"), x.last()), crosses)
}

pub fn describe(folder: &Path, checkpoint: &Checkpoint) -> Result<Recognizer, Error> {
    let config: Config = read_json(&folder.join(CONFIG_FILE))?;
    let generation: Generation = read_json(&folder.join(GENERATION_FILE))?;
    let builder = Builder::new(checkpoint);
    let (model, bins) = (builder.root().at("model"), config.num_mel_bins.0);

    let hidden = encoder(
        &config,
        &attention(folder, &config, config.encoder_attention_heads)?,
        model.at("encoder"),
        builder.input(bins),
    );
    let (last, crosses) =
        decoder(&config, &attention(folder, &config, config.decoder_attention_heads)?, model.at("decoder"), hidden);
    let head = if config.tie_word_embeddings == Some(false) { "proj_out" } else { "model.decoder.embed_tokens" };
    let logits = builder.root().at(head).linear(last, config.vocab_size.0, Bias::No);

    let (span, prompts) = (config.max_source_positions.0, generation.prompts());
    let (suppressed, heads) =
        (generation.suppress_tokens.unwrap_or_default(), generation.alignment_heads.unwrap_or_default());
    let (programs, curated) = Programs::new(&builder, (hidden, logits), &crosses, &suppressed, &heads, span);
    let banned_first = generation.begin_suppress_tokens.unwrap_or_default();
    Ok(Recognizer {
        graph: builder.finish()?,
        programs,
        front_end: FrontEnd::LogMel { bins, frames: span * STRIDE },
        max_samples: span * STRIDE * MEL_HOP,
        max_positions: config.max_target_positions.0,
        start: config.decoder_start_token_id,
        end: config.eos_token_id,
        banned_first: [0, 1].map(|at| banned_first.get(at).copied()),
        prompts: Some(prompts),
        alignment: Alignment { span, hop: STRIDE * MEL_HOP, curated },
    })
}
