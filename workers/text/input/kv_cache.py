"""The value `kv_cache`: what another stage needs to go on as if it had read the tokens itself."""

from typing import Any

import torch
from msgspec import Struct, structs
from torch import Tensor

from ....stages.options.common import Count
from ....stages.options.convert import convert
from ....transport.errors import InvalidRequest
from ..runners.packed import PackedRunner
from ..runners.probe import Layout
from ..sequence import EMBEDDED, Prefilled, Sequence
from .prompt import Prompt


class Value(Struct):
    keys: Any  # [layers, 1, heads, tokens, dim]
    values: Any
    tokens: list[int]
    logits: Any  # of the next token
    next_position: Count
    model: str
    continued: bool = False  # as in `Prompt`


class Handover:
    def __init__(self, runner: PackedRunner, layout: Layout, vocabulary: int) -> None:
        self._runner = runner
        self._layout = layout
        self._vocabulary = vocabulary

    def give(
        self, sequence: Sequence, logits: Tensor, model: str, continued: bool
    ) -> dict[str, Any]:
        keys, values = self._runner.cache_of(sequence)
        position = len(sequence.tokens) + sequence.shift
        continued |= len(sequence.tokens) > sequence.prompt_length
        value = Value(keys, values, sequence.tokens, logits, position, model, continued)
        return structs.asdict(value)

    def take(self, given: dict[str, Any], model: str) -> Prompt:
        try:
            value = convert(given, Value, InvalidRequest)
            self._check(value, model)
        except InvalidRequest as error:
            raise InvalidRequest(f"kv_cache: {error}") from None
        layers = list(zip(value.keys, value.values, strict=True))
        prefilled = Prefilled(layers, value.logits, value.next_position)
        return Prompt(value.tokens, prefilled=prefilled, continued=value.continued)

    def _check(self, value: Value, model: str) -> None:
        if value.model != model:
            raise InvalidRequest(f"it is from the model {value.model}, and this is {model}")
        tokens, layers = value.tokens, self._layout.layers
        if not tokens or min(tokens) < EMBEDDED or max(tokens) >= self._vocabulary:
            raise InvalidRequest(f"tokens: expected ids below {self._vocabulary}")
        if value.next_position > len(tokens) + 1:  # some models count from 1
            raise InvalidRequest(f"next_position: it is beyond its {len(tokens)} tokens")
        keys, values = ((len(layers), 1, heads, len(tokens), dim) for heads, dim in layers[0])
        for name, shape in (("keys", keys), ("values", values), ("logits", (self._layout.logits,))):
            tensor = getattr(value, name)
            if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
                raise InvalidRequest(f"{name}: expected a tensor of floats")
            if tensor.shape != shape:
                raise InvalidRequest(f"{name}: expected shape {shape}, got {tuple(tensor.shape)}")
            if name != "logits" and not torch.stack(tensor.aminmax()).isfinite().all():
                raise InvalidRequest(f"{name}: not all are finite")
