"""Compare antiphon's perplexity with llama.cpp's, on the same GGUF files and the same token ids.

    cargo build --release --example log_probabilities
    python tools/perplexity.py MODEL.gguf... [--quantise Q4_1,IQ4_NL] [--text FILE] [--device D] [--precision auto,f32]

The text is cut into windows of 512 tokens, each scored from an empty context. By default it is the start of the
Python manual that comes with Python. A file without a tokenizer is scored on random tokens. `difference` is the root
mean square difference between the two engines' log probabilities. Needs llama-cpp-python and numpy.
"""

import argparse
import ctypes
import json
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import llama_cpp
import numpy as np
from llama_cpp._logger import set_verbose
from numpy.typing import NDArray

WINDOW = 512
EXAMPLE = Path(__file__).resolve().parent.parent / "target/release/examples/log_probabilities"


def quantise(source: Path, kind: str, folder: Path) -> Path:
    settings, path = llama_cpp.llama_model_quantize_default_params(), folder / f"{source.stem}-to-{kind}.gguf"
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), settings):
        raise SystemExit(f"llama.cpp cannot quantise {source} to {kind}")
    return path


def token_windows(vocabulary: Any, text: str, count: int) -> list[list[int]]:
    tokens: list[int]
    if llama_cpp.llama_vocab_type(vocabulary) == llama_cpp.LLAMA_VOCAB_TYPE_NONE:
        size: int = llama_cpp.llama_vocab_n_tokens(vocabulary)
        tokens = np.random.default_rng(0).integers(size, size=count * WINDOW).tolist()
    else:
        data = text.encode()
        room = (llama_cpp.llama_token * (len(data) + 1))()
        tokens = room[: llama_cpp.llama_tokenize(vocabulary, data, len(data), room, len(room), False, False)]
    return [tokens[start : start + WINDOW] for start in range(0, len(tokens) - 1, WINDOW)][:count]


def score(context: Any, vocabulary_size: int, tokens: list[int]) -> NDArray[np.float64]:
    # The batch only points at this array.
    array = (llama_cpp.llama_token * len(tokens))(*tokens)
    batch = llama_cpp.llama_batch_get_one(array, len(tokens))
    batch.logits = (ctypes.c_int8 * len(tokens))(*[1] * len(tokens))
    llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
    if llama_cpp.llama_decode(context, batch):
        raise SystemExit("llama.cpp failed to decode")
    logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (len(tokens), vocabulary_size))[:-1]
    logits = logits - logits.max(axis=1, keepdims=True)
    return np.asarray(logits[np.arange(len(logits)), tokens[1:]] - np.log(np.exp(logits).sum(axis=1)), np.float64)


def with_llama_cpp(path: Path, text: str, count: int) -> tuple[list[list[int]], NDArray[np.float64]]:
    """The windows of tokens, and their log probabilities."""
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx = WINDOW
    settings.n_threads = settings.n_threads_batch = 2
    model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    if not model or not (context := llama_cpp.llama_init_from_model(model, settings)):
        raise SystemExit(f"llama.cpp cannot load {path}")
    vocabulary = llama_cpp.llama_model_get_vocab(model)
    windows = token_windows(vocabulary, text, count)
    scores = [score(context, llama_cpp.llama_vocab_n_tokens(vocabulary), window) for window in windows]
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(model)
    return windows, np.concatenate(scores)


def compare(path: Path, text: str, options: argparse.Namespace) -> None:
    windows, theirs = with_llama_cpp(path, text, options.windows)
    lines = "".join(" ".join(map(str, window)) + "\n" for window in windows)
    for precision in options.precision.split(","):
        output = subprocess.check_output([options.example, path, options.device, precision], input=lines, text=True)
        ours = np.concatenate([json.loads(line) for line in output.splitlines()])
        reference, perplexity = np.exp(-theirs.mean()), np.exp(-ours.mean())
        print(
            f"{path.name} {precision}: {len(ours)} tokens, llama.cpp {reference:.3f}, antiphon {perplexity:.3f} "
            f"({perplexity / reference - 1:+.2%}), difference {np.sqrt(np.mean((ours - theirs) ** 2)):.4f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--quantise", help="compare each file after llama.cpp has quantised it to these types")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--example", type=Path, default=EXAMPLE)
    options = parser.parse_args()
    manual = "\n".join(topics[topic] for topic in ["objects", "execmodel", "exceptions", "import"])
    text = options.text.read_text() if options.text else " ".join(manual.split())

    set_verbose(False)
    llama_cpp.llama_backend_init()
    for path in options.files:
        if not options.quantise:
            compare(path, text, options)
        for kind in options.quantise.split(",") if options.quantise else []:
            with tempfile.TemporaryDirectory() as folder:
                compare(quantise(path, kind, Path(folder)), text, options)


if __name__ == "__main__":
    main()
