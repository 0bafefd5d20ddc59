"""Cuts a stock call into steps: one for each encoder, prompt and turn of the decoding loop.

Whatever a loop does for one token belongs to that token's step, be it a depth decoder's own
`generate` or a diffusion head. Calls that begin a step together thus meet in those too."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, StoppingCriteriaList

from ...nested import leaves
from ...runtime.scheduler import Need
from ..parking import park
from ..wrapping import Function, wrap_method
from .inner import inner_generate, sample_by_row
from .merger import MergedCall

_SHARED = "generate"  # The key of every step, since a `Merger` finds what any calls have in common.


class Observer:
    """Follows a call's decoding loops, apart from those that run within a turn of another."""

    def on_loop(self, model: nn.Module) -> None:
        """A loop of `model` begins."""

    def on_forward(self, model: nn.Module, arguments: dict[str, Any]) -> None:
        """The loop is about to run `model` with these keyword arguments, which may be edited."""

    def on_output(self, model: nn.Module, output: Any) -> None:
        """That forward has returned `output`."""

    def on_tokens(self, model: nn.Module, rows: Tensor, ended: Tensor) -> None:
        """The loop has extended `rows`, which are the candidates in a beam search."""


class SteppedCall(MergedCall):
    """A call that parks with the `Need` of its next step, and ends with a `result` or a `failure`.

    It has its own state of torch's generators and of NumPy's, from which a feature extractor may
    draw a crop."""

    observer = Observer()
    result: Any = None
    failure: Exception | None = None

    def __init__(self, function: Callable[[], Any], generators: list[Any], seed: int) -> None:
        super().__init__(None, generators, seed)
        self._function = function
        self._numpy = np.random.MT19937()
        self._numpy.state = np.random.RandomState(seed % 2**32).get_state(legacy=False)  # type: ignore[assignment]
        self._first_numpy_state = self._numpy.state
        self._generating: nn.Module | None = None  # Whose `generate` is running.
        self._looping = False  # That module has had a forward, so its loop has begun.
        self._inner = False  # A `generate` is running within a turn of that loop.
        self._depth = 0  # The forwards that are running.
        self._entered: set[nn.Module] = set()  # In this step.

    def run(self) -> None:
        try:
            self.result = self._function()
        except Exception as error:
            self.failure = error

    def resume(self, value: Any = None) -> Any:
        np.random.set_bit_generator(self._numpy)  # type: ignore[attr-defined]
        return super().resume(value)

    def has_drawn(self) -> bool:
        """Return whether the call has drawn any random number. Only the call itself may ask."""
        fresh = (torch.Generator(each.device).manual_seed(self.seed) for each in self._generators)
        pairs = zip(fresh, self._generators, strict=True)
        if not all(first.get_state().equal(now.get_state()) for first, now in pairs):
            return True
        first, now = self._first_numpy_state["state"], self._numpy.state["state"]
        return bool(first["pos"] != now["pos"] or (first["key"] != now["key"]).any())

    def generate(self, model: nn.Module, stock: Function, args: Any, kwargs: Any) -> Any:
        before = self._generating, self._looping, self._inner
        try:
            if self._looping:
                self._inner = True
                return inner_generate(model, stock, args, kwargs)
            self._generating = model
            return stock(*args, **kwargs)
        finally:
            self._generating, self._looping, self._inner = before

    def forward(self, module: nn.Module, stock: Function, args: Any, kwargs: Any) -> Any:
        """Run a submodel's forward, in the next step if it begins one."""
        is_turn = module is self._generating and not (self._depth or self._inner)
        if is_turn:
            self.observer.on_forward(module, kwargs)
        if is_turn or self._is_other_work(module):
            self._entered.clear()
            park(Need(_SHARED, 0 if is_turn and self._looping else _length((args, kwargs))))
        self._looping |= is_turn
        self._entered.add(module)
        self._depth += 1
        try:
            output = stock(*args, **kwargs)
        finally:
            self._depth -= 1
        if is_turn:
            self.observer.on_output(module, output)
        return output

    def criteria(self, model: nn.Module, stock: Function, args: Any, kwargs: Any) -> Any:
        """Return a loop's stopping criteria, which show its tokens to the `observer`."""
        criteria = stock(*args, **kwargs)
        if self._inner or self.observer is SteppedCall.observer:
            return criteria
        self.observer.on_loop(model)
        observed = _ObservedCriteria(criteria)
        observed.model, observed.observer = model, self.observer
        return observed

    def _is_other_work(self, module: nn.Module) -> bool:
        """Return whether this is an encoder's forward, or a turn of a loop such as a denoiser's."""
        if not self._looping:
            return not self._depth or module in self._entered
        model: Any = self._generating  # Whisper's loop stops to encode the next window.
        return not self._depth and model.config.is_encoder_decoder and module is model.get_encoder()


class _ObservedCriteria(StoppingCriteriaList):  # type: ignore[misc]
    """Shows a loop's tokens to the observer. Every loop has criteria, but few take a streamer."""

    model: nn.Module
    observer: Observer

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        ended = super().__call__(input_ids, scores, **kwargs)
        self.observer.on_tokens(self.model, input_ids, ended)
        return ended


def cut_into_steps(model: nn.Module) -> None:
    """Make each `SteppedCall` park in this model and its submodels. Other callers do not."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            _instrument(module)


def _instrument(module: Any) -> None:
    def route(name: str, through: Function) -> None:
        def method(stock: Function, /, *args: Any, **kwargs: Any) -> Any:
            if (call := SteppedCall.current()) is None:
                return stock(*args, **kwargs)
            return through(call, module, stock, args, kwargs)

        if getattr(module, name, None):
            wrap_method(module, name, method)

    route("forward", SteppedCall.forward)
    route("generate", SteppedCall.generate)
    route("_get_stopping_criteria", SteppedCall.criteria)
    if config := getattr(module, "generation_config", None):
        config.disable_compile = True  # A compiled forward could not park.
    if hasattr(module, "_get_logits_processor"):
        wrap_method(module, "_get_logits_processor", sample_by_row)


def _length(arguments: Any) -> int:
    """Estimate the positions that a forward reads: tokens, frames or patches."""
    return max((max(torch.Size([1, *t.shape])[:4]) for t in leaves(arguments, Tensor)), default=1)
