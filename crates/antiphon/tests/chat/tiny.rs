//! Tiny language models in folders, with the text crate's tiny tokenizer and template. The command's tests share them.

use std::{fs, path::Path};

use antiphon_models::LanguageModel;
use antiphon_weights::{Checkpoint, Tensor};
use safetensors::{Dtype, tensor::TensorView};
use serde_json::{Value, json};

pub const VOCABULARY: usize = 480;
const WIDTH: usize = 32;
/// `<|im_end|>`.
pub const TURN_END: u32 = 452;
/// The first id that the tokenizer does not use.
const FIRST_FREE: usize = 459;

fn save(path: &Path, tensors: Vec<(String, Vec<usize>, Vec<f32>)>) {
    let views = tensors.iter().map(|(name, shape, values)| {
        (name, TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values)).unwrap())
    });
    fs::write(path, safetensors::serialize(views, None).unwrap()).unwrap();
}

fn write(folder: &Path, family: &str, [experts, inner]: [usize; 2], values: impl Fn(&str, &[usize]) -> Vec<f32>) {
    fs::create_dir_all(folder).unwrap();
    let text = Path::new(env!("CARGO_MANIFEST_DIR")).join("../text/tests/data/tiny");
    for file in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"] {
        fs::copy(text.join(file), folder.join(file)).unwrap();
    }
    let config = json!({
        "model_type": family, "vocab_size": VOCABULARY, "max_position_embeddings": 100_000, "hidden_size": WIDTH,
        "num_hidden_layers": 2, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1,
        "head_dim": 32, "full_attention_interval": if family == "llama" { 1 } else { 2 }, "linear_num_key_heads": 1,
        "linear_num_value_heads": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 32,
        "linear_conv_kernel_dim": 4, "num_experts": experts, "num_experts_per_tok": 2, "moe_intermediate_size": inner,
        "shared_expert_intermediate_size": 32,
    });
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
    let checkpoint = Checkpoint::random(1);
    LanguageModel::describe(folder, &checkpoint).unwrap();
    let tensors =
        checkpoint.requested().into_iter().map(|(name, shape)| (name.clone(), shape.clone(), values(&name, &shape)));
    save(&folder.join("model.safetensors"), tensors.collect());
}

/// `family` is `llama`, `qwen3_5` or `qwen3_5_moe`.
pub fn random(folder: &Path, family: &str) {
    with_experts(folder, family, [4, 32]);
}

/// The same, with a given number of experts and their inner width.
pub fn with_experts(folder: &Path, family: &str, experts: [usize; 2]) {
    write(folder, family, experts, |name, shape| Tensor::seeded(1, name, shape).to_vec());
}

/// A model that replies with `script`, a token for each piece, whatever it is asked. Its layers do nothing, and its
/// head maps each piece's embedding to the next piece.
pub fn scripted(folder: &Path, script: &[&str]) {
    let place = |token: usize| token.checked_sub(FIRST_FREE).filter(|&place| place < script.len());
    let table = |channel: &dyn Fn(usize) -> Option<usize>| {
        let row = |token| (0..WIDTH).map(move |at| if channel(token) == Some(at) { 10.0 } else { 0.0 });
        (0..VOCABULARY).flat_map(row).collect()
    };
    write(folder, "llama", [4, 32], |name, shape| match name {
        "model.embed_tokens.weight" => table(&|token| Some(place(token).map_or(0, |place| place + 1))),
        "lm_head.weight" => table(&|token| place(token).or((token == TURN_END as usize).then_some(script.len()))),
        _ => vec![if shape.len() == 1 { 1.0 } else { 0.0 }; shape.iter().product()],
    });
    let added: Value =
        (FIRST_FREE..).zip(script).map(|(id, piece)| (id.to_string(), json!({"content": piece}))).collect();
    fs::write(folder.join("tokenizer_config.json"), json!({"added_tokens_decoder": added}).to_string()).unwrap();
}

/// A PEFT adapter for the dense models.
pub fn adapter(folder: &Path, seed: u64) {
    fs::create_dir_all(folder).unwrap();
    let config = json!({"peft_type": "LORA", "r": 2, "lora_alpha": 8, "target_modules": ["down_proj"]});
    fs::write(folder.join("adapter_config.json"), config.to_string()).unwrap();
    let tensors = [("A", [2, 64]), ("B", [WIDTH, 2])].map(|(factor, shape)| {
        let name = format!("base_model.model.model.layers.0.mlp.down_proj.lora_{factor}.weight");
        (name.clone(), shape.into(), Tensor::seeded(seed, &name, &shape).to_vec())
    });
    save(&folder.join("adapter_model.safetensors"), tensors.into());
}
