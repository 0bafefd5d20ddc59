"""Runs a model's encoders in steps of their own, and caches their outputs by content.

No model's arguments are known here. To encode an item, the stock forward starts on a prompt that
has only that item, and is stopped when its encoder returns. Later, the forward of the whole prompt
calls the same encoder, and is handed the items' joined outputs."""

from collections import OrderedDict
from collections.abc import Hashable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...model.merged.merger import MergedCall
from ...model.wrapping import Function, wrap_method
from ...nested import leaves, rebuilt
from ...runtime.scheduler import Need
from ..sequence import MediaItem, Sequence
from .runner import FEATURES, Runner, to_model

DEFAULT_CACHE_BYTES = 256 * 2**20
_WANTED: ContextVar[str] = ContextVar("wanted_encoder", default="")


class _Encoded(BaseException):
    """Stops a forward, and carries its encoder's output."""


class Encoders:
    """Turns each sequence's `unencoded` items into its `features`.

    Requests that bring the same item share one call, and different calls share linear layers."""

    def __init__(self, runner: Runner, budget: int) -> None:
        self._runner = runner
        self._budget = budget
        self._cache: OrderedDict[Hashable, Any] = OrderedDict()  # The least recently used first.
        self._bytes = 0
        self._calls: dict[Hashable, MergedCall] = {}
        # Each sequence's outputs by key, or None for those that it waits for.
        self._outputs: dict[Sequence, dict[Hashable, Any]] = {}

    def need(self, sequence: Sequence) -> Need | None:
        """Return the sequence's next step, or None if it has nothing to encode."""
        if not sequence.unencoded:
            return None
        key = "encoders", sequence.adapters
        return self._runner.slice_need(sequence)._replace(key=key, minor=True)

    def step(self, sequences: list[Sequence]) -> None:
        """Advance the encoders by one slice. After an error, their calls start again."""
        calls: dict[Hashable, MergedCall] = {}
        for sequence in sequences:
            outputs = self._outputs.setdefault(sequence, {})
            for item in sequence.unencoded:
                if (key := _key(sequence, item)) in self._cache:
                    self._cache.move_to_end(key)
                    outputs[key] = self._cache[key]
                elif outputs.setdefault(key) is None:
                    if not self._calls.get(key):  # A call is false once it has ended.
                        self._calls[key] = MergedCall(partial(encode, self._runner.model, item))
                    calls[key] = self._calls[key]
        results = self._runner.advance_slice([*calls.values()]) if calls else []
        for key, output in zip(calls, results, strict=True):
            if output is not None:
                self._finish(key, output)
        for sequence in sequences:
            found = [self._outputs[sequence][_key(sequence, item)] for item in sequence.unencoded]
            if all(output is not None for output in found):
                take_features(sequence, found)
                self.release(sequence)

    def release(self, sequence: Sequence) -> None:
        """Forget a sequence, and stop the calls that no other waits for."""
        for key in self._outputs.pop(sequence, ()):
            if key in self._calls and not any(key in own for own in self._outputs.values()):
                self._calls.pop(key).cancel()

    def held_bytes(self) -> int:
        return self._bytes

    def drop(self) -> None:
        self._cache.clear()
        self._bytes = 0

    def _finish(self, key: Hashable, output: Any) -> None:
        del self._calls[key]
        for outputs in self._outputs.values():
            if key in outputs:
                outputs[key] = output
        if (size := _size(output)) <= self._budget:
            self._cache[key] = output
            self._bytes += size
        while self._bytes > self._budget:
            self._bytes -= _size(self._cache.popitem(last=False)[1])


def intercept(model: Any, kind: str) -> bool:
    """Wrap the model's encoder for one kind of media. Return False if none is found.

    That is `get_image_features` or the like, which includes the projection, or else the tower."""
    name = f"get_{kind}_features"
    owner = next((each for each in (model.base_model, model) if hasattr(each, name)), None)
    if owner is None and kind != "video":  # A tower's calls for pictures and video look alike.
        owner, name = model.get_encoder(kind), "forward"
    if owner is None or (owner is model and name == "forward"):
        return False
    wrap_method(owner, name, partial(_intercepted, kind))
    return True


def encode(model: Any, item: MediaItem) -> Any:
    """Return what the model's encoder makes of an item."""
    token = _WANTED.set(item.kind)
    try:
        model(**to_model(item.inputs, model))
    except _Encoded as encoded:
        return _joined([_without_inner_states(encoded.args[0])])  # A view would hold others' rows.
    finally:
        _WANTED.reset(token)
    raise RuntimeError(f"the model's forward did not call its {item.kind} encoder")


def take_features(sequence: Sequence, outputs: list[Any]) -> None:
    """Give a sequence its `features`, from the output for each of its `unencoded` items."""
    by_kind: dict[str, list[Any]] = {}
    for item, output in zip(sequence.unencoded, outputs, strict=True):
        by_kind.setdefault(item.kind, []).append(output)
    sequence.features = {kind: partial(_joined, own) for kind, own in by_kind.items()}
    sequence.unencoded = []


def _intercepted(kind: str, encoder: Function, /, *args: Any, **kwargs: Any) -> Any:
    if features := FEATURES.get({}).get(kind):
        return features()
    output = encoder(*args, **kwargs)
    if _WANTED.get() == kind:
        raise _Encoded(output)
    return output


def _without_inner_states(output: Any) -> Any:
    """Drop what the language model does not read, which is most of an output's bytes."""
    if not isinstance(output, dict):
        return output
    unread = {"hidden_states", "attentions"}
    if 0 < _size(output.get("pooler_output")) < _size(output.get("last_hidden_state")):
        unread.add("last_hidden_state")
    return type(output)(**{name: value for name, value in output.items() if name not in unread})


def _joined(outputs: list[Any]) -> Any:
    """Return a new output, as an encoder would give it for all these items in one call."""
    first = outputs[0]
    if isinstance(first, Tensor):  # Rows or a batch, which is padded to the longest item.
        shape = [max(sizes) for sizes in zip(*(each.shape for each in outputs), strict=True)]
        return torch.cat([_padded(each, shape) for each in outputs]) if shape else first.clone()
    if isinstance(first, dict):
        return rebuilt(first, [_joined([each[name] for each in outputs]) for name in first])
    if not isinstance(first, list | tuple):
        return first
    if all(isinstance(each, Tensor) for each in first):  # A tensor for each item.
        return rebuilt(first, [tensor.clone() for each in outputs for tensor in each])
    return rebuilt(first, [_joined([*parts]) for parts in zip(*outputs, strict=True)])


def _padded(tensor: Tensor, shape: list[int]) -> Tensor:
    missing = [size - own for size, own in zip(shape[1:], tensor.shape[1:], strict=True)]
    return pad(tensor, [side for count in reversed(missing) for side in (0, count)])


def _key(sequence: Sequence, item: MediaItem) -> Hashable:
    return item.kind, item.digest, sequence.adapters, sequence.cache_salt


def _size(output: Any) -> int:
    return sum(tensor.nbytes for tensor in leaves(output, Tensor))
