//! A language model as llama.cpp's converter writes it. Besides names, four things differ from the original:
//!
//! - Qwen3.5's norms have their 1 added, and `ssm_a` is the rate of decay itself.
//! - DeltaNet's value heads are reordered, so that they take the key heads in turn.
//! - Llama's query and key rows are reordered, so that neighbours rotate together.
//! - Llama 3's scaling of rotary positions is a tensor of divisors.

use std::path::Path;

use antiphon_graph::{AttentionSpec, DeltaSpec, Heads, Pairing, Rope, Sharing};
use antiphon_weights::{Checkpoint, Metadata};
use serde_json::Value;

use super::{
    Config, EMBEDDING, HEAD, MOST_CHANNELS, MOST_EXPERTS, MOST_HEAD_DIM, MOST_HEADS, MOST_LAYERS, MOST_POSITIONS,
    MOST_TAPS, rope,
};
use crate::{
    Error, Family,
    blocks::{Attention, Decoder, DeltaNet, ExpertStorage, Experts, FeedForward, Mixer, RmsNorm, bias_if},
    settings::{Settings, is_off},
};

const ROPE_DIVISORS: &str = "rope_freqs.weight";

/// The stored name of the tensor that transformers calls `name`.
fn stored_name(name: &str, family: Family) -> String {
    let (module, suffix) = name.split_at(name.rfind(".weight").or(name.rfind(".bias")).unwrap_or(name.len()));
    let Some((layer, module)) = module.strip_prefix("model.layers.").and_then(|rest| rest.split_once('.')) else {
        let stored = match module {
            EMBEDDING => "token_embd",
            HEAD => "output",
            "model.norm" => "output_norm",
            other => other,
        };
        return format!("{stored}{suffix}");
    };
    let stored = match module {
        "input_layernorm" => "attn_norm",
        "post_attention_layernorm" if family.is_qwen35() => "post_attention_norm",
        "post_attention_layernorm" => "ffn_norm",
        "self_attn.q_proj" => "attn_q",
        "self_attn.k_proj" => "attn_k",
        "self_attn.v_proj" => "attn_v",
        "self_attn.o_proj" => "attn_output",
        "self_attn.q_norm" => "attn_q_norm",
        "self_attn.k_norm" => "attn_k_norm",
        "linear_attn.in_proj_qkv" => "attn_qkv",
        "linear_attn.in_proj_z" => "attn_gate",
        "linear_attn.in_proj_a" => "ssm_alpha",
        "linear_attn.in_proj_b" => "ssm_beta",
        "linear_attn.conv1d" => "ssm_conv1d",
        "linear_attn.A_log" => "ssm_a",
        "linear_attn.dt_bias" => "ssm_dt.bias",
        "linear_attn.norm" => "ssm_norm",
        "linear_attn.out_proj" => "ssm_out",
        "mlp.gate_proj" => "ffn_gate",
        "mlp.up_proj" => "ffn_up",
        "mlp.down_proj" => "ffn_down",
        "mlp.gate" => "ffn_gate_inp",
        "mlp.experts.gate_up_proj" => "ffn_gate_up_exps.weight",
        "mlp.experts.gate_proj" => "ffn_gate_exps.weight",
        "mlp.experts.up_proj" => "ffn_up_exps.weight",
        "mlp.experts.down_proj" => "ffn_down_exps.weight",
        "mlp.shared_expert_gate" => "ffn_gate_inp_shexp",
        "mlp.shared_expert.gate_proj" => "ffn_gate_shexp",
        "mlp.shared_expert.up_proj" => "ffn_up_shexp",
        "mlp.shared_expert.down_proj" => "ffn_down_shexp",
        _ => return name.into(),
    };
    format!("blk.{layer}.{stored}{suffix}")
}

pub(super) fn read(path: &Path, metadata: &Metadata, checkpoint: &Checkpoint) -> Result<(Config, Checkpoint), Error> {
    let (family, architecture) = Family::of_gguf(path, metadata)?;
    let settings = Settings::from_gguf(path, metadata, format!("{architecture}."));
    settings.check(|key, value| is_supported(key, value, family))?;
    let checkpoint = checkpoint.renamed(move |name| stored_name(name, family));

    let embedding = stored_name(&format!("{EMBEDDING}.weight"), family);
    let vocabulary = match checkpoint.entries().get(&embedding).map(|entry| &entry.shape[..]) {
        Some(&[rows @ 1..=MOST_CHANNELS, _]) => rows,
        _ => return Err(settings.error(format!("it has no usable {embedding}"))),
    };
    let end_token = |kind| metadata.integer(&format!("tokenizer.ggml.{kind}_token_id"));
    let width = settings.size::<MOST_CHANNELS>("embedding_length", None)?;
    let config = Config {
        family,
        width,
        vocabulary,
        context: settings.size::<MOST_POSITIONS>("context_length", None)?,
        head: if checkpoint.stores(&format!("{HEAD}.weight")) { HEAD } else { EMBEDDING },
        end_tokens: ["eos", "eot", "eom"].into_iter().filter_map(end_token).collect(),
        decoder: decoder(&settings, family, width, &checkpoint)?,
    };
    Ok((config, checkpoint))
}

/// Refuses a file with a tensor that the model has not read, since llama.cpp would have applied it. Blocks after the
/// last layer only draft tokens.
pub(super) fn check_all_read(path: &Path, checkpoint: &Checkpoint, config: &Config) -> Result<(), Error> {
    if checkpoint.metadata().is_none() {
        return Ok(());
    }
    let requested = checkpoint.requested();
    let block = |name: &str| name.strip_prefix("blk.")?.split_once('.')?.0.parse::<usize>().ok();
    let drafts = |name| block(name).is_some_and(|block| block >= config.decoder.mixers.len());
    match checkpoint.entries().keys().find(|name| !requested.contains_key(*name) && !drafts(name)) {
        Some(name) => Err(Error::Unsupported { path: path.into(), cause: format!("tensor {name} is not supported") }),
        None => Ok(()),
    }
}

fn is_supported(key: &str, value: &Value, family: Family) -> bool {
    match key {
        "expert_count" => family == Family::Qwen35Moe || is_off(value),
        "rope.scaling.type" => value == "linear" || is_off(value),
        "attention.causal" | "expert_weights_norm" => value == true,
        // The first gating function is the softmax.
        "rope.scaling.attn_factor" | "expert_weights_scale" | "expert_gating_func" => value == 1.0 || is_off(value),
        "attention.sliding_window" | "attention.max_alibi_bias" | "attention.clamp_kqv" | "attention.scale" => {
            is_off(value)
        }
        "pooling_type" | "logit_scale" | "residual_scale" | "embedding_scale" => is_off(value),
        _ => !key.starts_with("attention.indexer.") && !key.ends_with("softcapping"),
    }
}

fn decoder(settings: &Settings, family: Family, width: usize, checkpoint: &Checkpoint) -> Result<Decoder, Error> {
    let norm = RmsNorm { epsilon: settings.positive("attention.layer_norm_rms_epsilon", None)?, adds_one: false };
    let query = settings.size::<MOST_HEADS>("attention.head_count", None)?;
    let heads = Heads {
        query,
        key_value: settings.size::<MOST_HEADS>("attention.head_count_kv", Some(query))?,
        dim: settings.size::<MOST_HEAD_DIM>("attention.key_length", Some(width / query))?,
    };
    if settings.size::<MOST_HEAD_DIM>("attention.value_length", Some(heads.dim))? != heads.dim {
        return Err(settings.unsupported("attention.value_length"));
    }

    let blocks = settings.size::<MOST_LAYERS>("block_count", None)?;
    let layers = blocks.checked_sub(settings.get("nextn_predict_layers")?.unwrap_or(0)).filter(|&layers| layers > 0);
    let layers = layers.ok_or_else(|| settings.unsupported("nextn_predict_layers"))?;
    let in_layer = |layer, name: &str| checkpoint.stores(&format!("model.layers.{layer}.{name}"));
    let in_any_layer = |name: &str| (0..layers).any(|layer| in_layer(layer, name));
    let mixer = |layer| match family.is_qwen35() && !in_layer(layer, "self_attn.q_proj.weight") {
        true => delta_net(settings, norm.epsilon).map(Mixer::Delta),
        false => Ok(Mixer::Attention),
    };

    let rope = Some(scaled_rope(settings, family, heads.dim, checkpoint)?);
    let biases = ["q", "k", "v", "o"].map(|name| bias_if(in_any_layer(&format!("self_attn.{name}_proj.bias"))));
    let attention = Attention {
        head_norm: (family != Family::Llama).then_some(norm),
        gated: family.is_qwen35(),
        ..Attention::new(AttentionSpec { rope, ..AttentionSpec::new(heads) }, biases, "o_proj")
    };
    let feed_forward = if family == Family::Qwen35Moe {
        let is_fused = in_any_layer("mlp.experts.gate_up_proj");
        FeedForward::Experts(Experts {
            count: settings.size::<MOST_EXPERTS>("expert_count", None)?,
            chosen: settings.size::<MOST_EXPERTS>("expert_used_count", None)?,
            inner: settings.size::<MOST_CHANNELS>("expert_feed_forward_length", None)?,
            shared_inner: settings.size::<MOST_CHANNELS>("expert_shared_feed_forward_length", None)?,
            storage: if is_fused { ExpertStorage::Fused } else { ExpertStorage::Stacked },
        })
    } else {
        let inner = settings.size::<MOST_CHANNELS>("feed_forward_length", None)?;
        FeedForward::Dense { inner, bias: bias_if(in_any_layer("mlp.down_proj.bias")) }
    };
    let decoder = Decoder { norm, mixers: (0..layers).map(mixer).collect::<Result<_, _>>()?, attention, feed_forward };
    decoder.fault().map_or(Ok(decoder), |fault| Err(settings.error(fault)))
}

fn delta_net(settings: &Settings, epsilon: f32) -> Result<DeltaNet, Error> {
    let value_heads = settings.size::<MOST_HEADS>("ssm.time_step_rank", None)?;
    let values = settings.size::<MOST_CHANNELS>("ssm.inner_size", None)?;
    if !values.is_multiple_of(value_heads) || values / value_heads > MOST_HEAD_DIM {
        return Err(settings.unsupported("ssm.inner_size"));
    }
    let spec = DeltaSpec {
        key_heads: settings.size::<MOST_HEADS>("ssm.group_count", None)?,
        value_heads,
        key_dim: settings.size::<MOST_HEAD_DIM>("ssm.state_size", None)?,
        value_dim: values / value_heads,
        taps: settings.size::<MOST_TAPS>("ssm.conv_kernel", None)?,
        sharing: Sharing::Tiled,
    };
    Ok(DeltaNet { spec, epsilon, stores_rate: true })
}

fn scaled_rope(settings: &Settings, family: Family, head_dim: usize, checkpoint: &Checkpoint) -> Result<Rope, Error> {
    let pairing = if family == Family::Llama { Pairing::Adjacent } else { Pairing::Halves };
    let dims = settings.size::<MOST_HEAD_DIM>("rope.dimension_count", Some(head_dim))?;
    let mut rope = rope(settings, pairing, dims, head_dim, settings.positive("rope.freq_base", Some(10_000.0))?)?;
    let factor = match settings.get::<String>("rope.scaling.type")?.as_deref() {
        Some("none") => 1.0,
        _ => settings.positive("rope.scaling.factor", Some(settings.positive("rope.scale_linear", Some(1.0))?))?,
    };
    let divisors = match checkpoint.stores(ROPE_DIVISORS) {
        true => checkpoint.get(ROPE_DIVISORS, &[dims / 2])?.to_vec(),
        false => vec![1.0; dims / 2],
    };
    rope.frequencies.iter_mut().zip(divisors).for_each(|(frequency, divisor)| *frequency /= factor * divisor);
    Ok(rope)
}
