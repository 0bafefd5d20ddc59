"""One unmodified pipeline call, in a greenlet that parks wherever it calls the model."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from greenlet import getcurrent

from ..model.parking import Resumable


class Call(NamedTuple):
    part: str  # forward, generate or encoder
    stock: Callable[..., Any]
    arguments: dict[str, Any]


class Run(Resumable):
    """After each `advance`, it is parked at `call`, or has its `result` or its `failure`."""

    def __init__(self, work: Callable[[], Any], seed: int, generators: list[Any]) -> None:
        super().__init__(generators, [each.manual_seed(seed).get_state() for each in generators])
        self.call: Call | None = None
        self.result: Any = None
        self.failure: Exception | None = None
        self.inside: str | None = None  # the part that it is running by itself
        self.windowed = False  # its `generate` goes through a long clip, so it is no single step
        self.attention: str | None = None  # the model's implementation, as its call has left it
        self._work = work
        self._numpy_state: Any = np.random.RandomState(seed % 2**32).get_state()

    def advance(self, output: Any = None) -> None:
        """Without `output`, it makes the parked call by itself."""
        np.random.set_state(self._numpy_state)  # a feature extractor may crop at random
        self.call = None
        self.resume(output)
        self._numpy_state = np.random.get_state()

    def run(self, _: object) -> None:
        try:
            self.result = self._work()
        except Exception as error:
            self.failure = error

    def park(self, call: Call) -> Any:
        self.call = call
        assert self.parent is not None
        return self.parent.switch()


def intercept(module: torch.nn.Module, method: str, part: str, inside: str | None = None) -> None:
    """Makes a run park at this method, when it calls it from within the part `inside`."""
    stock = getattr(module, method)
    names = list(inspect.signature(stock).parameters)

    @functools.wraps(stock)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not isinstance(run := getcurrent(), Run) or run.inside != inside:
            return stock(*args, **kwargs)
        arguments = dict(zip(names, args, strict=False)) | kwargs
        if (output := run.park(Call(part, stock, arguments))) is not None:
            return output
        run.inside = part
        try:
            return stock(*args, **kwargs)
        finally:
            run.inside = inside

    setattr(module, method, call)
