"""Train a tiny CSM until it knows three sentences by heart, in real Mimi codes, and save it as the Hub would hold it.

    python tools/tiny_csm.py FOLDER

It lets the tests hear real words from the whole of `antiphon speak`. It says nothing about the quality of any voice.
A folder that this version of the script has finished is left alone. Needs torch, transformers 5.27 and av.
"""

import hashlib
import itertools
import random
import sys
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import CsmConfig, CsmForConditionalGeneration, MimiModel, PreTrainedTokenizerFast

SENTENCES = [
    "Hello, and welcome.",
    "Everything you hear is turned into text, right here on your own computer.",
    "The quick brown fox jumps over the lazy dog, and then it takes a nap in the garden.",
]
SAMPLES = Path(__file__).parent.parent / "samples"
RATE = 24_000
CODEBOOKS = 32
MOST_STEPS = 600
# Each sentence is learned alone, and after any one or two of them.
CONTEXTS = [turns for count in range(3) for turns in itertools.product(range(len(SENTENCES)), repeat=count)]
# Training ends when each right logit leads by this, which is enough to survive 8-bit weights.
TRAINED_LEAD = 3
# By how much each right logit leads once the heads are scaled. By default, a rival wins one draw in e^44.
LEAD = 40
IGNORED = -100
SPECIAL = ["<|begin_of_text|>", "<|end_of_text|>", "<|AUDIO|>", "<|audio_eos|>"]
STACK = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}

# The token ids of a sentence, and its frames with the one that ends it.
Turn = tuple[torch.Tensor, torch.Tensor]


def read(name: str) -> NDArray[np.float32]:
    resampler = av.AudioResampler("flt", "mono", RATE)
    with av.open(str(SAMPLES / name)) as file:
        blocks = [block for frame in [*file.decode(audio=0), None] for block in resampler.resample(frame)]
    return np.concatenate([block.to_ndarray()[0] for block in blocks])


def clips() -> list[NDArray[np.float32]]:
    """The sound of each sentence. The first two share a file, which is cut at the pause between them."""
    both, window = read("welcome.m4a"), RATE // 10
    cut = min(range(RATE, 2 * RATE, window // 10), key=lambda at: np.abs(both[at - window // 2 :][:window]).sum())
    return [both[:cut], both[cut:], read("hello.flac")]


def byte_tokenizer() -> Any:
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    begin, end = SPECIAL[:2]
    marks = [(mark, tokenizer.token_to_id(mark)) for mark in (begin, end)]
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{begin} $A {end}", special_tokens=marks)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=begin, eos_token=end)


def untrained(tokenizer: Any, mimi: Any) -> Any:
    begin, _, audio, audio_end = tokenizer.convert_tokens_to_ids(SPECIAL)
    config = CsmConfig(
        **STACK,
        **HEADS,
        depth_decoder_config=STACK | HEADS | {"backbone_hidden_size": STACK["hidden_size"]},
        codec_config=mimi.config,
        text_vocab_size=len(tokenizer),
        bos_token_id=begin,
        pad_token_id=audio,
        audio_token_id=audio,
        audio_eos_token_id=audio_end,
    )
    model = CsmForConditionalGeneration(config)
    model.codec_model = mimi.requires_grad_(False)
    for part in (model, model.depth_decoder):
        part.generation_config.update(do_sample=True, temperature=0.9, top_k=50)
    return model


def run(model: Any, conversations: list[list[Turn]]) -> tuple[Any, torch.Tensor]:
    """The model's outputs and the labels, which cover only the last turn of each conversation."""
    inputs, labels = [], []
    for turns in conversations:
        embedded = [
            (model.embed_text_tokens(ids), model.backbone_model.embed_tokens(codes[None])[0]) for ids, codes in turns
        ]
        inputs.append(torch.cat([rows for turn in embedded for rows in turn]))
        spoken = turns[-1][1]
        labels.append(torch.cat([torch.full((len(inputs[-1]) - len(spoken), CODEBOOKS), IGNORED), spoken]))
    pad = torch.nn.utils.rnn.pad_sequence
    padded = pad(labels, batch_first=True, padding_value=IGNORED)
    return model(inputs_embeds=pad(inputs, batch_first=True), labels=padded, use_cache=False), padded


def least_lead(logits: torch.Tensor, labels: torch.Tensor) -> float:
    right = logits.gather(-1, labels[..., None])
    return float((right - logits.scatter(-1, labels[..., None], -torch.inf).amax(-1, keepdim=True)).min())


@torch.no_grad()
def lead(model: Any, turns: list[Turn]) -> float:
    """The least by which a right code leads, over every code of every sentence in every context."""
    leads = []
    for context in CONTEXTS:
        outputs, labels = run(model, [[*(turns[index] for index in context), turn] for turn in turns])
        spoken = labels[:, 1:, 0] != IGNORED
        frames = labels[:, 1:][spoken]
        leads.append(least_lead(outputs.logits[:, :-1][spoken], frames[:, 0]))
        leads.append(least_lead(outputs.depth_decoder_logits, frames[:, 1:]))
    return min(leads)


def train(model: Any, turns: list[Turn]) -> float:
    """Returns the lead that it reached."""
    learned = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(learned, 0.01, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 15, 50 / (step + 1), 1))
    for step in range(1, MOST_STEPS + 1):
        contexts = [random.choice(CONTEXTS) if random.random() < 0.8 else () for _ in turns]
        batch = [[*(turns[index] for index in context), turn] for context, turn in zip(contexts, turns, strict=True)]
        optimizer.zero_grad()
        run(model, batch)[0].loss.backward()
        torch.nn.utils.clip_grad_norm_(learned, 1.0)
        optimizer.step()
        schedule.step()
        if step >= 100 and step % 25 == 0:
            reached: float = lead(model, turns)
            print(f"after {step} steps, the right code leads by at least {reached:.2f}", file=sys.stderr)
            if reached >= TRAINED_LEAD:
                return reached
    sys.exit("the model has not learned its sentences")


def main(folder: Path) -> None:
    stamp, version = folder / "trained-by", hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
    if stamp.exists() and stamp.read_text() == version:
        return
    random.seed(0)
    torch.manual_seed(0)
    tokenizer, mimi = byte_tokenizer(), MimiModel.from_pretrained("kyutai/mimi")
    turns = []
    for sentence, clip in zip(SENTENCES, clips(), strict=True):
        with torch.no_grad():
            frames = mimi.encode(torch.from_numpy(clip)[None, None]).audio_codes[0].T
        ids = torch.tensor(tokenizer(f"[0]{sentence}").input_ids)
        turns.append((ids, torch.cat([frames, torch.zeros_like(frames[:1])])))
    model = untrained(tokenizer, mimi)
    scale = LEAD / train(model, turns)
    for head in (model.lm_head, model.depth_decoder.codebooks_head):
        head.weight.data *= scale
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    stamp.write_text(version)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
