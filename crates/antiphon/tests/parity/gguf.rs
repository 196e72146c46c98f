//! Converting a fixture to GGUF by the conventions of llama.cpp's converter.

use std::{f64::consts::TAU, fs};

use half::f16;
use serde_json::{Map, Value, json};

use crate::fixture::{Fixture, Tensors, Written};

const ALIGNMENT: usize = 32;

/// What the matrices are stored as.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Types {
    F32,
    /// Q8_0, Q4_0 and F16, each chosen by the tensor's name.
    Mixed,
}

/// Each part of a name in transformers, and what replaces it. The first to match wins.
#[rustfmt::skip]
const NAMES: [(&str, &str); 32] = [
    ("model.embed_tokens", "token_embd"), ("model.norm", "output_norm"), ("lm_head", "output"),
    ("input_layernorm", "attn_norm"), ("post_attention_layernorm", "ffn_norm"),
    ("self_attn.q_proj", "attn_q"), ("self_attn.k_proj", "attn_k"), ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"), ("self_attn.q_norm", "attn_q_norm"), ("self_attn.k_norm", "attn_k_norm"),
    ("linear_attn.in_proj_qkv", "attn_qkv"), ("linear_attn.in_proj_z", "attn_gate"),
    ("linear_attn.in_proj_a", "ssm_alpha"), ("linear_attn.in_proj_b", "ssm_beta"), ("linear_attn.conv1d", "ssm_conv1d"),
    ("linear_attn.A_log", "ssm_a"), ("linear_attn.dt_bias", "ssm_dt.bias"), ("linear_attn.norm", "ssm_norm"),
    ("linear_attn.out_proj", "ssm_out"),
    ("mlp.gate_proj", "ffn_gate"), ("mlp.up_proj", "ffn_up"), ("mlp.down_proj", "ffn_down"), ("mlp.gate", "ffn_gate_inp"),
    ("mlp.experts.gate_up_proj", "ffn_gate_up_exps.weight"), ("mlp.experts.gate_proj", "ffn_gate_exps.weight"),
    ("mlp.experts.up_proj", "ffn_up_exps.weight"), ("mlp.experts.down_proj", "ffn_down_exps.weight"),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"), ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_expert.up_proj", "ffn_up_shexp"), ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
];

pub struct Gguf {
    pub architecture: String,
    /// Without the architecture before each key.
    pub settings: Map<String, Value>,
    pub tensors: Tensors,
}

pub fn convert(fixture: &Fixture, weights: Tensors, is_newer: bool) -> Gguf {
    let mut gguf =
        Gguf { architecture: fixture.family().replace('_', ""), settings: settings(fixture), tensors: [].into() };
    for (name, (mut shape, mut values)) in weights {
        change_conventions(fixture, &name, &shape, &mut values);
        shape.retain(|&len| len > 1);
        if let Some(experts) = name.strip_suffix("gate_up_proj").filter(|_| !is_newer) {
            shape[1] /= 2;
            for (skipped, part) in ["gate_proj", "up_proj"].into_iter().enumerate() {
                let own = values.chunks(shape[1] * shape[2]).skip(skipped).step_by(2).flatten().copied();
                gguf.tensors.insert(renamed(fixture, &format!("{experts}{part}")), (shape.clone(), own.collect()));
            }
        } else {
            gguf.tensors.insert(renamed(fixture, &name), (shape, values));
        }
    }
    if fixture.config["rope_scaling"]["rope_type"] == "llama3" {
        let divisors = llama3_divisors(fixture);
        gguf.tensors.insert("rope_freqs.weight".into(), (vec![divisors.len()], divisors));
    }
    if is_newer {
        let layers = fixture.size("num_hidden_layers");
        gguf.settings.extend([("block_count".into(), (layers + 1).into()), ("nextn_predict_layers".into(), 1.into())]);
        gguf.tensors.insert(format!("blk.{layers}.nextn.enorm.weight"), (vec![1], vec![1.0]));
    }
    gguf
}

fn head_dim(fixture: &Fixture) -> usize {
    let even_share = fixture.size("hidden_size") / fixture.size("num_attention_heads");
    fixture.config["head_dim"].as_u64().map_or(even_share, |dim| dim as usize)
}

fn settings(fixture: &Fixture) -> Map<String, Value> {
    let (config, dim) = (&fixture.config, head_dim(fixture));
    let (rope, scaling) = (&config["rope_parameters"], &config["rope_scaling"]);
    let values = config
        .get("linear_value_head_dim")
        .map(|_| fixture.size("linear_value_head_dim") * fixture.size("linear_num_value_heads"));
    let sections = rope["mrope_section"].as_array().map(|sections| [&sections[..], &[0.into()]].concat());
    let Value::Object(mut settings) = json!({
        "vocab_size": config["vocab_size"],
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config.get("intermediate_size").filter(|_| config["num_experts"].is_null()),
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config["head_dim"],
        "attention.value_length": config["head_dim"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"].as_f64().unwrap_or(1e-6),
        "rope.freq_base": rope["rope_theta"].as_f64().or(config["rope_theta"].as_f64()),
        "rope.dimension_count": (dim as f64 * rope["partial_rotary_factor"].as_f64().unwrap_or(1.0)) as usize,
        "rope.dimension_sections": sections,
        "rope.scaling.type": scaling["type"],
        "rope.scaling.factor": scaling.get("type").and(scaling.get("factor")),
        "full_attention_interval": fixture.is_qwen35().then_some(4),
        "ssm.group_count": config["linear_num_key_heads"],
        "ssm.time_step_rank": config["linear_num_value_heads"],
        "ssm.state_size": config["linear_key_head_dim"],
        "ssm.inner_size": values,
        "ssm.conv_kernel": config["linear_conv_kernel_dim"],
        "expert_count": config["num_experts"],
        "expert_used_count": config["num_experts_per_tok"],
        "expert_feed_forward_length": config["moe_intermediate_size"],
        "expert_shared_feed_forward_length": config["shared_expert_intermediate_size"],
    }) else {
        unreachable!()
    };
    settings.retain(|_, value| !value.is_null());
    settings
}

fn renamed(fixture: &Fixture, name: &str) -> String {
    let (from, to) = NAMES.into_iter().find(|(from, _)| name.contains(from)).unwrap();
    let to = if to == "ffn_norm" && fixture.is_qwen35() { "post_attention_norm" } else { to };
    name.replace(from, to).replace("model.layers.", "blk.")
}

fn change_conventions(fixture: &Fixture, name: &str, shape: &[usize], values: &mut [f32]) {
    let row_len = values.len() / shape[0];
    if fixture.family() == "llama" && (name.contains("q_proj") || name.contains("k_proj")) {
        values.chunks_mut(head_dim(fixture) * row_len).for_each(|head| interleave(head, 2, row_len));
    }
    let Some((_, part)) = name.split_once("linear_attn.") else {
        if fixture.is_qwen35() && name.ends_with("norm.weight") {
            values.iter_mut().for_each(|value| *value += 1.0);
        }
        return;
    };
    let [key_heads, value_heads, dim] =
        ["linear_num_key_heads", "linear_num_value_heads", "linear_value_head_dim"].map(|key| fixture.size(key));
    match part.trim_end_matches(".weight") {
        "in_proj_qkv" | "conv1d" | "in_proj_z" => {
            interleave(&mut values[(shape[0] - value_heads * dim) * row_len..], key_heads, dim * row_len);
        }
        "in_proj_a" | "in_proj_b" | "A_log" | "dt_bias" => interleave(values, key_heads, row_len),
        "out_proj" => values.chunks_mut(row_len).for_each(|row| interleave(row, key_heads, dim)),
        _ => {}
    }
    if part == "A_log" {
        values.iter_mut().for_each(|value| *value = -value.exp());
    }
}

/// Views `values` as [groups, items, len] and swaps the first two dimensions.
fn interleave(values: &mut [f32], groups: usize, len: usize) {
    let original = values.to_vec();
    for (group, items) in original.chunks(original.len() / groups).enumerate() {
        for (index, item) in items.chunks(len).enumerate() {
            values[(index * groups + group) * len..][..len].copy_from_slice(item);
        }
    }
}

fn llama3_divisors(fixture: &Fixture) -> Vec<f32> {
    let [factor, low, high, context] =
        ["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"]
            .map(|key| fixture.config["rope_scaling"][key].as_f64().unwrap());
    let (dim, theta) = (head_dim(fixture), fixture.config["rope_theta"].as_f64().unwrap());
    let divisor = |channel: usize| {
        let wavelength = TAU * theta.powf(channel as f64 / dim as f64);
        let smooth = ((context / wavelength - low) / (high - low)).clamp(0.0, 1.0);
        (1.0 / ((1.0 - smooth) / factor + smooth)) as f32
    };
    (0..dim).step_by(2).map(divisor).collect()
}

impl Gguf {
    pub fn write(&self, types: Types) -> Written {
        let general = [("general.architecture", &*self.architecture), ("tokenizer.ggml.model", "none")];
        let own = self.settings.iter().map(|(key, value)| (format!("{}.{key}", self.architecture), value.clone()));
        let fields: Vec<(String, Value)> =
            general.map(|(key, text)| (key.into(), text.into())).into_iter().chain(own).collect();

        let mut header = [&b"GGUF\x03\0\0\0"[..], &long(self.tensors.len()), &long(fields.len())].concat();
        fields.iter().for_each(|(key, value)| header.extend([string(key), field(value)].concat()));
        let mut data = Vec::new();
        for (name, (shape, values)) in &self.tensors {
            let is_matrix = shape.len() > 1 && shape[shape.len() - 1].is_multiple_of(32) && !name.contains("gate_inp");
            let (kind, bytes) = match name.bytes().map(usize::from).sum::<usize>() % 3 {
                _ if types == Types::F32 || !is_matrix => (0u32, bytemuck::cast_slice(values).to_vec()),
                0 => (1, values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect()),
                1 => (2, values.chunks(32).flat_map(q4_0).collect()),
                _ => (8, values.chunks(32).flat_map(q8_0).collect()),
            };
            header.extend([string(name), (shape.len() as u32).to_le_bytes().into()].concat());
            header.extend(
                shape.iter().rev().flat_map(|&len| long(len)).chain(kind.to_le_bytes()).chain(long(data.len())),
            );
            data.extend(bytes);
            data.resize(data.len().next_multiple_of(ALIGNMENT), 0);
        }
        header.resize(header.len().next_multiple_of(ALIGNMENT), 0);
        header.append(&mut data);
        Written::new("model.gguf", |path| fs::write(path, header).unwrap())
    }
}

fn long(value: usize) -> [u8; 8] {
    (value as u64).to_le_bytes()
}

fn string(text: &str) -> Vec<u8> {
    [&long(text.len()), text.as_bytes()].concat()
}

/// A value after its type. Arrays are of i32.
fn field(value: &Value) -> Vec<u8> {
    let integer = |value: &Value| (value.as_u64().unwrap() as u32).to_le_bytes();
    let (kind, bytes): (u32, Vec<u8>) = match value {
        Value::String(text) => (8, string(text)),
        Value::Array(items) => {
            (9, [5, 0, 0, 0].into_iter().chain(long(items.len())).chain(items.iter().flat_map(integer)).collect())
        }
        _ if value.is_u64() => (4, integer(value).into()),
        _ => (6, (value.as_f64().unwrap() as f32).to_le_bytes().into()),
    };
    [&kind.to_le_bytes(), &bytes[..]].concat()
}

/// A block's scale as stored, and its values as multiples of that, up to `most`.
fn levels(block: &[f32], most: f32) -> ([u8; 2], Vec<i8>) {
    let scale = f16::from_f32(block.iter().fold(0.0, |largest, value| value.abs().max(largest)) / most);
    (scale.to_le_bytes(), block.iter().map(|value| (value / scale.to_f32()).round().clamp(-most, most) as i8).collect())
}

fn q8_0(block: &[f32]) -> Vec<u8> {
    let (scale, levels) = levels(block, 127.0);
    scale.into_iter().chain(levels.into_iter().map(i8::cast_unsigned)).collect()
}

fn q4_0(block: &[f32]) -> Vec<u8> {
    let (scale, levels) = levels(block, 7.0);
    scale.into_iter().chain((0..16).map(|i| (levels[i] + 8) as u8 | ((levels[i + 16] + 8) as u8) << 4)).collect()
}
