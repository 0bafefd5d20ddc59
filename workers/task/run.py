"""Runs one unmodified pipeline call, parked wherever it calls the model."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from ..model.parking import ParkedCall, park


class Call(NamedTuple):
    """A call to the model that a run is parked at."""

    method: str  # "forward", "generate", or "encoder" for the forward of Whisper's encoder.
    stock: Callable[..., Any]
    arguments: dict[str, Any]


class Run(ParkedCall):
    """One request's call of the pipeline, with its own state of torch's and NumPy's generators."""

    call: Call  # Where the run is parked.

    def __init__(self, function: Callable[[], Any], generators: list[Any], seed: int) -> None:
        super().__init__(function, generators, seed)
        self.inside: str | None = None  # The `Call.method` that the run is executing by itself.
        self.windowed = False  # True if `generate` goes through a long clip, a window at a step.
        self.attention: str | None = None  # The model's implementation, as this call has left it.
        self._numpy_state: Any = np.random.RandomState(seed % 2**32).get_state()

    def resume(self, value: Any = None) -> Any:
        """Run to the next `call`, or to the end, and then return the pipeline's result.

        `value` is the output for the parked call. Without it, the run makes that call by itself."""
        np.random.set_state(self._numpy_state)  # A feature extractor may crop at random.
        answer = super().resume(value)
        self._numpy_state = np.random.get_state()
        return answer


def intercept(module: torch.nn.Module, name: str, method: str, inside: str | None = None) -> None:
    """Make runs park at the module's attribute `name`, when they call it from within `inside`."""
    stock = getattr(module, name)
    names = list(inspect.signature(stock).parameters)

    @functools.wraps(stock)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not (run := Run.current()) or run.inside != inside:
            return stock(*args, **kwargs)
        run.call = Call(method, stock, dict(zip(names, args, strict=False)) | kwargs)
        if (output := park()) is not None:
            return output
        run.inside = method
        try:
            return stock(*args, **kwargs)
        finally:
            run.inside = inside

    setattr(module, name, call)
