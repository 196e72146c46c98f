"""Write what transformers says with random CSM models, from text to samples, for `crates/antiphon/tests/parity`.

    python tools/csm_expectations.py                     the tiny models
    python tools/csm_expectations.py CONFIG OUT.json     one of any size; then run the tests with
                                                         ANTIPHON_PARITY_VOICE=OUT.json

Needs torch, transformers 5.27 and av.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from fixtures import DATA, SEED, Json, edit, tensor, write
from safetensors.torch import load_file, save_file
from tiny_csm import SPECIAL, byte_tokenizer
from transformers import CsmConfig, CsmForConditionalGeneration, MimiModel
from transformers.initialization import no_init_weights
from voice_fixtures import CODEBOOKS, ENTRIES, TINY_MIMI, Heads, copied, expected, recording, seed, stack


def scaled_rope(context: int) -> Json:
    scaling = {"factor": 32.0, "low_freq_factor": 0.125, "high_freq_factor": 0.5, "rope_type": "llama3"}
    return {"rope_theta": 500, "rope_scaling": scaling | {"original_max_position_embeddings": context}}


SHARED = {"num_codebooks": CODEBOOKS, "vocab_size": ENTRIES + 3, "rms_norm_eps": 1e-5}
TINY: Json = {
    **SHARED,
    **stack(64, 16),
    **scaled_rope(16),
    "model_type": "csm",
    "max_position_embeddings": 256,
    "text_vocab_size": 260,
    "codebook_eos_token_id": 0,
    "codebook_pad_token_id": ENTRIES + 2,
    "depth_decoder_config": SHARED | stack(32, 32) | scaled_rope(4) | {"backbone_hidden_size": 64},
    "codec_config": TINY_MIMI | {"model_type": "mimi"},
}
EDITS = [
    edit("tokens.weight", 8),
    edit("codebooks_head.weight", 8),
    # Logits beyond Mimi's entries, which would often win.
    edit("lm_head.weight", 9, row=ENTRIES + 1),
    edit("codebooks_head.weight", 9, column=ENTRIES),
]
CASES: list[Json] = [
    {"text": "Hello."},
    {
        "text": "Très bien!",
        "speaker": "1",
        "turns": [{"speaker": 1, "text": "Hi.", "frames": 2}, {"speaker": 0, "text": "Well?", "frames": 1}],
    },
]


def random_mimi(config: Any, edits: list[Json]) -> Any:
    """Mimi's tensors have other names in memory than in its files, so they are seeded there."""
    with tempfile.TemporaryDirectory() as folder:
        MimiModel(config).save_pretrained(folder)
        file = Path(folder, "model.safetensors")
        shapes = {name: tuple(values.shape) for name, values in load_file(file).items()}
        save_file({name: tensor(f"codec_model.{name}", shape, edits) for name, shape in shapes.items()}, file)
        return MimiModel.from_pretrained(folder)


def speak(model: Any, tokenizer: Any, case: Json, frames: int) -> Json:
    config, turns = model.config, case.get("turns", [])
    ids: list[int] = []
    for turn in turns:
        ids += tokenizer(f"[{turn['speaker']}]{turn['text']}").input_ids
        ids += [config.audio_token_id] * turn["frames"] + [config.audio_eos_token_id]
    ids += tokenizer(f"[{case.get('speaker', 0)}]{case['text']}").input_ids
    sound = {}
    if clips := [recording(turn) for turn in turns]:
        ends = torch.tensor([[len(clip) for clip in clips]]).cumsum(1)
        sound = {"input_values": torch.cat(clips)[None, None], "input_values_cutoffs": ends}

    # transformers would let a code beyond Mimi's entries through.
    beyond = list(range(config.codec_config.codebook_size, config.vocab_size))
    heads = Heads([model.lm_head, model.depth_decoder.codebooks_head])
    output = model.generate(
        torch.tensor([ids]),
        attention_mask=torch.ones(1, len(ids), dtype=torch.long),
        **sound,
        max_new_tokens=frames,
        do_sample=False,
        depth_decoder_do_sample=False,
        suppress_tokens=beyond,
        depth_decoder_suppress_tokens=beyond,
        output_audio=True,
        output_scores=True,
        return_dict_in_generate=True,
    )
    codes = output.sequences[0]
    return case | expected(codes, heads.finish(codes), output.scores, output.audio[0])


@torch.no_grad()
def fixture(config: Json, edits: list[Json], cases: list[Json], frames: int) -> Json:
    tokenizer = byte_tokenizer()
    begin, _, audio, audio_end = tokenizer.convert_tokens_to_ids(SPECIAL)
    config = config | {
        "bos_token_id": begin,
        "pad_token_id": audio,
        "audio_token_id": audio,
        "audio_eos_token_id": audio_end,
    }
    config.pop("transformers_weights", None)
    with no_init_weights():
        model = CsmForConditionalGeneration(CsmConfig(**copied(config))).eval()
    if config.get("tie_codebooks_embeddings", True):
        model.backbone_model.embed_tokens.embed_audio_tokens = model.depth_decoder.model.embed_tokens
    # Of the two names of a tied table, the depth decoder's comes last.
    seed(((name, values) for name, values in model.state_dict().items() if "codec_model" not in name), edits)
    model.codec_model = random_mimi(model.config.codec_config, edits)
    return {
        "seed": SEED,
        "edits": edits,
        "frames": frames,
        "files": {"config.json": config, "tokenizer.json": json.loads(tokenizer.backend_tokenizer.to_str())},
        "saved_config": model.config.to_diff_dict(),
        "cases": [speak(model, tokenizer, case, frames) for case in cases],
    }


def main() -> None:
    if len(sys.argv) == 3:
        return write(Path(sys.argv[2]), fixture(json.loads(Path(sys.argv[1]).read_text()), [], CASES[1:], 2))
    write(DATA / "voice/csm.json", fixture(TINY, EDITS, CASES, 6))
    write(DATA / "voice/csm-untied.json", fixture(TINY | {"tie_codebooks_embeddings": False}, EDITS, CASES[:1], 3))


if __name__ == "__main__":
    main()
