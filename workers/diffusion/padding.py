"""Lets texts of different lengths share a forward: padded under the denoiser's own mask, or as
they are where it takes a list. A trial must show that the denoiser's output stays the same."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

TEXT = "encoder_hidden_states"
_MASKS = ("encoder_hidden_states_mask", "encoder_attention_mask")
_BUCKET = 64


def mask_name(arguments: dict[str, Any], rows: int) -> str | None:
    """The argument that masks this call's text. A mask of None hides nothing."""
    text = arguments.get(TEXT)
    if isinstance(text, Tensor) and text.ndim == 3 and len(text) == rows:
        for name in _MASKS:
            mask = arguments.get(name, False)
            if mask is None or (isinstance(mask, Tensor) and mask.shape == text.shape[:2]):
                return name
    return None


def is_texts(value: Any, path: tuple[Hashable, ...], sample: str) -> bool:
    """Whether an argument is a list with a sequence of embeddings for each row."""
    listed = isinstance(value, list) and len(path) == 1 and path != (sample,) and bool(value)
    return listed and all(isinstance(row, Tensor) and row.ndim == 2 for row in value)


def key(arguments: dict[str, Any], steady: bool) -> Hashable:
    text = arguments[TEXT]
    return text.shape[2], text.dtype, _bucket(text.shape[1]) if steady else None


def _bucket(length: int) -> int:
    return -(-length // _BUCKET) * _BUCKET


def padded(calls: list[dict[str, Any]], mask: str, steady: bool) -> list[dict[str, Any]]:
    """To the longest text, or if `steady` to the bucket that all are in."""
    lengths = {call[TEXT].shape[1] for call in calls}
    length = _bucket(max(lengths)) if steady else max(lengths)
    dtypes = [call[mask].dtype for call in calls if call[mask] is not None]
    if lengths == {length} and len(dtypes) in (0, len(calls)):
        return calls  # the fastest attention kernels take no mask
    result = []
    for call in calls:
        text, own = call[TEXT], call[mask]
        if own is None:
            own = text.new_ones(text.shape[:2], dtype=dtypes[0] if dtypes else torch.bool)
        more = length - text.shape[1]
        result.append(call | {TEXT: pad(text, (0, 0, 0, more)), mask: pad(own, (0, more))})
    return result


def with_another_text(arguments: dict[str, Any], rows: int, sample: str) -> dict[str, Any] | None:
    def resized(text: Tensor, dim: int) -> Tensor:
        length = text.shape[dim]
        return torch.cat([text, text], dim) if length < 16 else text.narrow(dim, 0, length // 2)

    if mask := mask_name(arguments, rows):
        names = [name for name in (TEXT, mask) if arguments[name] is not None]
        return arguments | {name: resized(arguments[name], 1) for name in names}
    lists = {
        name: [resized(row, 0) for row in value]
        for name, value in arguments.items()
        if is_texts(value, (name,), sample)
    }
    return arguments | lists if lists else None
