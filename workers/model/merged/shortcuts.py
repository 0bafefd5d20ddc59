"""Removes work that a stock `generate` repeats for every token. No result changes."""

from typing import Any

import torch
from torch import Tensor
from transformers import SuppressTokensAtBeginLogitsProcessor, SuppressTokensLogitsProcessor

from ..wrapping import Function, wrap_method


def take_shortcuts(model: Any) -> None:
    if model.config.is_encoder_decoder and not hasattr(model, "_reorder_cache"):
        model._reorder_cache = _reorder_beams
    for module in model.modules():
        if hasattr(module, "_get_logits_processor"):
            wrap_method(module, "_get_logits_processor", _with_indexed_bans)


def _reorder_beams(cache: Any, beams: Tensor) -> Any:
    """Leave out the keys of cross-attention, which all beams have alike. Stock copies them too."""
    getattr(cache, "self_attention_cache", cache).reorder_cache(beams)
    return cache


def _with_indexed_bans(stock: Function, /, *args: Any, **kwargs: Any) -> Any:
    found = stock(*args, **kwargs)
    return type(found)(map(_indexed, found))


def _indexed(processor: Any) -> Any:
    """Ban tokens by index. Stock's search of the vocabulary takes a quarter of Whisper's time."""
    if type(processor) is SuppressTokensLogitsProcessor:
        return _Bans(processor.suppress_tokens)
    if type(processor) is SuppressTokensAtBeginLogitsProcessor:
        return _Bans(processor.begin_suppress_tokens, processor.begin_index)
    return processor


class _Bans:
    """Bans tokens at one position, or with None, at all."""

    def __init__(self, tokens: Tensor, position: int | None = None) -> None:
        self._tokens, self._position = tokens.long(), position
        self._known: Tensor | None = None

    def __call__(self, seen: Tensor, scores: Tensor) -> Tensor:
        if self._position not in (None, seen.shape[-1]):
            return scores
        if self._known is None:
            tokens = self._tokens.to(scores.device)
            self._known = tokens[(tokens >= 0) & (tokens < scores.shape[-1])]
        return scores.index_fill(-1, self._known, -torch.inf)
