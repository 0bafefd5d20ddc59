"""Decides whether shared forwards serve a model: from its config, then by trying it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .packed import PackedRunner, attention_of
from .padded import PaddedRunner
from .sequence import EMBEDDED, Runner, Sequence, trial_sequence
from .stock import StockRunner

# Settings that change greedy output and that only `generate` applies, with their neutral values.
_GENERATE_ONLY = {
    "bad_words_ids": None,
    "begin_suppress_tokens": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "sequence_bias": None,
    "suppress_tokens": None,
}


class Unservable(Exception):
    """The message says why."""


Shapes = tuple[
    tuple[tuple[int, int], ...], ...
]  # each layer's heads and dim, of keys and of values


class Layout(NamedTuple):
    """What a packed forward showed."""

    token_bytes: int  # of KV
    layers: Shapes
    logits: int
    takes_embeds: bool


class _Watched(PackedRunner):
    """Notes what the model asks of its attention."""

    windowed = False
    token_bytes = 0
    layers: Shapes = ()

    def attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **kwargs: Any
    ) -> tuple[Tensor, None]:
        for name, given in (("attention_mask", rest[0] if rest else None), *kwargs.items()):
            if isinstance(given, Tensor) and name not in ("position_ids", "cache_position"):
                raise Unservable(f"its attention takes `{name}`")
        self.windowed |= kwargs.get("sliding_window") is not None
        self.token_bytes += (key.nbytes + value.nbytes) // key.shape[2]
        self.layers += (tuple((x.shape[1], x.shape[3]) for x in (key, value)),)
        return super().attend(module, query, key, value, **kwargs)


@torch.inference_mode()
def probe(model: Any, max_length: int) -> Layout:
    """Raises Unservable, as the other probes do. The model is left as it was."""
    config = model.config.get_text_config()
    _check_settings(model, config, max_length)
    embed = model.get_input_embeddings()
    rows = torch.randint(len(embed.weight), (2, 6), generator=torch.Generator().manual_seed(0))
    expected = model(input_ids=rows.to(model.device), use_cache=False).logits[:, -1].float().cpu()
    with _trying(model, "a packed forward"):
        runner = _Watched(model, capacity=12, prefix_reuse=False)
        sequences = [Sequence(row[:5], 5, 6) for row in rows.tolist()]
        runner.forward(sequences)
        token_bytes, layers = runner.token_bytes, runner.layers
        for sequence, row in zip(sequences, rows.tolist(), strict=True):
            sequence.tokens = row
        got = _logits(runner, sequences)
        runner.release(sequences[0])
        takes_embeds = False
        with suppress(Exception):  # Gemma 3n looks each id up in every layer
            embedded = Sequence([EMBEDDED] * 6, 6, 6, embeds=embed(rows[0].to(model.device)))
            takes_embeds = _close(model, _logits(runner, [embedded]), expected[:1])

    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
    window = getattr(config, "sliding_window", None) if "sliding_attention" in layer_types else None
    if window and window < max_length and not runner.windowed:
        raise Unservable("its sliding window is not passed to its attention")
    if not token_bytes or not _close(model, got, expected):
        raise Unservable("a packed forward differs from a stock one")
    return Layout(token_bytes, layers, expected.shape[1], takes_embeds)


@torch.inference_mode()
def probe_images(model: Any, example: Sequence) -> None:
    """Whether packed forwards can go on from a stock forward of a prompt with an image."""
    with _trying(model, "a prompt with an image"):
        expected = _third(StockRunner(model), example)
        got = _third(PackedRunner(model, example.size, prefix_reuse=False), example)
    if not _close(model, got, expected):
        raise Unservable("after an image, a packed forward differs from a stock one")


@torch.inference_mode()
def probe_padded(model: Any) -> bool:
    """Returns whether answers of different lengths can share a step."""
    _check_generation(model)
    runner = PaddedRunner(model)
    late, early = (trial_sequence(model, prompt) for prompt in ([3, 4], [6, 7, 8, 9, 10]))
    with _trying(model, "a padded forward"):
        expected = _third(StockRunner(model), late)
        for batch in [[early]] * (4 if runner.ragged else 1) + [[late], [early, late]]:
            runner.forward(batch)
            for sequence in batch:
                sequence.tokens.append(5)
        got = _logits(runner, [early, late])[1:]
    if not _close(model, got, expected):
        raise Unservable("a padded forward differs from a stock one")
    return runner.ragged


@contextmanager
def _trying(model: Any, what: str) -> Iterator[None]:
    stock_attention = attention_of(model)
    try:
        yield
    except Unservable:
        raise
    except Exception as error:
        raise Unservable(f"{what} raised {error!r}") from error
    finally:
        model.set_attn_implementation(stock_attention)


def _logits(runner: Runner, sequences: list[Sequence]) -> Tensor:
    return torch.stack([row for row in runner.forward(sequences) if row is not None])


def _third(runner: Runner, example: Sequence) -> Tensor:
    """The logits for the third token of an answer."""
    sequence = replace(example, tokens=list(example.tokens))
    for _ in range(3):
        logits = _logits(runner, [sequence])
        sequence.tokens.append(5)
    runner.release(sequence)
    return logits


def _close(model: Any, got: Tensor, expected: Tensor) -> bool:
    tolerance = 1e-3 if model.dtype == torch.float32 else 0.15
    return bool((got - expected).norm() <= tolerance * expected.norm())


def _check_settings(model: Any, config: Any, max_length: int) -> None:
    """What a short trial cannot show."""
    if not model.is_backend_compatible():
        raise Unservable("its attention cannot be replaced")
    others = set(getattr(config, "layer_types", None) or ()) - {
        "full_attention",
        "sliding_attention",
    }
    if others:
        raise Unservable(f"it has {', '.join(sorted(others))} layers")
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *(part for part in rope.values() if isinstance(part, dict))):
        # Dynamic RoPE needs no such check: it starts beyond the longest length that we accept.
        if each.get("rope_type") == "longrope":
            switch = each["original_max_position_embeddings"]
            if max_length > switch:
                raise Unservable(f"its RoPE changes beyond {switch} tokens (see max_model_len)")
    _check_generation(model)


def _check_generation(model: Any) -> None:
    for name, neutral in _GENERATE_ONLY.items():
        if getattr(model.generation_config, name, None) not in (None, neutral, []):
            raise Unservable(f"its generation config sets `{name}`")
