"""What the scripts that write `crates/antiphon/tests/parity/data` share: seeded tensors with edits, and rounding."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from seeded import seeded

Json = dict[str, Any]

SEED = 7
DATA = Path(__file__).resolve().parent.parent / "crates/antiphon/tests/parity/data"


def edit(suffix: str, gain: float = 1, shift: float = 0, **place: int) -> Json:
    """Makes x into gain x + shift in the tensors whose names end in `suffix`, or in one `row` or `column` of them."""
    return {"suffix": suffix, "gain": gain, "shift": shift} | place


def tensor(name: str, shape: tuple[int, ...], edits: list[Json]) -> torch.Tensor:
    values = torch.from_numpy(seeded(SEED, name, shape))
    rows = values.view(-1, shape[-1])
    for change in edits:
        if name.endswith(change["suffix"]):
            rows[change.get("row", slice(None)), change.get("column", slice(None))].mul_(change["gain"]).add_(
                change["shift"]
            )
    return values


def int8(values: torch.Tensor, block: int) -> torch.Tensor:
    blocks = values.reshape(-1, block)
    scales = blocks.abs().amax(1, keepdim=True) / 127
    return ((blocks / scales).round() * scales).reshape(values.shape)


ROUNDINGS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "bf16": lambda values: values.bfloat16().float(),
    "int8": lambda values: int8(values, 32),
    "int8 by row": lambda values: int8(values, values.shape[-1]),
}


def round_linears(model: Any, rounding: str) -> None:
    """Rounds the weights and inputs of every linear layer, and nothing else."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.copy_(ROUNDINGS[rounding](layer.weight))
            layer.register_forward_pre_hook(lambda _layer, inputs: ROUNDINGS[rounding](inputs[0]))


def write(path: Path, value: Json | list[Json]) -> None:
    path.write_text(json.dumps(value, separators=(",", ":")) + "\n")
