"""What `csm_expectations.py` and `qwen3_tts_expectations.py` share. They need different versions of transformers."""

import json
from collections.abc import Iterable
from typing import Any

import torch
from expectations import thinned
from fixtures import Json, tensor

RATE = 24_000
FRAME_SAMPLES = 1920
ENTRIES = 64
CODEBOOKS = 5
TINY_MIMI: Json = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_filters": 4,
    "upsample_groups": 32,
    "codebook_size": ENTRIES,
    "codebook_dim": 16,
    "vector_quantization_hidden_dimension": 16,
    "num_quantizers": CODEBOOKS,
}


def stack(width: int, head_dim: int) -> Json:
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": head_dim}
    return heads | {"hidden_size": width, "intermediate_size": 96, "num_hidden_layers": 2}


def copied(config: Json) -> Json:
    """transformers edits the dictionaries that it is given."""
    return dict(json.loads(json.dumps(config)))


def seed(weights: Iterable[tuple[str, torch.Tensor]], edits: list[Json]) -> None:
    for name, values in weights:
        values.copy_(tensor(name, tuple(values.shape), edits))


def recording(turn: Json) -> torch.Tensor:
    """The noise that stands for the sound of an earlier turn."""
    return tensor(f"{turn['text']}.bias", (turn["frames"] * FRAME_SAMPLES,), [])


class Heads:
    """Records the logits of each draw in turn. Given codes, it makes the draws give those."""

    def __init__(self, heads: Iterable[Any], forced: Iterable[int] = ()) -> None:
        self.logits: list[torch.Tensor] = []
        self.forced = iter(forced)
        self.hooks = [head.register_forward_hook(self.record) for head in heads]

    def record(self, _head: Any, _inputs: Any, output: torch.Tensor) -> None:
        self.logits.append(output[0, -1].clone())
        if (code := next(self.forced, None)) is not None:
            output[0, -1, code] = 1e9

    def finish(self, codes: torch.Tensor) -> torch.Tensor:
        for hook in self.hooks:
            hook.remove()
        return torch.cat(self.logits[: codes.numel()])


def expected(codes: torch.Tensor, logits: torch.Tensor, scores: Iterable[torch.Tensor], samples: torch.Tensor) -> Json:
    """`scores` are the logits of each frame's first code, after bans and penalties."""
    chances = [float(row[0].log_softmax(0)[frame[0]]) for frame, row in zip(codes, scores, strict=False)]
    return {
        "codes": codes.flatten().tolist(),
        "first_log_probabilities": [float(f"{chance:.7g}") for chance in chances],
        "logits": thinned(logits),
        "samples": thinned(samples),
    }
