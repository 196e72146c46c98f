"""Write what transformers computes for random Moonshine and Whisper models, for `crates/models/tests`.

    python tools/expectations.py                the tiny models in crates/models/tests/data
    python tools/expectations.py FOLDER...      any models, given their configs; then run the tests with
                                                ANTIPHON_EXPECTATIONS set to the folder that holds those folders

Each folder gains an expected.json. Both sides derive the weights and the audio from a seed.
Needs torch and transformers 5.27.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from seeded import seeded
from transformers import AutoConfig, AutoModelForSpeechSeq2Seq, WhisperFeatureExtractor

SEED = 5
SAMPLES = 6000
TOKENS = 8
# Values kept from each output, evenly spaced.
KEPT = 400


def thinned(values: torch.Tensor) -> dict[str, Any]:
    flat = values.flatten()
    step = len(flat) // KEPT | 1
    return {"step": step, "values": [float(f"{value:.7g}") for value in flat[::step].tolist()]}


@torch.no_grad()
def expectations(folder: Path) -> dict[str, Any]:
    config = AutoConfig.from_pretrained(folder)
    model = AutoModelForSpeechSeq2Seq.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    for name, parameter in model.named_parameters():
        parameter.copy_(torch.from_numpy(seeded(SEED, name, tuple(parameter.shape))))

    samples = seeded(SEED, "audio.bias", (SAMPLES,))
    features = torch.from_numpy(samples)[None]
    prompt = [config.decoder_start_token_id]
    suppressed: list[int] = []
    if config.model_type == "whisper":
        extract = WhisperFeatureExtractor(feature_size=config.num_mel_bins)
        window = config.max_source_positions * 2 * extract.hop_length
        features = extract(samples, sampling_rate=16000, max_length=window, return_tensors="pt").input_features
        generation = json.loads((folder / "generation_config.json").read_text())
        prompt += [generation["lang_to_id"]["<|en|>"], generation["task_to_id"]["transcribe"]]
        prompt += [generation["no_timestamps_token_id"]]
        suppressed = generation["suppress_tokens"]

    # A random model soon settles on one token, so the text is given rather than generated.
    text = prompt + [(7 + 31 * index) % config.vocab_size for index in range(TOKENS)]
    output = model(features, decoder_input_ids=torch.tensor([text]), output_attentions=True)
    logits = output.logits[0, len(prompt) - 1 :]
    allowed = logits.clone()
    allowed[:, suppressed] = -torch.inf
    return {
        "seed": SEED,
        "samples": SAMPLES,
        "prompt_len": len(prompt),
        "tokens": text,
        "choices": allowed.argmax(-1).tolist(),
        "hidden": thinned(output.encoder_last_hidden_state),
        "logits": thinned(logits),
        "last_head": thinned(output.cross_attentions[-1][0, -1]),
    }


def main() -> None:
    data = Path(__file__).resolve().parent.parent / "crates/models/tests/data"
    for folder in [Path(argument) for argument in sys.argv[1:]] or sorted(data.iterdir()):
        (folder / "expected.json").write_text(json.dumps(expectations(folder), separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
