"""Write a random Qwen3.5 model, dense or with experts, as a GGUF file without a tokenizer.

    python tools/random_gguf.py dense OUT.gguf      small, in F16, with widths that llama.cpp can quantise to any type
    python tools/random_gguf.py moe OUT.gguf        the same, with experts
    python tools/random_gguf.py large-moe OUT.gguf  1.5 GB in Q8_0, 95% of it routed experts, for memory budgets

Needs gguf and numpy.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

KEY_HEADS, VALUE_HEADS, DELTA_DIM, TAPS = 2, 4, 128, 4
QUERY_HEADS, KEY_VALUE_HEADS, HEAD_DIM = 4, 2, 256
INNER, ATTENTION_INTERVAL = 512, 4


@dataclass
class Sizes:
    width: int = 512
    layers: int = 4
    vocabulary: int = 1024
    experts: int = 0
    chosen: int = 0
    quantised: bool = False


KINDS = {
    "dense": Sizes(),
    "moe": Sizes(experts=8, chosen=2),
    "large-moe": Sizes(width=1024, layers=8, vocabulary=16384, experts=108, chosen=8, quantised=True),
}


def add_settings(out: gguf.GGUFWriter, sizes: Sizes) -> None:
    out.add_tokenizer_model("none")
    out.add_vocab_size(sizes.vocabulary)
    out.add_context_length(4096)
    out.add_embedding_length(sizes.width)
    out.add_block_count(sizes.layers)
    out.add_full_attention_interval(ATTENTION_INTERVAL)
    out.add_layer_norm_rms_eps(1e-6)
    out.add_head_count(QUERY_HEADS)
    out.add_head_count_kv(KEY_VALUE_HEADS)
    out.add_key_length(HEAD_DIM)
    out.add_value_length(HEAD_DIM)
    out.add_rope_freq_base(1e7)
    out.add_rope_dimension_count(HEAD_DIM // 4)
    out.add_rope_dimension_sections([11, 11, 10, 0])
    out.add_ssm_group_count(KEY_HEADS)
    out.add_ssm_time_step_rank(VALUE_HEADS)
    out.add_ssm_state_size(DELTA_DIM)
    out.add_ssm_inner_size(VALUE_HEADS * DELTA_DIM)
    out.add_ssm_conv_kernel(TAPS)
    if sizes.experts:
        out.add_expert_count(sizes.experts)
        out.add_expert_used_count(sizes.chosen)
        out.add_expert_feed_forward_length(INNER)
        out.add_expert_shared_feed_forward_length(INNER)
    else:
        out.add_feed_forward_length(INNER)


def add_tensors(out: gguf.GGUFWriter, sizes: Sizes) -> None:
    random, width = np.random.default_rng(0), sizes.width

    def floats(name: str, low: float, high: float, *shape: int) -> None:
        out.add_tensor(name, random.uniform(low, high, shape).astype(np.float32))

    def norm(name: str, size: int) -> None:
        floats(f"{name}.weight", 0.75, 1.25, size)

    def matrix(name: str, *shape: int) -> None:
        radius = (3 / shape[-1]) ** 0.5
        if not sizes.quantised:
            out.add_tensor(f"{name}.weight", random.uniform(-radius, radius, shape).astype(np.float16))
            return
        # Random codes under one scale, which is far quicker than quantising.
        blocks = random.integers(0, 256, (*shape[:-1], shape[-1] // 32, 34), np.uint8)
        blocks[..., :2] = np.array([radius / 128], np.float16).view(np.uint8)
        np.putmask(blocks[..., 2:], blocks[..., 2:] == 128, 0)
        out.add_tensor(f"{name}.weight", blocks.reshape(*shape[:-1], -1), raw_dtype=gguf.GGMLQuantizationType.Q8_0)

    def mlp(block: str, suffix: str, *stack: int) -> None:
        matrix(f"{block}.ffn_gate{suffix}", *stack, INNER, width)
        matrix(f"{block}.ffn_up{suffix}", *stack, INNER, width)
        matrix(f"{block}.ffn_down{suffix}", *stack, width, INNER)

    matrix("token_embd", sizes.vocabulary, width)
    matrix("output", sizes.vocabulary, width)
    norm("output_norm", width)
    for layer in range(sizes.layers):
        block = f"blk.{layer}"
        norm(f"{block}.attn_norm", width)
        norm(f"{block}.post_attention_norm", width)
        if (layer + 1) % ATTENTION_INTERVAL == 0:
            matrix(f"{block}.attn_q", 2 * QUERY_HEADS * HEAD_DIM, width)
            matrix(f"{block}.attn_k", KEY_VALUE_HEADS * HEAD_DIM, width)
            matrix(f"{block}.attn_v", KEY_VALUE_HEADS * HEAD_DIM, width)
            matrix(f"{block}.attn_output", width, QUERY_HEADS * HEAD_DIM)
            norm(f"{block}.attn_q_norm", HEAD_DIM)
            norm(f"{block}.attn_k_norm", HEAD_DIM)
        else:
            channels = (2 * KEY_HEADS + VALUE_HEADS) * DELTA_DIM
            matrix(f"{block}.attn_qkv", channels, width)
            matrix(f"{block}.attn_gate", VALUE_HEADS * DELTA_DIM, width)
            matrix(f"{block}.ssm_alpha", VALUE_HEADS, width)
            matrix(f"{block}.ssm_beta", VALUE_HEADS, width)
            matrix(f"{block}.ssm_out", width, VALUE_HEADS * DELTA_DIM)
            floats(f"{block}.ssm_conv1d.weight", -0.9, 0.9, channels, TAPS)
            floats(f"{block}.ssm_a", -0.3, -0.01, VALUE_HEADS)
            floats(f"{block}.ssm_dt.bias", -1, 1, VALUE_HEADS)
            norm(f"{block}.ssm_norm", DELTA_DIM)
        if sizes.experts:
            floats(f"{block}.ffn_gate_inp.weight", -0.1, 0.1, sizes.experts, width)
            floats(f"{block}.ffn_gate_inp_shexp.weight", -0.1, 0.1, width)
            mlp(block, "_exps", sizes.experts)
            mlp(block, "_shexp")
        else:
            mlp(block, "")


def write(sizes: Sizes, path: Path) -> None:
    out = gguf.GGUFWriter(path, "qwen35moe" if sizes.experts else "qwen35")
    add_settings(out, sizes)
    add_tensors(out, sizes)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in KINDS:
        sys.exit(__doc__)
    write(KINDS[sys.argv[1]], Path(sys.argv[2]))
