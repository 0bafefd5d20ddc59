"""What the families' checkpoints and requests are made from."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from omnistage import Audio

DECODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
FIRST_MARK = 256  # The id of a byte-level tokenizer's first special token.
REF_TEXT = "This is my voice."
_TEXTS = ["Hello.", "A red dog ran by the blue sea.", "This is a mat.", "Rain, then sun at noon."]


class Family(NamedTuple):
    """One kind of model. Its requests are numbered from 0, and any number is valid."""

    task: str
    save: Callable[..., Any]  # Takes a `Path`.
    request: Callable[[int], tuple[dict, dict]]  # The inputs and the parameters.
    # Takes the folder, the request's number and a seed. Gives some of `text`, `audio` (the samples
    # of one channel) and `images`, as `assert_output` compares them.
    stock: Callable[[str, int, int], dict]
    clone_request: Callable[[int], tuple[dict, dict]] | None = None
    clone_stock: Callable[[str, int, int], dict] | None = None
    media: bool = False  # Whether it needs torchaudio or mistral-common.


def text(i):
    return _TEXTS[i % 4] + " Yes." * (i // 4)


def length(i):
    return (12, 22, 9, 17, 25, 14, 19, 10)[i % 8]


def clip(i, rate, seconds=None):
    """Return a noisy chirp, whose pitch and length depend on `i`."""
    time = np.arange(int(rate * (seconds or 0.3 + 0.02 * length(i)))) / rate
    noise = np.random.default_rng(i).normal(size=len(time))
    return Audio(0.4 * np.sin(900 * (i + 1) * time * (1 + time)) + 0.1 * noise.clip(-3, 3), rate)


def picture(i):
    pixels = np.random.default_rng(i).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize((64, 64 + 32 * (i % 2)))


def turn(role, words=None, sound=None):
    parts = [{"type": "text", "text": words}, {"type": "audio", "audio": sound}]
    return {"role": role, "content": [part for part in parts if part[part["type"]] is not None]}


def byte_tokenizer(marks, template=None, **named):
    """Return a tokenizer with a token for each byte, followed by `marks`."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: id for id, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(marks)
    if template:
        ids = [(mark, core.token_to_id(mark)) for mark in marks]
        core.post_processor = processors.TemplateProcessing(template, special_tokens=ids)
    usual = {key: named.pop(key) for key in ("bos_token", "eos_token", "pad_token") if key in named}
    return hf.TokenizersBackend(tokenizer_object=core, extra_special_tokens=named, **usual)


@torch.no_grad()
def randomized(model, **gains):
    """Draw weights through which every input reaches the output.

    `gains` scales the weights whose names contain a key, with `__` for a dot."""
    torch.manual_seed(0)
    gains = {"q_proj.weight": 2} | {key.replace("__", "."): gain for key, gain in gains.items()}
    tables = {f"{n}.weight" for n, m in model.named_modules() if isinstance(m, torch.nn.Embedding)}
    for name, weight in model.named_parameters():
        if name.endswith(("original0", "alpha", "snake1.alpha")):
            weight.fill_(1)  # The norm of a convolution's weight, or a snake's frequency.
        elif weight.ndim > 1:
            weight.normal_(std=1 if name in tables else weight[0].numel() ** -0.5)
        else:
            weight.add_(0.1 * torch.randn_like(weight))
        for part, gain in gains.items():
            if part in name:
                weight.mul_(gain)
    for name, buffer in model.named_buffers():
        if name.endswith(("codebook.embed", "codebook.embed_sum")):
            buffer.normal_()
    return model.eval()


def save(folder, model, *others, **generation):
    model.generation_config._from_model_config = False
    for name, value in generation.items():
        setattr(model.generation_config, name, value)
    for part in (model, *others):
        part.save_pretrained(folder)


def saved_codec(folder, codec):
    """Save a codec that has its own repository on the hub, and return it loaded from there."""
    codec.save_pretrained(folder / "codec")
    return type(codec).from_pretrained(folder / "codec")


@functools.cache
def loaded(folder, auto="AutoModelForTextToWaveform"):
    return hf.AutoProcessor.from_pretrained(folder), getattr(hf, auto).from_pretrained(folder)


def samples(wave):
    return {"audio": wave.detach().float().numpy().reshape(-1)}
