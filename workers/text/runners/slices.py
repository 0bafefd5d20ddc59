"""Cuts long stock forwards into steps, by parking them before a linear layer.

A prompt with media cannot be read a few tokens at a time in every model: a picture's tokens may
attend both ways, or feed inner layers. Any forward can be read a few layers at a time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ...model.parking import ParkedCall, park


class Slicer:
    """Measures work in multiplications, and not in time, so that all ranks park alike."""

    def __init__(self, model: Any) -> None:
        self._weights = _linear_weights(model)
        self._token_work = sum(_linear_weights(model.get_decoder()).values())
        self._left = 0
        self._begun: set[nn.Module] = set()

    @contextmanager
    def slice(self, tokens: int) -> Iterator[None]:
        """Park the calls in the block once they have done the work of reading `tokens` of text."""
        self._left, self._begun = max(1, tokens * self._token_work), set()
        with ExitStack() as hooks:
            for module in self._weights:
                hooks.enter_context(module.register_forward_pre_hook(self._before_linear))
            yield

    def _before_linear(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        # All calls may run a layer that one has begun, or they would fall out of step.
        if self._left <= 0 and module not in self._begun and ParkedCall.current() is not None:
            park()
        self._begun.add(module)
        if args and isinstance(args[0], Tensor):
            self._left -= args[0].shape[:-1].numel() * self._weights[module]


def _linear_weights(model: Any) -> dict[nn.Module, int]:
    return {
        module: module.nf * module.nx
        if isinstance(module, Conv1D)
        else module.in_features * module.out_features
        for module in model.modules()
        if isinstance(module, nn.Linear | Conv1D)
    }
