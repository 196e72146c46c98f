//! What is not implemented is refused by name.

use antiphon_models::Family;
use antiphon_weights::Checkpoint;
use serde_json::{Value, json};

use crate::{
    fixture::{Fixture, Form},
    gguf::{self, Gguf, Types},
};

fn assert_refused<T>(result: Result<T, antiphon_models::Error>, cause: &str) {
    let error = result.err().unwrap_or_else(|| panic!("not refused: {cause}")).to_string();
    assert!(error.contains(cause) && !error.contains('\n'), "{cause}: {error}");
}

#[test]
fn configs() {
    for (name, key, value, cause) in [
        ("qwen3", "model_type", json!("gemma3"), "\"gemma3\" is not one of"),
        ("qwen3", "model_type", json!("whisper"), "cannot chat"),
        ("qwen3", "rope_scaling", json!({"rope_type": "yarn", "factor": 4}), "rope_scaling.rope_type = \"yarn\""),
        ("qwen3", "use_sliding_window", json!(true), "use_sliding_window = true"),
        ("qwen3", "layer_types", json!(["full_attention", "sliding_attention"]), "sliding_attention"),
        ("qwen3", "layer_types", json!(["full_attention"]), "lists 1 of 2"),
        ("qwen3", "num_key_value_heads", json!(3), "3 key/value heads do not divide 4"),
        ("qwen3", "head_dim", json!(7), "cannot turn 7"),
        ("qwen3", "hidden_act", json!("gelu"), "hidden_act = \"gelu\""),
        ("qwen3", "rms_norm_eps", json!(-1), "rms_norm_eps: -1 is not above zero"),
        ("qwen3", "hidden_size", json!(32), "embed_tokens.weight has shape [100, 64]"),
        ("llama3", "hidden_size", json!(null), "no hidden_size"),
        ("llama3", "num_hidden_layers", json!(1u64 << 40), "num_hidden_layers: 1099511627776 is above"),
        ("llama3", "num_hidden_layers", json!(3), "no tensor model.layers.2."),
        ("llama3", "partial_rotary_factor", json!(0.5), "partial_rotary_factor"),
        ("llama3", "quantization_config", json!({"quant_method": "awq"}), "quantization_config"),
        ("qwen3.5", "linear_num_value_heads", json!(5), "2 key heads do not divide 5"),
        ("qwen3.5", "attn_output_gate", json!(false), "attn_output_gate"),
        ("qwen3.5", "indexer_n_heads", json!(4), "indexer_n_heads"),
        ("qwen3.5-moe", "num_experts_per_tok", json!(9), "9 of 8 experts"),
        ("qwen3.5-moe", "mlp_only_layers", json!([0]), "mlp_only_layers"),
    ] {
        let mut fixture = Fixture::named(name);
        fixture.config[key] = value;
        assert_refused(fixture.write(if fixture.is_qwen35() { Form::Released } else { Form::Saved }).describe(), cause);
    }
    let files = Fixture::named("llama3").write(Form::Saved);
    assert_refused(
        Family::of(&files.path).unwrap().recognizer(&files.path, &Checkpoint::random(0)),
        "cannot transcribe",
    );
}

#[test]
fn gguf_files() {
    let refuse = |name, change: &dyn Fn(&mut Gguf), cause| {
        let fixture = Fixture::named(name);
        let mut file = gguf::convert(&fixture, fixture.weights(), false);
        change(&mut file);
        assert_refused(file.write(Types::F32).describe(), cause);
    };
    for (name, key, value) in [
        ("qwen3.5", "attention.indexer.top_k", json!(2048)),
        ("qwen3.5", "nextn_predict_layers", json!(4)),
        ("qwen3.5", "ssm.inner_size", json!(100)),
        ("qwen3.5", "attention.head_count_kv", json!([0, 0, 0, 2])),
        ("qwen3", "rope.scaling.type", json!("yarn")),
        ("qwen3", "pooling_type", json!(3)),
        ("llama3", "attention.sliding_window", json!(4096)),
        ("llama3", "attention.value_length", json!(8)),
        ("llama3", "expert_count", json!(8)),
        ("llama3", "block_count", json!(0)),
    ] {
        refuse(name, &|file| drop(file.settings.insert(key.into(), value.clone())), key);
    }
    refuse("qwen3", &|file| file.architecture = "gemma3".into(), "architecture \"gemma3\"");
    refuse("qwen3", &|file| drop(file.tensors.remove("blk.1.ffn_up.weight")), "no tensor blk.1.ffn_up.weight");
    let extra = "blk.1.ffn_up.scale";
    refuse("qwen3", &|file| drop(file.tensors.insert(extra.into(), (vec![1], vec![2.0]))), extra);
}

#[test]
fn adapters() {
    let mut fixture = Fixture::named("qwen3.5-moe");
    let files = fixture.write(Form::Saved);
    let (model, good) = (files.describe().unwrap(), fixture.adapters[0].clone());
    for (key, value, cause) in [
        ("peft_type", json!("IA3"), "peft_type = \"IA3\""),
        ("task_type", json!("SEQ_CLS"), "SEQ_CLS"),
        ("use_dora", json!(true), "use_dora"),
        ("lora_bias", json!(true), "lora_bias"),
        ("bias", json!("all"), "bias = \"all\""),
        ("modules_to_save", json!(["lm_head"]), "modules_to_save"),
        ("trainable_token_indices", json!([5]), "trainable_token_indices"),
        ("layer_replication", json!([[0, 2]]), "layer_replication"),
        ("alora_invocation_tokens", json!([1]), "alora_invocation_tokens"),
        ("init_lora_weights", json!("pissa_niter_4"), "pissa"),
        ("a_later_feature", json!({"size": 1}), "a_later_feature"),
        ("alpha_pattern", json!({"(?!q)_proj": 1}), "in alpha_pattern is not supported"),
        ("r", json!(5), "rank 5"),
        ("lora_alpha", Value::Null, "no lora_alpha"),
    ] {
        let mut adapter = good.clone();
        adapter.config[key] = value;
        assert_refused(model.adapter(&fixture.write_adapter(&adapter, Form::Saved).path), cause);
    }

    let pair = |module: &str| {
        vec![(format!("{module}.lora_A.weight"), vec![4, 96]), (format!("{module}.lora_B.weight"), vec![64, 4])]
    };
    let one = |name: &str, shape: &[usize]| vec![(name.to_owned(), shape.to_vec())];
    for (tensors, cause) in [
        (one("model.embed_tokens.lora_embedding_A", &[4, 100]), "lora_embedding_A"),
        (one("model.layers.3.self_attn.q_proj.lora_magnitude_vector", &[256]), "lora_magnitude_vector"),
        (one("model.layers.3.self_attn.k_proj.lora_A.weight", &[4, 96]), "k_proj.lora_B.weight"),
        (one("model.layers.0.linear_attn.conv1d.lora_A.weight", &[4, 1, 4]), "only linear layers"),
        (one("lm_head.base_layer.weight", &[101, 96]), "replaces the weight of lm_head"),
        (pair("model.layers.0.self_attn.k_proj"), "\"model.layers.0.self_attn.k_proj\", which is not"),
        (pair("model.layers.0.mlp.experts.8.up_proj"), "experts.8.up_proj"),
        (pair("model.layers.4.mlp.experts.0.up_proj"), "layers.4"),
        (pair("model.layers.3.self_attn.o_proj"), "need [[4, 128], [96, 4]]"),
    ] {
        let mut adapter = good.clone();
        adapter.tensors.extend(tensors.into_iter().map(|(name, shape)| (format!("base_model.model.{name}"), shape)));
        assert_refused(model.adapter(&fixture.write_adapter(&adapter, Form::Saved).path), cause);
    }

    let mut adapter = good.clone();
    adapter.tensors = pair("base_model.model.model.visual.blocks.0.attn.qkv").into_iter().collect();
    assert_refused(model.adapter(&fixture.write_adapter(&adapter, Form::Saved).path), "no part of the language model");

    // Without a head of its own, the fixture writes its embedding as the copy of the head.
    fixture.tensors.remove("lm_head.weight");
    adapter.tensors =
        good.tensors.into_iter().chain(one("base_model.model.lm_head.base_layer.weight", &[100, 96])).collect();
    assert_refused(model.adapter(&fixture.write_adapter(&adapter, Form::Saved).path), "replaces the weight of lm_head");
}
