"""Remakes the tiny tokenizers and expected.json. Needs transformers, gguf and llama-cpp-python.

Its argument is a folder with Qwen3.5's two chat templates. Prompts are recorded as hashes, so none of a template's
text is copied.
"""

import json
import sys
import tempfile
from functools import reduce
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import tokenizers
import transformers

HERE = Path(__file__).parent
TEXTS: list[str] = json.loads((HERE / "texts.json").read_text())
CONVERSATIONS = json.loads((HERE / "conversations.json").read_text())
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]


def fnv(data: bytes) -> int:
    return reduce(lambda state, byte: (state ^ byte) * 0x01000193 & 0xFFFFFFFF, data, 0x811C9DC5)


def fnv_of_ids(ids: list[int]) -> int:
    return fnv(b"".join(token.to_bytes(4, "little") for token in ids))


def train(pre_tokenizer: Any, alphabet: list[str], size: int) -> tuple[dict[str, int], list[tuple[str, str]]]:
    """Whole texts are the words here, so that merges cross the places where a tokenizer should split."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size, initial_alphabet=alphabet, max_token_length=5, show_progress=False
    )
    tokenizer.train_from_iterator(TEXTS[:11], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [(left, right) for left, right in model["merges"]]


def llama_cpp_ids(fields: dict[str, Any]) -> list[list[int]]:
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(f"{folder}/tiny.gguf", "llama")
        for key, value in fields.items():
            (writer.add_string if isinstance(value, str) else writer.add_array)(f"tokenizer.ggml.{key}", value)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        model = llama_cpp.Llama(f"{folder}/tiny.gguf", vocab_only=True, verbose=False)
        return [model.tokenize(text.encode(), add_bos=False) for text in TEXTS]


def plain_ids(tokenizer: Any) -> list[list[int]]:
    return [tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True) for text in TEXTS]


def prompts(tokenizer: Any, template: str, thinks: bool) -> list[list[int]]:
    """In the order of `assert_prompts` in ../text/prompts.rs."""
    hashes = []
    for start, end in CONVERSATIONS["spans"]:
        for tools in [None, CONVERSATIONS["tools"]] if thinks else [None]:
            for options in [{}, {"enable_thinking": False}, {"enable_thinking": True}] if thinks else [{}]:
                text = tokenizer.apply_chat_template(
                    CONVERSATIONS["messages"][start:end],
                    tools=tools,
                    chat_template=template,
                    add_generation_prompt=True,
                    tokenize=False,
                    **options,
                )
                hashes.append([fnv(text.encode()), fnv_of_ids(tokenizer.encode(text, add_special_tokens=False))])
    return hashes


def main() -> None:
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    vocab, merges = train(byte_level(add_prefix_space=False, use_regex=False), byte_level.alphabet(), 450)
    classes = {"qwen2": transformers.Qwen2Tokenizer, "qwen35": transformers.Qwen3_5Tokenizer}
    ids = {name: plain_ids(kind(vocab=dict(vocab), merges=merges)) for name, kind in classes.items()}

    tiny = transformers.Qwen3_5Tokenizer(vocab=dict(vocab), merges=merges)
    tiny.add_special_tokens({"additional_special_tokens": SPECIAL})
    tiny.add_tokens([tokenizers.AddedToken(tag, normalized=False) for tag in TAGS])
    (HERE / "tiny/tokenizer.json").write_text(tiny.backend_tokenizer.to_str() + "\n")
    (HERE / "tiny/tokenizer_config.json").write_text('{"eos_token": "<|im_end|>"}\n')

    fields = {"model": "gpt2", "tokens": sorted(vocab, key=vocab.__getitem__), "merges": list(map(" ".join, merges))}
    for name in ["gpt-2", "smollm", "llama-bpe", "dbrx", "tekken"]:
        ids[name] = llama_cpp_ids(fields | {"pre": name})

    learned, _ = train(tokenizers.pre_tokenizers.Metaspace(split=False), [], 300)
    pieces = [piece for piece in sorted(learned, key=learned.__getitem__) if "\0" not in piece]
    sentence_piece = {
        "model": "llama",
        "tokens": ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces],
        "token_type": [2, 3, 3, *[6] * 256, *[1] * len(pieces)],
        "scores": [0.0] * 259 + [-float(index * 7 % 311) for index in range(len(pieces))],
    }
    ids["llama"] = llama_cpp_ids(sentence_piece)
    (HERE / "sentence_piece.json").write_text(json.dumps(sentence_piece, ensure_ascii=False) + "\n")

    templates = [HERE / "tiny/chat_template.jinja", *sorted(Path(sys.argv[1]).glob("chat_template.*.jinja"))]
    # AutoTokenizer would take GPT2Tokenizer, which since version 5 drops the Digits step of tokenizer.json.
    smol = transformers.PreTrainedTokenizerFast.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    ids["SmolLM2"] = plain_ids(smol)
    hashes = {path.name: prompts(tiny, path.read_text(), True) for path in templates}
    hashes["SmolLM2"] = prompts(smol, smol.chat_template, False)
    expected = {"ids": {name: list(map(fnv_of_ids, rows)) for name, rows in ids.items()}, "prompts": hashes}
    (HERE / "expected.json").write_text(json.dumps(expected) + "\n")


main()
