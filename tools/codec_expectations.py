"""Write what the upstream classes compute for codecs, for `crates/antiphon/tests/parity`.

With transformers 5.27:

    python tools/codec_expectations.py mimi                   a tiny random Mimi
    python tools/codec_expectations.py real                   kyutai/mimi on samples/hello.flac

With qwen-tts 0.1.1, which needs transformers 4.57.3:

    python tools/codec_expectations.py qwen3-tts              Qwen3-TTS's codec and speaker encoder, tiny and random
    python tools/codec_expectations.py qwen3-tts CODEC_CONFIG BASE_CONFIG FOLDER
                                                              both at the sizes in two config.json files; then run the
                                                              tests with ANTIPHON_PARITY_CODEC=FOLDER

Both sides derive each random tensor from its name and a list of edits.
"""

import copy
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from expectations import thinned
from fixtures import DATA, ROUNDINGS, SEED, Json, edit, round_linears, tensor, write
from safetensors.torch import load_file, save_file
from transformers import MimiConfig, MimiModel

# Enough for a sliding cache to drop rows.
FRAMES = 44
FULL_SIZE_FRAMES = 6
# Not a whole number of hops.
SPEAKER_SAMPLES = 9000
REAL_FRAMES = 160
# Mimi's attention reaches this many frames back.
WINDOW_FRAMES = 125
FEW_CODEBOOKS = 3

MIMI: Json = {
    "model_type": "mimi",
    "hidden_size": 64,
    "upsample_groups": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "sliding_window": 9,
    "rope_theta": 500.0,
    "num_filters": 8,
    "upsampling_ratios": [4, 3, 2],
    "num_residual_layers": 2,
    "num_quantizers": 6,
    "num_semantic_quantizers": 2,
    "codebook_size": 64,
    "codebook_dim": 24,
    "vector_quantization_hidden_dimension": 24,
}
QWEN3_TTS: Json = {
    "model_type": "qwen3_tts_tokenizer_12hz",
    "encoder_valid_num_quantizers": 4,
    "encode_downsample_rate": 48,
    "decode_upsample_rate": 48,
    # This version of transformers ignores the encoder's window, so the recording must fit in it.
    "encoder_config": MIMI | {"sliding_window": 250, "num_residual_layers": 1, "num_semantic_quantizers": 1},
    "decoder_config": {
        "num_quantizers": 4,
        "codebook_size": 64,
        "codebook_dim": 32,
        "latent_dim": 96,
        "hidden_size": 128,
        "intermediate_size": 160,
        "num_hidden_layers": 2,
        "num_attention_heads": 3,
        "num_key_value_heads": 3,
        "head_dim": 32,
        "sliding_window": 7,
        "upsampling_ratios": [2, 2],
        "upsample_rates": [4, 3],
        "decoder_dim": 48,
    },
}
SPEAKER: Json = {
    "enc_dim": 40,
    "enc_channels": [32, 32, 32, 32, 96],
    "enc_attention_channels": 24,
    "enc_res2net_scale": 4,
    "enc_se_channels": 12,
}

# Codes that follow the audio rather than the biases, and an entry whose count of uses is zero.
EDITS = [edit("encoder.layers.0.conv.weight", 16), edit("cluster_usage", 0, column=5)]
EDITS += [change for name in ["embed_sum", "embedding_sum"] for change in [edit(name, 6), edit(name, 1e-5, row=5)]]
# Residual units that keep their input's size, and a few samples beyond the clamp.
QWEN3_TTS_EDITS = [*EDITS, edit("conv2.conv.weight", 0.3), edit("decoder.decoder.0.conv.weight", 0.4)]
# Many blocks of 32 to a row. One residual channel is hundreds of times the others, and forty times after each norm.
WIDE: Json = QWEN3_TTS | {"decoder_config": QWEN3_TTS["decoder_config"] | {"hidden_size": 512}}
NORMS = ["layernorm.weight", "pre_transformer.norm.weight"]
READERS = [f"{name}_proj.weight" for name in ["q", "k", "v", "gate", "up", "pre_transformer.output"]]
OUTLIERS = [*QWEN3_TTS_EDITS, edit("pre_transformer.input_proj.bias", 0, 1024, column=37)]
OUTLIERS += [edit(name, 14) for name in NORMS] + [edit(name, 0, 2, column=37) for name in NORMS]
OUTLIERS += [edit(name, 1 / 8, column=37) for name in READERS]


def noise(samples: int) -> torch.Tensor:
    return tensor("audio.bias", (samples,), [])


def randomised(weights: dict[str, torch.Tensor], edits: list[Json], prefix: str = "") -> dict[str, torch.Tensor]:
    return {name: tensor(prefix + name, tuple(value.shape), edits) for name, value in weights.items()}


def header(config: Json, edits: list[Json], weights: dict[str, torch.Tensor], prefix: str = "") -> Json:
    shapes = {prefix + name: list(value.shape) for name, value in weights.items()}
    return {"seed": SEED, "config": config, "edits": edits, "tensors": shapes}


def mimi() -> Json:
    # The names in memory are not those in the files.
    with tempfile.TemporaryDirectory() as folder:
        settings: Json = copy.deepcopy(MIMI)
        MimiModel(MimiConfig(**settings)).save_pretrained(folder)
        path = Path(folder, "model.safetensors")
        weights = randomised(load_file(path), EDITS)
        save_file(weights, path, {"format": "pt"})
        config = json.loads(Path(folder, "config.json").read_text())
        model: Any = MimiModel.from_pretrained(folder, attn_implementation="eager")
        codes = model.encode(noise(FRAMES * model.config.frame_size)[None, None]).audio_codes
        return header(config, EDITS, weights) | {
            "codes": codes[0].T.tolist(),
            "samples": thinned(model.decode(codes).audio_values),
            "from_few": thinned(model.decode(codes[:, :FEW_CODEBOOKS]).audio_values),
        }


def real() -> Json:
    """The sample over and over, at 24 kHz by linear interpolation, which the test can repeat exactly."""
    model: Any = MimiModel.from_pretrained("kyutai/mimi")
    stored, _ = soundfile.read(Path(__file__).resolve().parent.parent / "samples/hello.flac", dtype="float32")
    before, thirds = np.divmod(2 * np.arange(REAL_FRAMES * model.config.frame_size), 3)
    ends = [stored[(before + step) % len(stored)].astype(np.float64) for step in (0, 1)]
    samples = torch.from_numpy((ends[0] * (3 - thirds) + ends[1] * thirds) / 3).float()
    codes, decoded = model.encode(samples[None, None]).audio_codes, []
    for codebooks in (1, 8, 32):
        audio, cut = model.decode(codes[:, :codebooks]).audio_values.flatten(), WINDOW_FRAMES * model.config.frame_size
        decoded.append({"codebooks": codebooks, "early": thinned(audio[:cut]), "late": thinned(audio[cut:])})
    return {"codes": codes[0].T.tolist(), "decoded": decoded}


def qwen3_tts(config: Json, edits: list[Json], frames: int, roundings: bool = False) -> Json:
    from qwen_tts.core import Qwen3TTSTokenizerV2Config, Qwen3TTSTokenizerV2Model

    model = Qwen3TTSTokenizerV2Model(Qwen3TTSTokenizerV2Config(**copy.deepcopy(config))).eval()
    weights = randomised(model.state_dict(), edits)
    model.load_state_dict(weights)
    audio = noise(frames * config["encode_downsample_rate"])[None]
    codes = model.encode(audio, torch.ones_like(audio, dtype=torch.long)).audio_codes[0]
    samples, errors = model.decoder(codes.T[None]), {}
    for kind in ROUNDINGS if roundings else []:
        rounded = copy.deepcopy(model.decoder)
        round_linears(rounded, kind)
        errors[kind] = float((rounded(codes.T[None]) - samples).norm() / samples.norm())
    result = {"codes": codes.tolist(), "samples": thinned(samples), "rounding_errors": errors}
    return header(config, edits, weights) | result


def speaker(sizes: Json) -> Json:
    from qwen_tts.core.models.configuration_qwen3_tts import Qwen3TTSSpeakerEncoderConfig
    from qwen_tts.core.models.modeling_qwen3_tts import Qwen3TTSSpeakerEncoder, mel_spectrogram

    model, prefix = Qwen3TTSSpeakerEncoder(Qwen3TTSSpeakerEncoderConfig(**sizes)).eval(), "speaker_encoder."
    weights = randomised(model.state_dict(), [], prefix)
    model.load_state_dict(weights)
    # The silence reaches the floor of the logarithm.
    audio = torch.cat([noise(SPEAKER_SAMPLES), torch.zeros(2000), noise(SPEAKER_SAMPLES)])
    features = mel_spectrogram(audio[None], 1024, 128, 24000, 256, 1024, 0, 12000).transpose(1, 2)
    result = {"features": thinned(features), "vector": thinned(model(features))}
    return header({"speaker_encoder_config": sizes}, [], weights, prefix) | result


@torch.no_grad()
def main() -> None:
    folder = DATA / "codec"
    folder.mkdir(exist_ok=True)
    match sys.argv[1:]:
        case ["mimi"]:
            write(folder / "mimi.json", mimi())
        case ["real"]:
            write(folder / "real.json", real())
        case ["qwen3-tts"]:
            write(folder / "qwen3-tts.json", qwen3_tts(QWEN3_TTS, QWEN3_TTS_EDITS, FRAMES))
            write(folder / "outliers.json", qwen3_tts(WIDE, OUTLIERS, FRAMES, roundings=True))
            write(folder / "speaker.json", speaker(SPEAKER))
        case ["qwen3-tts", codec_config, base_config, out]:
            codec, base = (json.loads(Path(path).read_text()) for path in (codec_config, base_config))
            write(Path(out, "qwen3-tts.json"), qwen3_tts(codec, QWEN3_TTS_EDITS, FULL_SIZE_FRAMES))
            write(Path(out, "speaker.json"), speaker(base["speaker_encoder_config"]))
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
