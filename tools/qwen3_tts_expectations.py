"""Write what `qwen-tts` says with random models, from text to samples, for `crates/antiphon/tests/parity`.

    python tools/qwen3_tts_expectations.py                                the tiny models
    python tools/qwen3_tts_expectations.py CONFIG CODEC_CONFIG OUT.json   one of any size; then run the tests with
                                                                          ANTIPHON_PARITY_VOICE=OUT.json

Needs qwen-tts 0.1.1 and transformers 4.57.3.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from fixtures import DATA, ROUNDINGS, SEED, Json, edit, round_linears, write
from qwen_tts import Qwen3TTSModel, Qwen3TTSTokenizer
from qwen_tts.core import Qwen3TTSTokenizerV2Config, Qwen3TTSTokenizerV2Model
from qwen_tts.core.models import Qwen3TTSConfig, Qwen3TTSForConditionalGeneration, Qwen3TTSProcessor
from tokenizers import pre_tokenizers
from transformers import EncodecFeatureExtractor, Qwen2TokenizerFast
from transformers.modeling_utils import no_init_weights
from voice_fixtures import CODEBOOKS, ENTRIES, RATE, TINY_MIMI, Heads, copied, expected, recording, seed, stack

# Upstream counts on each role being one token.
MERGES = [(word[:end], word[end]) for word in ["assistant", "user"] for end in range(1, len(word))]
PIECES = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in MERGES]
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TOKENIZER_FILES: Json = {
    "vocab.json": {piece: index for index, piece in enumerate(PIECES)},
    "merges.txt": "#version: 0.2\n" + "".join(f"{left} {right}\n" for left, right in MERGES),
    "tokenizer_config.json": {
        "tokenizer_class": "Qwen2Tokenizer",
        "added_tokens_decoder": {
            len(PIECES) + at: {"content": text, "special": True} for at, text in enumerate(SPECIAL)
        },
    },
}
TOKEN_IDS = {
    "assistant_token_id": PIECES.index("assistant"),
    "im_start_token_id": len(PIECES) + 1,
    "im_end_token_id": len(PIECES) + 2,
}

END = ENTRIES + 102
MARKS = ["pad_id", "bos_id", "eos_token_id", "think_id", "nothink_id", "think_bos_id", "think_eos_id"]
CODEC: Json = {
    "model_type": "qwen3_tts_tokenizer_12hz",
    "encoder_valid_num_quantizers": CODEBOOKS,
    "encoder_config": TINY_MIMI,
    "decoder_config": {
        **stack(32, 16),
        "num_key_value_heads": 4,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000,
        "sliding_window": 72,
        "num_quantizers": CODEBOOKS,
        "codebook_size": ENTRIES,
        "codebook_dim": 32,
        "latent_dim": 32,
        "decoder_dim": 32,
        "upsample_rates": [8, 5, 4, 3],
        "upsampling_ratios": [2, 2],
    },
}
# Without these, the clamp takes most samples, and a wide codec's Snakes amplify rounding beyond 1e-4.
CALM_CODEC = [edit("conv2.conv.weight", 0.25), edit("decoder.6.conv.weight", 0.1)]
EDITS = [
    edit("embedding.weight", 8),
    *(edit(f"codec_embedding.{index}.weight", 8) for index in range(CODEBOOKS - 1)),
    edit("codec_head.weight", 2),
    *CALM_CODEC,
]
LAYER_NORMS = [f"model.layers.{at}.{name}_layernorm.weight" for at in range(2) for name in ["input", "post_attention"]]
NORMS = [*LAYER_NORMS, "model.norm.weight"]
OUTLIERS = [
    # One residual channel of each stack is a thousand times the others, and still twenty times after each norm.
    *(edit(bias, 0, 1024, column=37) for bias in ["linear_fc2.bias", "mtp_projection.bias"]),
    *(edit(norm, 48) for norm in NORMS),
    *(edit(norm, 0, 1.25, column=37) for norm in NORMS),
    # One channel inside an MLP of each stack is beyond the range of f16.
    edit("model.layers.1.mlp.up_proj.weight", 2**17, row=500),
    edit("model.layers.1.mlp.down_proj.weight", 2**-17, column=500),
]

SAMPLE = [{"text": "A sample.", "frames": 3}]
LONG_SAMPLE = [{"text": "Oh.", "frames": 9}]
CASES: dict[str, list[Json]] = {
    "custom_voice": [
        {"text": "Hello there.", "speaker": "Ryan", "language": "English", "instruction": "Slowly, user."},
        {"text": "Hey", "speaker": "ryan", "layout": "streamed"},
        {"text": "你好", "speaker": "Eric"},
        {"text": "你好", "speaker": "eric", "language": "chinese"},
        {"text": "Hi", "speaker": "eric", "language": "english"},
    ],
    "voice_design": [{"text": text, "instruction": "A deep voice."} for text in ["Hello.", "Goodbye!", "No"]],
    "base": [
        {"text": "Hello.", "language": "english", "turns": SAMPLE},
        {"text": "Hi", "turns": LONG_SAMPLE},
        {"text": "Hello.", "turns": SAMPLE, "layout": "whole"},
        {"text": "Hey", "turns": SAMPLE, "vector_only": True},
    ],
}


def tiny(kind: str, width: int, predictor_width: int, inner: int = 96) -> Json:
    shared = {"num_code_groups": CODEBOOKS, "rope_theta": 1000, "rms_norm_eps": 1e-6, "intermediate_size": inner}
    has_speakers = kind == "custom_voice"
    talker = {
        **stack(width, 32),
        **shared,
        **{f"codec_{mark}": ENTRIES + 100 + at for at, mark in enumerate(MARKS)},
        "code_predictor_config": stack(predictor_width, 16) | shared | {"vocab_size": ENTRIES},
        # Upstream bans the last 1024 codes, whatever the codec has.
        "vocab_size": ENTRIES + 1024,
        "text_vocab_size": 280,
        "text_hidden_size": 32,
        "max_position_embeddings": 256,
        "rope_scaling": {"interleaved": True, "mrope_section": [6, 5, 5], "rope_type": "default"},
        "codec_language_id": {"chinese": 70, "english": 71, "sichuan_dialect": 72},
        "spk_id": {"eric": 1000, "ryan": 1001} if has_speakers else {},
        "spk_is_dialect": {"eric": "sichuan_dialect", "ryan": False} if has_speakers else {},
    }
    speaker = {
        "enc_dim": width,
        "enc_channels": [16, 16, 16, 16, 48],
        "enc_attention_channels": 8,
        "enc_se_channels": 8,
    }
    return {
        "model_type": "qwen3_tts",
        "tokenizer_type": "qwen3_tts_tokenizer_12hz",
        "tts_model_type": kind,
        "tts_model_size": "1b7",
        "tts_pad_token_id": 277,
        "tts_bos_token_id": 278,
        "tts_eos_token_id": 279,
        "talker_config": talker,
    } | ({"speaker_encoder_config": speaker} if kind == "base" else {})


def random_model(config: Json, codec_config: Json, edits: list[Json]) -> Any:
    with no_init_weights():
        model = Qwen3TTSForConditionalGeneration(Qwen3TTSConfig(**copied(config))).eval()
        codec = Qwen3TTSTokenizer()
        codec.model = Qwen3TTSTokenizerV2Model(Qwen3TTSTokenizerV2Config(**copied(codec_config))).eval()
    codec.feature_extractor, codec.device = EncodecFeatureExtractor(sampling_rate=RATE), torch.device("cpu")
    seed([*model.state_dict().items(), *codec.model.state_dict().items()], edits)
    model.load_speech_tokenizer(codec)
    with tempfile.TemporaryDirectory() as folder:
        for name, content in TOKENIZER_FILES.items():
            Path(folder, name).write_text(content if isinstance(content, str) else json.dumps(content))
        tokenizer = Qwen2TokenizerFast.from_pretrained(folder)
    return Qwen3TTSModel(model, Qwen3TTSProcessor(tokenizer=tokenizer))


def speak(tts: Any, case: Json, frames: int, forced: list[int]) -> tuple[Json, torch.Tensor]:
    """The case with what is expected of it, and all its logits."""
    talker, outputs = tts.model.talker, []

    def generate(**settings: Any) -> Any:
        outputs.append(type(talker).generate(talker, **settings, output_scores=True))
        return outputs[0]

    talker.generate = generate
    heads = Heads([talker.codec_head, *talker.code_predictor.lm_head], forced)
    settings = {key: case[key] for key in ["text", "language", "speaker"] if key in case}
    settings |= {"do_sample": False, "subtalker_dosample": False, "max_new_tokens": frames + 1}
    if "layout" in case:
        settings["non_streaming_mode"] = case["layout"] == "whole"
    if "turns" in case:
        (turn,) = case["turns"]
        sample = {"ref_audio": (recording(turn).numpy(), RATE), "ref_text": turn["text"]}
        samples, _ = tts.generate_voice_clone(**settings, **sample, x_vector_only_mode="vector_only" in case)
    else:
        method = getattr(tts, f"generate_{tts.model.tts_model_type}")
        samples, _ = method(**settings, instruct=case.get("instruction"))
    codes = torch.cat([frame for _, frame in outputs[0].hidden_states if frame is not None])
    logits = heads.finish(codes)
    return case | expected(codes, logits, outputs[0].scores, torch.from_numpy(samples[0])), logits


@torch.no_grad()
def fixture(config: Json, codec: Json, edits: list[Json], cases: list[Json], frames: int) -> Json:
    config = config | TOKEN_IDS
    tts = random_model(config, codec, edits)
    spoken = [speak(tts, case, frames, []) for case in cases]
    errors = {}
    for rounding in ROUNDINGS if OUTLIERS[0] in edits else []:
        (case, exact), tts = spoken[0], random_model(config, codec, edits)
        round_linears(tts.model.talker, rounding)
        errors[rounding] = float(f"{(speak(tts, case, frames, case['codes'])[1] - exact).norm() / exact.norm():.3g}")
    return {
        "seed": SEED,
        "edits": edits,
        "frames": frames,
        "files": {"config.json": config, "speech_tokenizer/config.json": codec} | TOKENIZER_FILES,
        "cases": [case for case, _ in spoken],
        "rounding_errors": errors,
    }


def main() -> None:
    if len(sys.argv) == 4:
        config, codec = (json.loads(Path(path).read_text()) for path in sys.argv[1:3])
        return write(Path(sys.argv[3]), fixture(config, codec, CALM_CODEC, CASES[config["tts_model_type"]][:1], 2))
    # Here the end code often wins, even where it is banned.
    eager_end = [edit("codec_head.weight", 12, row=END)]
    for name, config, edits, cases in [
        ("custom", tiny("custom_voice", 64, 32), EDITS, CASES["custom_voice"]),
        ("design", tiny("voice_design", 64, 32), EDITS + eager_end, CASES["voice_design"]),
        ("base", tiny("base", 64, 64), EDITS, CASES["base"]),
        ("outliers", tiny("custom_voice", 256, 128, 2048), EDITS + OUTLIERS, CASES["custom_voice"][:1]),
    ]:
        write(DATA / f"voice/qwen3-tts-{name}.json", fixture(config, CODEC, edits, cases, 8))


if __name__ == "__main__":
    main()
