"""Lets prompts of different lengths share a denoiser's forward.

The text embeddings are padded under the denoiser's own mask, or passed as they are if it takes a
list of them. The warm-up turns this on only if it leaves the denoiser's output unchanged.

With `steady`, a text is padded to a multiple of `_BUCKET` instead of to the batch's longest, so
that a step cache sees the same shapes whichever requests share the step.
"""

import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

TEXT = "encoder_hidden_states"
_MASKS = ("encoder_hidden_states_mask", "encoder_attention_mask")
_BUCKET = 64


def mask_name(arguments: dict[str, Any], rows: int) -> str | None:
    """Return the name of the argument that masks the call's text. Its value may be None."""
    text = arguments.get(TEXT)
    if isinstance(text, Tensor) and text.ndim == 3 and len(text) == rows:
        for name in _MASKS:
            mask = arguments.get(name, False)
            if mask is None or (isinstance(mask, Tensor) and mask.shape == text.shape[:2]):
                return name
    return None


def is_texts(value: Any, path: tuple[Hashable, ...], sample: str) -> bool:
    """Return whether an argument, other than `sample`, lists each row's sequence of embeddings."""
    listed = isinstance(value, list) and len(path) == 1 and path != (sample,) and bool(value)
    return listed and all(isinstance(row, Tensor) and row.ndim == 2 for row in value)


def key(arguments: dict[str, Any], steady: bool) -> Hashable:
    """Return what must be equal for two calls' texts to be padded together."""
    text = arguments[TEXT]
    return text.shape[2], text.dtype, math.ceil(text.shape[1] / _BUCKET) if steady else None


def padded(calls: list[dict[str, Any]], mask: str, steady: bool) -> list[dict[str, Any]]:
    """Return each call's arguments, with its text and its `mask` padded to one length."""
    lengths = {call[TEXT].shape[1] for call in calls}
    length = math.ceil(max(lengths) / _BUCKET) * _BUCKET if steady else max(lengths)
    dtypes = [call[mask].dtype for call in calls if call[mask] is not None]
    if lengths == {length} and len(dtypes) in (0, len(calls)):
        return calls  # Add no mask where none is needed: the fastest attention kernels take none.
    result = []
    for call in calls:
        text, own = call[TEXT], call[mask]
        if own is None:
            own = text.new_ones(text.shape[:2], dtype=dtypes[0] if dtypes else torch.bool)
        more = length - text.shape[1]
        result.append(call | {TEXT: pad(text, (0, 0, 0, more)), mask: pad(own, (0, more))})
    return result


def with_another_text(arguments: dict[str, Any], rows: int, sample: str) -> dict[str, Any] | None:
    """Return the arguments with a longer or shorter text, or None if no text could be padded."""
    if mask := mask_name(arguments, rows):
        names = [name for name in (TEXT, mask) if arguments[name] is not None]
        return arguments | {name: _resized(arguments[name], 1) for name in names}
    names = [name for name, value in arguments.items() if is_texts(value, (name,), sample)]
    lists = {name: [_resized(row, 0) for row in arguments[name]] for name in names}
    return arguments | lists if lists else None


def _resized(text: Tensor, dim: int) -> Tensor:
    length = text.shape[dim]
    return torch.cat([text, text], dim) if length < 16 else text.narrow(dim, 0, length // 2)
