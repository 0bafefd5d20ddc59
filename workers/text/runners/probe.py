"""Decides whether shared forwards serve a model: from its config, then by trying it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...model.tolerance import agrees
from ..generation_config import needs_generate
from ..sequence import EMBEDDED, Sequence, trial_sequence
from .packed import PackedRunner, attention_of
from .padded import PaddedRunner
from .stock import StockRunner
from .trial import Trial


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

    def forward(self, sequences: list[Sequence]) -> list[Tensor | None]:
        self._noted: list[tuple[int, Any]] = []
        rows = super().forward(sequences)
        self.token_bytes = sum(size for size, _ in self._noted)
        self.layers = tuple(shapes for _, shapes in self._noted)
        return rows

    def attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **kwargs: Any
    ) -> tuple[Tensor, None]:
        for name, given in (("attention_mask", rest[0] if rest else None), *kwargs.items()):
            if isinstance(given, Tensor) and name not in ("position_ids", "cache_position"):
                raise Unservable(f"its attention takes `{name}`")
        self.windowed |= kwargs.get("sliding_window") is not None
        shapes = tuple((x.shape[1], x.shape[3]) for x in (key, value))
        self._noted.append(((key.nbytes + value.nbytes) // key.shape[2], shapes))
        return super().attend(module, query, key, value, **kwargs)


@torch.inference_mode()
def probe(model: Any, max_length: int) -> Layout:
    """Raises Unservable, as the other probes do. The model is left as it was."""
    config = model.config.get_text_config()
    _check_settings(model, config, max_length)
    trial = Trial(model, [Sequence(p, len(p), 0) for p in _prompts(model)], [[0], [0, 1, 2]])
    with _trying(model, "a packed forward"):
        runner = _Watched(model, capacity=128, prefix_reuse=False)
        got = trial.together(runner)
        takes_embeds = _takes_embeds(model, runner, got[0][0])
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
    window = getattr(config, "sliding_window", None) if "sliding_attention" in layer_types else None
    if window and window < max_length and not runner.windowed:
        raise Unservable("its sliding window is not passed to its attention")
    with _trying(model, "a stock forward"):
        if not runner.token_bytes or not trial.passes(got, trial.uncached):
            raise Unservable("a packed forward differs from a stock one")
    return Layout(runner.token_bytes, runner.layers, got[0].shape[1], takes_embeds)


@torch.inference_mode()
def probe_images(model: Any, example: Sequence) -> None:
    """Whether packed forwards can go on from a stock forward of a prompt with an image."""
    trial = Trial(model, [example], [[0]])
    with _trying(model, "a prompt with an image"):
        got = trial.together(PackedRunner(model, 2 * example.size + 128, prefix_reuse=False))
    with _trying(model, "a prompt with an image"):
        if not trial.passes(got, lambda: trial.alone(StockRunner(model))):
            raise Unservable("after an image, a packed forward differs from a stock one")


@torch.inference_mode()
def probe_padded(model: Any) -> bool:
    """Returns whether answers of different lengths can share a step."""
    _check_generation(model)
    runner = PaddedRunner(model)
    examples = [trial_sequence(model, prompt) for prompt in _prompts(model)]
    trial = Trial(model, examples, [[0]] * (4 if runner.ragged else 1) + [[1, 2]])
    with _trying(model, "a padded forward"):
        if not trial.passes(trial.together(runner), lambda: trial.alone(StockRunner(model))):
            raise Unservable("a padded forward differs from a stock one")
    return runner.ragged


def _prompts(model: Any) -> list[list[int]]:
    """Short ones, in which each token weighs much."""
    count, generator = len(model.get_input_embeddings().weight), torch.Generator().manual_seed(0)
    return [torch.randint(count, [length], generator=generator).tolist() for length in (4, 7, 2)]


def _takes_embeds(model: Any, runner: PackedRunner, expected: Tensor) -> bool:
    """Gemma 3n does not: it looks each id up in every layer. `expected` are the first prompt's
    logits."""
    tokens = _prompts(model)[0]
    embeds = model.get_input_embeddings()(torch.tensor(tokens, device=model.device))

    def logits(tokens: list[int], embeds: Tensor | None = None) -> list[Tensor | None]:
        sequence = Sequence(tokens, len(tokens), len(tokens), embeds=embeds)
        try:
            return runner.forward([sequence])
        finally:
            runner.release(sequence)

    with suppress(Exception):
        given = logits([EMBEDDED] * len(tokens), embeds)
        return agrees(given, expected, lambda: logits(tokens))
    return False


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
    if name := needs_generate(model.generation_config):
        raise Unservable(f"its generation config sets `{name}`")
