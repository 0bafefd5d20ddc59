"""Exports and imports the value `kv_cache`, with which one stage continues another's prefill."""

from typing import Any

import torch
from msgspec import structs
from torch import Tensor

from ....stages.options.convert import convert
from ....transport.errors import InvalidRequest
from ..sequence import EMBEDDED, Prefilled, Sequence
from .packed import PackedRunner
from .packed_probe import Layout
from .runner import Runner


class _KVCacheValue(Prefilled):
    """The documented keys of `kv_cache`."""

    tokens: list[int]
    model: str  # Identifies the weights and adapters that computed the cache.
    continued: bool = False  # See `Sequence.continued`.


def export_cache(runner: Runner, sequence: Sequence, logits: Tensor, model: str) -> dict[str, Any]:
    """Return a running sequence's KV as the output `kv_cache`."""
    assert isinstance(runner, PackedRunner)
    fields = structs.asdict(runner.read_cache(sequence, logits))
    continued = sequence.continued or len(sequence.tokens) > sequence.prompt_length
    return fields | {"tokens": sequence.tokens, "model": model, "continued": continued}


def import_cache(given: dict[str, Any], layout: Layout, vocab_size: int, model: str) -> Sequence:
    """Check a `kv_cache` against this model, and return it as a prompt."""
    try:
        value = convert(given, _KVCacheValue, InvalidRequest)
        if value.model != model:
            raise InvalidRequest(f"it is from the model {value.model}, and this is {model}")
        _check(value, layout, vocab_size)
    except InvalidRequest as error:
        raise InvalidRequest(f"kv_cache: {error}") from None
    return Sequence(list(value.tokens), prefilled=value, continued=value.continued)


def _check(value: _KVCacheValue, layout: Layout, vocab_size: int) -> None:
    """Refuse a cache whose tokens, shapes or values do not fit this model."""
    tokens, layers = value.tokens, len(layout.head_shapes) // 2
    if not tokens or min(tokens) < EMBEDDED or max(tokens) >= vocab_size:
        raise InvalidRequest(f"tokens: expected ids below {vocab_size}")
    if value.next_position > len(tokens) + 1:  # Some models count from 1.
        raise InvalidRequest(f"next_position: it is beyond the cache's {len(tokens)} tokens")
    keys, values = ((layers, 1, heads, len(tokens), dim) for heads, dim in layout.head_shapes[:2])
    for name, shape in (("keys", keys), ("values", values), ("logits", (layout.logits,))):
        tensor = getattr(value, name)
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
            raise InvalidRequest(f"{name}: expected a tensor of floats")
        if tensor.shape != shape:
            raise InvalidRequest(f"{name}: expected shape {shape}, got {tuple(tensor.shape)}")
        if name != "logits" and not torch.stack(tensor.aminmax()).isfinite().all():
            raise InvalidRequest(f"{name}: they hold NaN or infinity")
