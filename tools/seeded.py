"""The random weights of `crates/weights/src/seeded.rs`, so that a reference and a test can share a model."""

import math

import numpy as np
from numpy.typing import NDArray


def seeded(seed: int, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """The tensor that `Checkpoint::random(seed)` gives for `name`."""
    key = 0xCBF29CE484222325 ^ seed
    for byte in name.encode():
        key = (key ^ byte) * 0x100000001B3 % 2**64
    if len(shape) > 1:
        centre, radius = 0.0, math.sqrt(3 / math.prod(shape[1:]))
    else:
        centre, radius = 0.0 if name.endswith("bias") else 1.0, 0.25

    z = np.uint64(key) + np.arange(math.prod(shape), dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    unit = (z >> np.uint64(40)).astype(np.float32) / np.float32(2**23) - np.float32(1)
    return np.asarray(np.float32(centre) + np.float32(radius) * unit, dtype=np.float32).reshape(shape)
