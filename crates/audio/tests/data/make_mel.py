"""Remakes mel.f32 with transformers' WhisperFeatureExtractor. Needs numpy, transformers and ffmpeg."""

import subprocess
from pathlib import Path

import numpy as np
from transformers import WhisperFeatureExtractor

# Bins, first sample, frames and the frames kept: the same cases as in ../audio/mel.rs.
CASES = [
    (80, 0, 3000, [*range(0, 560, 20), 558, 559, 560, 561, 2999]),
    (128, 8000, 100, [0, 1, 2, *range(10, 100, 10), 98, 99]),
]

here = Path(__file__).parent
decode = ["ffmpeg", "-v", "error", "-i", here / "../../../../samples/hello.flac", "-f", "f32le", "-"]
samples = np.frombuffer(subprocess.run(decode, capture_output=True, check=True).stdout, "<f4")
with open(here / "mel.f32", "wb") as out:
    for bins, first, frames, kept in CASES:
        extractor = WhisperFeatureExtractor(feature_size=bins, chunk_length=frames // 100)
        features = extractor(samples[first:], sampling_rate=16000, return_tensors="np").input_features[0]
        out.write(features.T[kept].astype("<f4").tobytes())
