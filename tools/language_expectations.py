"""Write what transformers and peft compute for language models, for `crates/antiphon/tests/parity`.

    python tools/language_expectations.py                     the tiny random models, and SmolLM2's greedy tokens
    python tools/language_expectations.py CONFIG OUT.json     one random model of any size; then run the tests with
                                                              ANTIPHON_PARITY_FIXTURE=OUT.json

Both sides derive each tensor from its name and a list of edits. Needs torch, transformers 5.27 and peft 0.22.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from expectations import thinned
from fixtures import DATA, ROUNDINGS, SEED, Json, edit, round_linears, tensor, write
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

# More than one chunk of DeltaNet's chunked form.
TOKENS = 80
HEAD_COPY = "base_model.model.lm_head.base_layer.weight"

SIZES: Json = {
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "eos_token_id": 3,
}
QWEN35 = SIZES | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
}
LLAMA3_SCALING = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
CONFIGS: dict[str, Json] = {
    "qwen3.5": QWEN35 | {"tie_word_embeddings": True},
    "qwen3.5-moe": QWEN35
    | {
        "model_type": "qwen3_5_moe_text",
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 96,
        "hidden_size": 96,
    },
    # It ends in a DeltaNet layer, whose keys and values differ in size, and its attention has biases.
    "qwen3.5-odd": QWEN35
    | {"layer_types": ["full_attention", "linear_attention"], "num_hidden_layers": 2}
    | {"linear_key_head_dim": 16, "attention_bias": True},
    "outliers": QWEN35 | {"hidden_size": 256, "intermediate_size": 2048},
    "llama3": SIZES
    | {"model_type": "llama", "rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3"} | LLAMA3_SCALING},
    "llama-linear": SIZES
    | {"model_type": "llama", "rope_scaling": {"type": "linear", "factor": 4.0}, "rms_norm_eps": 1e-3}
    | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "qwen3": SIZES | {"model_type": "qwen3", "head_dim": 32, "rope_theta": 1000.0},
}

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
DELTA = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]
ADAPTERS: dict[str, Json] = {
    "qwen3.5": {
        "target_modules": [*ATTENTION, *DELTA, *MLP, "lm_head"],
        "rank_pattern": {"in_proj_[ab]": 1, "up_proj": 6},
        # Both of the first two match one module, and `proj` matches none.
        "alpha_pattern": {r"1\.mlp\.down_proj": 1, "down_proj": 5, "proj": 100},
    },
    "qwen3.5-moe": {
        "target_modules": ["q_proj", "out_proj", "shared_expert.up_proj", "shared_expert_gate"],
        "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj", "mlp.gate.weight"],
        "rank_pattern": {"gate_up_proj": 2},
        "alpha_pattern": {"experts.down_proj": 3, "gate.weight": 1},
    },
    "llama3": {"target_modules": [*ATTENTION, *MLP, "lm_head"], "use_rslora": True, "rank_pattern": {"k_proj": 3}},
    "qwen3": {"target_modules": r".*\.1\..*[qk]_proj"},
}

NORMS = ["layernorm.weight", "model.norm.weight"]


def edits_for(name: str, config: Json) -> list[Json]:
    # Heads that remember from one to a hundred tokens, and routers with clear preferences.
    edits = [edit("A_log", 8, -10), edit("dt_bias", 4), edit("mlp.gate.weight", 3)]
    if config["model_type"].startswith("qwen3_5"):
        edits += [edit(suffix, shift=-1) for suffix in [*NORMS, "q_norm.weight", "k_norm.weight"]]
    if name == "outliers":
        # One residual channel is a thousand times the others, and still twenty times after each norm.
        edits += [edit("embed_tokens.weight", 16), edit("embed_tokens.weight", 0, 1024, column=37)]
        edits += [edit(suffix, 64, 63) for suffix in NORMS] + [edit(suffix, 0, 0.25, column=37) for suffix in NORMS]
        # One channel inside an MLP is beyond the range of f16.
        edits += [edit("3.mlp.up_proj.weight", 2**17, row=500), edit("3.mlp.down_proj.weight", 2**-17, column=500)]
    return edits


def random_model(config: Json, edits: list[Json]) -> Any:
    # transformers edits the dictionaries that it is given.
    settings = AutoConfig.for_model(**json.loads(json.dumps(config)))
    model = AutoModelForCausalLM.from_config(settings, attn_implementation="eager", dtype=torch.float32)
    for name, parameter in model.named_parameters():
        parameter.copy_(tensor(name, tuple(parameter.shape), edits))
    return model.eval()


def peft_adapter(base: Any, fresh_base: Any, settings: Json, text: torch.Tensor) -> Json:
    """Has peft save an adapter, makes its factors random, and has peft load and run that."""
    with tempfile.TemporaryDirectory() as name:
        config_file, weights_file = Path(name, "adapter_config.json"), Path(name, "adapter_model.safetensors")
        get_peft_model(base, LoraConfig(r=4, lora_alpha=2, task_type="CAUSAL_LM", **settings)).save_pretrained(name)
        saved = {key: value.clone() for key, value in load_file(weights_file).items()}
        saved |= {key: tensor(key, tuple(value.shape), []) for key, value in saved.items() if key != HEAD_COPY}
        save_file(saved, weights_file)
        logits = PeftModel.from_pretrained(fresh_base, name).eval()(text).logits
        config = json.loads(config_file.read_text())
    # Sets are saved in any order.
    config |= {key: sorted(value) for key, value in config.items() if isinstance(value, list)}
    shapes = {key: list(value.shape) for key, value in saved.items()}
    return {"config": config, "tensors": shapes, "logits": thinned(logits)}


def per_expert_adapter(model: Any, text: torch.Tensor) -> Json:
    """An adapter from when each expert was a module, merged here by LoRA's definition."""
    shapes: dict[str, tuple[int, int]] = {}
    inner = model.config.moe_intermediate_size
    for layer, expert, projection in [(0, 1, 0), (0, 1, 1), (0, 5, 2), (1, 7, 1), (3, 0, 0), (3, 2, 2), (3, 3, 2)]:
        experts, rank = model.model.layers[layer].mlp.experts, 3 if expert == 1 else 2
        weight = [*experts.gate_up_proj[expert].split(inner), experts.down_proj[expert]][projection]
        path = f"base_model.model.model.layers.{layer}.mlp.experts.{expert}.{MLP[projection]}"
        pair = {f"{path}.lora_A.weight": (rank, weight.shape[1]), f"{path}.lora_B.weight": (weight.shape[0], rank)}
        down, up = (tensor(key, shape, []) for key, shape in pair.items())
        weight += 4 / rank * up @ down
        shapes |= pair
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "rank_pattern": {r"experts\.1\..*": 3}}
    return {"config": config, "tensors": shapes, "logits": thinned(model(text).logits)}


def rounding_error(model: Any, rounding: str, text: torch.Tensor, exact: torch.Tensor) -> float:
    round_linears(model, rounding)
    return float(f"{(model(text).logits[0] - exact).norm() / exact.norm():.3g}")


@torch.no_grad()
def fixture(name: str, config: Json) -> Json:
    edits = edits_for(name, config)
    model = random_model(config, edits)
    text = torch.tensor([[(7 + 31 * index * index + 17 * index) % config["vocab_size"] for index in range(TOKENS)]])
    routes: list[int] = []
    if "num_experts" in config:
        router = model.model.layers[-1].mlp.gate
        router.register_forward_hook(lambda _module, _input, output: routes.extend(output[2].flatten().tolist()))
    logits = model(text).logits[0]
    result = {
        "seed": SEED,
        "config": config,
        "edits": edits,
        "tensors": {name: list(parameter.shape) for name, parameter in model.named_parameters()},
        "tokens": text[0].tolist(),
        "logits": thinned(logits),
        "choices": logits.argmax(-1).tolist(),
        "last_routes": list(routes),
    }
    if name == "outliers":
        errors = {kind: rounding_error(random_model(config, edits), kind, text, logits) for kind in ROUNDINGS}
        result["rounding_errors"] = errors
    adapters = [peft_adapter(model, random_model(config, edits), ADAPTERS[name], text)] if name in ADAPTERS else []
    if routes:
        adapters.append(per_expert_adapter(random_model(config, edits), text))
    return result | {"adapters": adapters}


@torch.no_grad()
def greedy_replies(repository: str) -> list[Json]:
    tokenizer = AutoTokenizer.from_pretrained(repository)
    model = AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
    replies = []
    for question in ["Why is the sky blue?", "Write a Python function that reverses a list.", "Say 'café' and 17 * 3."]:
        turn = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt").input_ids
        tokens = model.generate(prompt, do_sample=False, max_new_tokens=48)[0].tolist()
        replies.append({"prompt": tokens[: prompt.shape[1]], "reply": tokens[prompt.shape[1] :]})
    return replies


def main() -> None:
    if len(sys.argv) == 3:
        config = json.loads(Path(sys.argv[1]).read_text())
        return write(Path(sys.argv[2]), fixture("", config.get("text_config", config)))
    for name, config in CONFIGS.items():
        write(DATA / f"{name}.json", fixture(name, config))
    write(DATA / "smollm2-135m.json", greedy_replies("HuggingFaceTB/SmolLM2-135M-Instruct"))


if __name__ == "__main__":
    main()
