"""Write what the `gguf` package decodes from seeded bytes, for `crates/weights/tests`. Needs gguf and numpy."""

import json
from pathlib import Path

import gguf
import numpy as np
from seeded import seeded

TYPES = ["F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"]
VALUES = 16384


def expectation(name: str) -> dict[str, str | int]:
    kind = gguf.GGMLQuantizationType[name]
    unit_values, unit_bytes = gguf.GGML_QUANT_SIZES[kind]
    size = VALUES // unit_values * unit_bytes
    data = (seeded(0, name, (size,)).view(np.uint32) >> 4).astype(np.uint8)
    with np.errstate(all="ignore"):
        values = gguf.dequantize(data, kind)
    # FNV-1a over the values' bits. Random scales include NaNs, whose payloads are not defined.
    digest = 0xCBF29CE484222325
    for bits in np.where(np.isnan(values), 1, values.view(np.uint32)).tolist():
        digest = (digest ^ bits) * 0x100000001B3 % 2**64
    return {"name": name, "id": int(kind), "values": VALUES, "bytes": size, "digest": digest}


def main() -> None:
    path = Path(__file__).resolve().parent.parent / "crates/weights/tests/data/blocks.json"
    path.write_text("[\n" + ",\n".join(json.dumps(expectation(name)) for name in TYPES) + "\n]\n")


if __name__ == "__main__":
    main()
