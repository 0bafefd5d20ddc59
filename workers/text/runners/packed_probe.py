"""Decides at load whether the packed runner can serve a model: by its config, then by a trial.

Each probe raises `Unservable` on failure, and leaves the model as it found it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

from ...model.packed.cache import KVCache
from ...model.tolerance import agrees
from ...runtime.device.memory import is_out_of_memory
from ..sequence import EMBEDDED, Sequence
from .merged import MergedRunner
from .packed import PackedRunner
from .stock_prefill import attention_of
from .trial import Trial, Unservable, attention_modules, examples

# Tensors that the packed attention applies, or that say nothing which it does not know.
_KNOWN_ARGUMENTS = ("s_aux", "position_ids", "cache_position", "logits_to_keep")


class Layout(NamedTuple):
    """What the packed probe learned about a model."""

    cache: KVCache  # It is empty, and has the model's layers.
    logits: int
    takes_embeds: bool

    @property
    def head_shapes(self) -> list[torch.Size]:
        """The heads and dim of each layer's keys, then of its values, layer by layer."""
        return [buffer.shape[1:] for layer in self.cache.layers for buffer in layer.buffers]


def probe_packed(model: Any, max_length: int) -> Layout:
    """Check that packed forwards equal stock ones, with FlashAttention if that passes."""
    if not model.is_backend_compatible():
        raise Unservable("its attention cannot be replaced")
    layer_types = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    if others := layer_types - {"full_attention", "sliding_attention"}:
        raise Unservable(f"it has {', '.join(sorted(others))} layers")
    if may_use_flash(model):
        with suppress(Unservable):
            return _probe(model, max_length, KVCache(fused=True))
    try:
        return _probe(model, max_length, KVCache())
    except Unservable:
        _probe(model, max_length, KVCache(), late=False)
        raise Unservable(
            "a packed forward differs from a stock one at late positions (see max_model_len)"
        ) from None


def may_use_flash(model: Any) -> bool:
    return bool(model.device.type == "cuda" and model.dtype.itemsize == 2)


def _probe(model: Any, max_length: int, cache: KVCache, late: bool = True) -> Layout:
    trial = Trial(model, examples(model, max_length if late else 0))
    with _trying(model, "a packed forward"):
        runner = PackedRunner(model, cache)
        runner.inspect = _check_arguments
        got = trial.run(runner)
        logits = got[model, 0][0]
        takes_embeds = _takes_embeds(model, runner, logits)
    config = model.config.get_text_config()
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
    window = getattr(config, "sliding_window", None) if "sliding_attention" in layer_types else None
    if window and window < max_length and not any(cache.pools):
        raise Unservable("its sliding window is not passed to its attention")
    with _trying(model, "a stock forward"), _watching_lengths(model) as new_cache:
        if not cache.layers or trial.judge(partial(trial.uncached, cache=new_cache))(got):
            raise Unservable("a packed forward differs from a stock one")
    cache.free_storage()
    return Layout(cache, len(logits), takes_embeds)


def probe_after_media(model: Any, layout: Layout, kind: str, example: Sequence) -> None:
    """Check that packed forwards can continue from a stock forward of a prompt with media."""
    trial = Trial(model, [example])
    with _trying(model, f"a prompt with {kind}"):
        try:
            got = trial.run(PackedRunner(model, layout.cache))
        finally:
            layout.cache.free_storage()
    with _trying(model, f"a prompt with {kind}"):  # The stock attention is back by now.
        if trial.judge(partial(trial.run, MergedRunner(model)))(got):
            raise Unservable(f"after {kind}, a packed forward differs from a stock one")


def _check_arguments(arguments: dict[str, Any]) -> None:
    for name, given in arguments.items():
        if isinstance(given, Tensor) and name not in _KNOWN_ARGUMENTS:
            raise Unservable(f"its attention takes `{name}`")


@contextmanager
def _watching_lengths(model: Any) -> Iterator[type]:
    """Yield a cache class that refuses to tell an attention module its length.

    A packed forward has no stock cache. What a module derives from the length, such as Llama 4's
    attention temperature, may begin to matter only far beyond the lengths of a trial."""
    inside: list[Any] = []

    class Watched(DynamicCache):  # type: ignore[misc]
        def get_seq_length(self, layer_idx: int = 0) -> Any:
            if inside:
                raise Unservable("its attention reads the cache's length")
            return super().get_seq_length(layer_idx)

    with ExitStack() as hooks:
        for module in attention_modules(model):
            hooks.enter_context(module.register_forward_pre_hook(lambda m, _: inside.append(m)))
            hooks.enter_context(module.register_forward_hook(lambda m, *_: inside.remove(m)))
        yield Watched


def _takes_embeds(model: Any, runner: PackedRunner, expected: Tensor) -> bool:
    """Return whether the first example's embeddings give its `expected` logits.

    Gemma 3n's do not, because it looks each token id up again in every layer."""

    def logits(sequence: Sequence) -> Tensor | None:
        try:
            return runner.forward([sequence])[0]
        finally:
            runner.release(sequence)

    example = examples(model)[0]
    embeds = model.get_input_embeddings()(torch.tensor(example.tokens, device=model.device))
    try:
        got = logits(Sequence([EMBEDDED] * len(embeds), embeds=embeds))
        return agrees(got, expected, partial(logits, example))
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return False


@contextmanager
def _trying(model: Any, what: str) -> Iterator[None]:
    """Turn the model's errors into `Unservable`, and restore the model's attention afterwards."""
    stock_attention = attention_of(model)
    try:
        with torch.inference_mode():
            yield
    except Unservable:
        raise
    except Exception as error:
        if is_out_of_memory(error):  # That says nothing about the model.
            raise
        raise Unservable(f"{what} raised {error!r}") from error
    finally:
        model.set_attn_implementation(stock_attention)
