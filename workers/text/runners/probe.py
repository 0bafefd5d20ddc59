"""Decides at load which runners can serve a model: first from its config, then by trying them.

Each probe raises `Unservable` on failure, and leaves the model as it found it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...model.tolerance import agrees
from ..sequence import EMBEDDED, Sequence, decoder_sequence
from .packed import PackedRunner, attention_of
from .padded import PaddedRunner
from .runner import Runner
from .slots import Slots
from .stock import StockRunner
from .trial import Trial


class Unservable(Exception):
    """A runner cannot serve the model. The message is the reason that `health()` shows."""


class Layout(NamedTuple):
    """What the packed probe learned about a model."""

    token_bytes: int  # The size of one token's KV.
    head_shapes: list[tuple[int, int]]  # See `KVCache.head_shapes`.
    logits: int
    takes_embeds: bool


def probe_packed(model: Any, max_length: int) -> Layout:
    """Check that packed forwards equal a stock one."""
    config = model.config.get_text_config()
    _check_config(model, config, max_length)
    windows = set()

    def inspect(arguments: dict[str, Any]) -> None:
        for name, given in arguments.items():
            if isinstance(given, Tensor) and name not in ("position_ids", "cache_position"):
                raise Unservable(f"its attention takes `{name}`")
        windows.add(arguments.get("sliding_window"))

    trial, slots = Trial(model, _examples(model), [[0], [0, 1, 2]]), Slots(128)
    with _trying(model, "a packed forward"):
        runner = PackedRunner(model, slots)
        runner.inspect = inspect
        got = trial.run(runner)
        takes_embeds = _takes_embeds(model, runner, got[0][0])
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
    window = getattr(config, "sliding_window", None) if "sliding_attention" in layer_types else None
    if window and window < max_length and windows <= {None}:
        raise Unservable("its sliding window is not passed to its attention")
    cache = slots.cache
    with _trying(model, "a stock forward"):
        if not cache.held_bytes() or not trial.passes(got, trial.uncached):
            raise Unservable("a packed forward differs from a stock one")
    token_bytes = cache.held_bytes() // (cache.slots * cache.length)
    return Layout(token_bytes, cache.head_shapes(), got[0].shape[1], takes_embeds)


def probe_images(model: Any, example: Sequence) -> None:
    """Check that packed forwards can continue from a stock forward of a prompt with an image."""
    trial, slots = Trial(model, [example], [[0]]), Slots(2 * len(example.tokens) + 128)
    with _trying(model, "a prompt with an image"):
        got = trial.run(PackedRunner(model, slots))
    with _trying(model, "a prompt with an image"):  # The stock attention is back by now.
        if not trial.passes(got, lambda: trial.run(StockRunner(model), alone=True)):
            raise Unservable("after an image, a packed forward differs from a stock one")


def probe_padded(model: Any) -> bool:
    """Check padded batches, and return whether answers of different lengths can share one."""
    runner = PaddedRunner(model)
    trial = Trial(model, _examples(model), [[0]] * (4 if runner.ragged else 1) + [[1, 2]])
    with _trying(model, "a padded forward"):
        if not trial.passes(trial.run(runner), lambda: trial.run(StockRunner(model), alone=True)):
            raise Unservable("a padded forward differs from a stock one")
    return runner.ragged


@torch.inference_mode()
def can_interleave(model: Any) -> bool:
    """Return False for a model that keeps a request's state on its layers, like RecurrentGemma."""

    def last_logits(*prompts: list[int]) -> Tensor | None:
        return _last_logits(StockRunner(model), 2 * [_example(model, each) for each in prompts])

    alone, second = last_logits([3, 4]), last_logits([6, 7], [3, 4])
    return agrees(second, alone, lambda: last_logits([3, 4]))


def _last_logits(runner: Runner, turns: list[Sequence]) -> Tensor | None:
    """Step each of the `turns` alone, with a fixed next token, and return the last one's logits."""
    for sequence in turns:
        (logits,) = runner.forward([sequence])
        sequence.tokens.append(5)
    for sequence in turns:
        runner.release(sequence)
    return logits


def _example(model: Any, prompt: list[int]) -> Sequence:
    """Return a sequence with room for a few more tokens."""
    sequence = Sequence(list(prompt))
    if model.config.is_encoder_decoder:
        sequence = decoder_sequence(model, sequence)
    return replace(sequence, size=len(sequence.tokens) + 3, ignore_eos=True)


def _examples(model: Any) -> list[Sequence]:
    """Return random prompts. They are short, so that a fault in any one token shows."""
    count, generator = len(model.get_input_embeddings().weight), torch.Generator().manual_seed(0)
    prompts = (torch.randint(count, [length], generator=generator) for length in (4, 7, 2))
    return [_example(model, prompt.tolist()) for prompt in prompts]


def _takes_embeds(model: Any, runner: PackedRunner, expected: Tensor) -> bool:
    """Return whether the first example's embeddings give its `expected` logits.

    Gemma 3n's do not, because it looks each token id up again in every layer."""
    example = _examples(model)[0]
    embeds = model.get_input_embeddings()(torch.tensor(example.tokens, device=model.device))
    embedded = Sequence([EMBEDDED] * len(embeds), len(embeds), embeds=embeds)
    with suppress(Exception):
        got = _last_logits(runner, [embedded])
        return agrees(got, expected, lambda: _last_logits(runner, [example]))
    return False


@contextmanager
def _trying(model: Any, what: str) -> Iterator[None]:
    """Turn any error into `Unservable`, and restore the model's attention afterwards."""
    stock_attention = attention_of(model)
    try:
        with torch.inference_mode():
            yield
    except Unservable:
        raise
    except Exception as error:
        raise Unservable(f"{what} raised {error!r}") from error
    finally:
        model.set_attn_implementation(stock_attention)


def _check_config(model: Any, config: Any, max_length: int) -> None:
    """Refuse the features whose effect a short trial cannot show."""
    if not model.is_backend_compatible():
        raise Unservable("its attention cannot be replaced")
    layer_types = set(getattr(config, "layer_types", None) or ())
    if others := layer_types - {"full_attention", "sliding_attention"}:
        raise Unservable(f"it has {', '.join(sorted(others))} layers")
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *(part for part in rope.values() if isinstance(part, dict))):
        # Dynamic RoPE needs no such check: it starts beyond the longest length that we accept.
        if each.get("rope_type") == "longrope":
            switch = each["original_max_position_embeddings"]
            if max_length > switch:
                raise Unservable(f"its RoPE changes beyond {switch} tokens (see max_model_len)")
