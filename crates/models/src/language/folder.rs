//! A language model as transformers saves it.

use std::{f32::consts::TAU, path::Path};

use antiphon_graph::{AttentionSpec, DeltaSpec, Heads, Pairing, Rope, Sharing};
use antiphon_weights::Checkpoint;
use serde::Deserialize;
use serde_json::Value;

use super::{
    Config, EMBEDDING, HEAD, MOST_CHANNELS, MOST_EXPERTS, MOST_HEAD_DIM, MOST_HEADS, MOST_LAYERS, MOST_POSITIONS,
    MOST_TAPS, rope,
};
use crate::{
    CONFIG_FILE, Error, Family, GENERATION_FILE,
    blocks::{Attention, Decoder, DeltaNet, ExpertStorage, Experts, FeedForward, Mixer, RmsNorm, bias_if},
    settings::{Settings, is_off},
};

/// Where a checkpoint that also has a vision tower keeps the language model.
pub(super) const NESTED_PREFIX: &str = "model.language_model.";

pub(super) fn read(folder: &Path, checkpoint: &Checkpoint) -> Result<(Config, Checkpoint), Error> {
    let family = Family::of(folder)?;
    if !family.is_language_model() {
        return Err(family.wrong_job(folder, "chat"));
    }
    let outer = Settings::read(folder.join(CONFIG_FILE))?;
    let nested = outer.section("text_config")?;
    let text = nested.as_ref().unwrap_or(&outer);
    outer.check(is_supported)?;
    text.check(is_supported)?;

    // Either form of config comes with either form of names.
    let stores_under = |prefix| checkpoint.stores(&format!("{prefix}embed_tokens.weight"));
    let is_nested = stores_under(NESTED_PREFIX) || nested.is_some() && !stores_under("model.");
    let checkpoint = checkpoint.renamed(move |name| match name.strip_prefix("model.") {
        Some(rest) if is_nested => format!("{NESTED_PREFIX}{rest}"),
        _ => name.into(),
    });

    let mut end_tokens = end_tokens_in(text)?;
    if folder.join(GENERATION_FILE).exists() {
        end_tokens.extend(end_tokens_in(&Settings::read(folder.join(GENERATION_FILE))?)?);
    }
    let is_tied = outer.get("tie_word_embeddings")?.unwrap_or(text.flag("tie_word_embeddings")?);
    let config = Config {
        family,
        width: text.size::<MOST_CHANNELS>("hidden_size", None)?,
        vocabulary: text.size::<MOST_CHANNELS>("vocab_size", None)?,
        context: text.size::<MOST_POSITIONS>("max_position_embeddings", None)?,
        head: if is_tied { EMBEDDING } else { HEAD },
        end_tokens,
        decoder: decoder(text, family, &checkpoint)?,
    };
    Ok((config, checkpoint))
}

fn is_supported(key: &str, value: &Value) -> bool {
    match key {
        "quantization_config" | "quantization" | "use_sliding_window" | "mlp_only_layers" => is_off(value),
        "attn_output_gate" | "norm_topk_prob" => value == true,
        "hidden_act" => value == "silu" || value == "swish",
        // Sparse attention.
        _ => !key.starts_with("index"),
    }
}

fn end_tokens_in(settings: &Settings) -> Result<Vec<u32>, Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a token or a list of them")]
    enum Tokens {
        One(u32),
        Several(Vec<u32>),
    }
    Ok(match settings.get("eos_token_id")? {
        Some(Tokens::One(token)) => vec![token],
        Some(Tokens::Several(tokens)) => tokens,
        None => Vec::new(),
    })
}

/// The Llama or Qwen3 stack that a part of another model's config describes.
pub(crate) fn plain_decoder(settings: &Settings, family: Family) -> Result<Decoder, Error> {
    settings.check(is_supported)?;
    decoder(settings, family, &Checkpoint::default())
}

fn decoder(text: &Settings, family: Family, checkpoint: &Checkpoint) -> Result<Decoder, Error> {
    let norm = RmsNorm { epsilon: text.positive("rms_norm_eps", Some(1e-6))?, adds_one: family.is_qwen35() };
    let query = text.size::<MOST_HEADS>("num_attention_heads", None)?;
    let even_share = text.size::<MOST_CHANNELS>("hidden_size", None)? / query;
    let heads = Heads {
        query,
        key_value: text.size::<MOST_HEADS>("num_key_value_heads", Some(query))?,
        dim: text.size::<MOST_HEAD_DIM>("head_dim", (family == Family::Llama).then_some(even_share))?,
    };
    let spec = AttentionSpec { rope: Some(scaled_rope(text, family, heads.dim)?), ..AttentionSpec::new(heads) };
    let attention = Attention {
        head_norm: (family != Family::Llama).then_some(norm),
        gated: family.is_qwen35(),
        ..Attention::new(spec, [bias_if(text.flag("attention_bias")?); 4], "o_proj")
    };
    let feed_forward = if family == Family::Qwen35Moe {
        let is_separate = checkpoint.stores("model.layers.0.mlp.experts.0.down_proj.weight");
        FeedForward::Experts(Experts {
            count: text.size::<MOST_EXPERTS>("num_experts", None)?,
            chosen: text.size::<MOST_EXPERTS>("num_experts_per_tok", None)?,
            inner: text.size::<MOST_CHANNELS>("moe_intermediate_size", None)?,
            shared_inner: text.size::<MOST_CHANNELS>("shared_expert_intermediate_size", None)?,
            storage: if is_separate { ExpertStorage::Separate } else { ExpertStorage::Fused },
        })
    } else {
        let bias = bias_if(text.flag("mlp_bias")?);
        FeedForward::Dense { inner: text.size::<MOST_CHANNELS>("intermediate_size", None)?, bias }
    };
    let decoder = Decoder { norm, mixers: mixers(text, family, norm.epsilon)?, attention, feed_forward };
    decoder.fault().map_or(Ok(decoder), |fault| Err(text.error(fault)))
}

fn mixers(text: &Settings, family: Family, epsilon: f32) -> Result<Vec<Mixer>, Error> {
    let layers = text.size::<MOST_LAYERS>("num_hidden_layers", None)?;
    let interval = text.size::<MOST_LAYERS>("full_attention_interval", Some(if family.is_qwen35() { 4 } else { 1 }))?;
    let usual = |layer: usize| if layer.is_multiple_of(interval) { "full_attention" } else { "linear_attention" };
    let kinds: Vec<String> =
        text.get("layer_types")?.unwrap_or_else(|| (1..=layers).map(usual).map(Into::into).collect());
    if kinds.len() != layers {
        return Err(text.error(format!("layer_types lists {} of {layers} layers", kinds.len())));
    }
    let mixer = |kind: &String| match kind.as_str() {
        "full_attention" => Ok(Mixer::Attention),
        "linear_attention" if family.is_qwen35() => {
            let spec = DeltaSpec {
                key_heads: text.size::<MOST_HEADS>("linear_num_key_heads", None)?,
                value_heads: text.size::<MOST_HEADS>("linear_num_value_heads", None)?,
                key_dim: text.size::<MOST_HEAD_DIM>("linear_key_head_dim", None)?,
                value_dim: text.size::<MOST_HEAD_DIM>("linear_value_head_dim", None)?,
                taps: text.size::<MOST_TAPS>("linear_conv_kernel_dim", None)?,
                sharing: Sharing::Grouped,
            };
            Ok(Mixer::Delta(DeltaNet { spec, epsilon, stores_rate: false }))
        }
        _ => Err(text.error(format!("layers of type {kind:?} are not supported"))),
    };
    kinds.iter().map(mixer).collect()
}

fn scaled_rope(text: &Settings, family: Family, head_dim: usize) -> Result<Rope, Error> {
    // Before transformers 5, the base and the share were at the top level, and the rest under `rope_scaling`.
    let nested = text.section("rope_scaling")?.or(text.section("rope_parameters")?);
    let scaling = nested.as_ref().unwrap_or(text);
    let either = |key, default| scaling.positive(key, Some(text.positive(key, Some(default))?));
    let share = either("partial_rotary_factor", if family.is_qwen35() { 0.25 } else { 1.0 })?;
    if share != 1.0 && !family.is_qwen35() {
        return Err(text.error("partial_rotary_factor is not supported in this family"));
    }
    let dims = (head_dim as f32 * share) as usize;
    let mut rope = rope(text, Pairing::Halves, dims, head_dim, either("rope_theta", 10_000.0)?)?;

    let key = if scaling.get::<Value>("rope_type")?.is_some() { "rope_type" } else { "type" };
    let number = |key| scaling.positive(key, None);
    match scaling.get::<String>(key)?.as_deref() {
        None | Some("default") => {}
        Some("linear") => {
            let factor = number("factor")?;
            rope.frequencies.iter_mut().for_each(|frequency| *frequency /= factor);
        }
        // Pairs that turned fewer than `low` times in the original context slow down by `factor`, those that turned
        // more than `high` times stay, and those between are blended.
        Some("llama3") => {
            let (factor, low, high) = (number("factor")?, number("low_freq_factor")?, number("high_freq_factor")?);
            let context = number("original_max_position_embeddings")?;
            for frequency in &mut rope.frequencies {
                let turns = context * *frequency / TAU;
                let kept = if turns >= high { 1.0 } else { ((turns - low) / (high - low).abs()).max(0.0) };
                *frequency *= kept + (1.0 - kept) / factor;
            }
        }
        Some(_) => return Err(scaling.unsupported(key)),
    }
    Ok(rope)
}
