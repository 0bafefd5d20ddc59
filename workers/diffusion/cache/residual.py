"""Implements TeaCache and DBCache, which diffusers lacks.

The front and back blocks always run. While little changes from step to step, the middle blocks are
skipped, and what they added last time (their residual) is added again.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....stages.types.diffusion_acceleration import DBCache, TeaCache, selection
from ....transport.errors import ConfigError
from ...model.wrapping import Function, wrap_method
from ..blocks import Streams, block_lists
from .per_run import HookRunner


@dataclass
class _State:
    """What one branch of one run keeps between steps."""

    signal: Tensor | None = None  # The next step's signal is compared with this.
    drift: float = 0
    skipping: bool = False
    skipped: int = 0
    skipped_in_a_row: int = 0
    entered: list[Any] = field(default_factory=list)  # The streams before these blocks.
    residuals: dict[int, list[Any]] = field(default_factory=dict)


_FRESH = _State()


class _ResidualCache(ABC):
    """Hooks a model's blocks. A subclass decides, after the front blocks, whether to skip."""

    def __init__(self, model: Any, runner: HookRunner, front: int, back: int) -> None:
        self._runner = runner
        # A model may join its streams between two lists of blocks, so each list has a residual.
        blocks = [(n, block) for n, each in enumerate(block_lists(model)) for block in each]
        if front + back >= len(blocks):
            raise ConfigError(
                f"cache: {front} front and {back} back blocks leave none of {len(blocks)} to skip"
            )
        middle = blocks[front : len(blocks) - back]
        for index, (_, block) in enumerate(blocks[:front]):
            hook = partial(self._front, Streams(block), index == 0, index == front - 1)
            runner.attach(block, hook)
        for number, block in middle:
            same = [other for n, other in middle if n == number]
            ends = block is same[0], block is same[-1]
            runner.attach(block, partial(self._middle, Streams(block), number, *ends))
        for _, block in blocks[len(blocks) - back :]:
            runner.attach(block, runner.compute)  # These are hooked only to be counted.

    @abstractmethod
    def _may_skip(self, state: _State, added: Tensor, step: int, total: int) -> bool:
        """Decide for this step. `added` is what the front blocks added to the image tokens."""

    def _front(self, streams: Streams, first: bool, last: bool, /, *args: Any, **kw: Any) -> Any:
        """Run a front block. After the `last` one, decide whether this step skips the middle."""
        state, run = self._runner.current.state(self, _FRESH), self._runner.current.run
        if first:
            state.entered = streams.given(args, kw)
        output = self._runner.compute()
        if last:
            added = streams.returned(output)[0] - state.entered[0]
            state.skipping = self._may_skip(state, added, run.step, run.total)
            state.skipped += state.skipping
            state.skipped_in_a_row = state.skipped_in_a_row + 1 if state.skipping else 0
        return output

    def _middle(
        self, streams: Streams, number: int, first: bool, last: bool, /, *args: Any, **kw: Any
    ) -> Any:
        """Run or skip a middle block of list `number`, whose `last` block handles the residual."""
        state = self._runner.current.state(self, _FRESH)
        if first:
            state.entered = streams.given(args, kw)
        if not last:
            skips = state.skipping  # A skipped block passes its input on.
            return streams.output(streams.given(args, kw)) if skips else self._runner.compute()
        entered, state.entered = state.entered, []
        if state.skipping:
            pairs = zip(entered, state.residuals[number], strict=True)
            return streams.output([None if add is None else own + add for own, add in pairs])
        output = self._runner.compute()
        # A model's last block may return None for the text tokens.
        pairs = zip(entered, streams.returned(output), strict=True)
        state.residuals[number] = [None if new is None else new - old for old, new in pairs]
        return output


def _change(new: Tensor, old: Tensor) -> float:
    """Return the relative L1 distance."""
    return float((new - old).abs().mean(dtype=torch.float32) / old.abs().mean(dtype=torch.float32))


class Tea(_ResidualCache):
    """TeaCache: skips until the changes of the timestep-modulated input add up to a threshold.

    Each change is first rescaled by a polynomial. In any model, the modulated input is what the
    first attention layer is given."""

    def __init__(self, options: TeaCache, model: Any, runner: HookRunner) -> None:
        super().__init__(model, runner, 1, 0)
        self._options = options
        block = block_lists(model)[0][0]
        layer = next((each for each in block.modules() if hasattr(each, "processor")), None)
        if layer is None:
            raise ConfigError(f"cache: tea finds no attention layer in {type(block).__name__}")
        note = torch.compiler.disable(self._note)

        def noting(stock: Function, /, *args: Any, **kwargs: Any) -> Any:
            note(args[0] if args else kwargs["hidden_states"])
            return stock(*args, **kwargs)

        wrap_method(layer, "forward", noting)

    def _note(self, modulated: Tensor) -> None:
        self._modulated = modulated

    def _may_skip(self, state: _State, added: Tensor, step: int, total: int) -> bool:
        signal = self._runner.own_rows(self._modulated)
        before, state.signal = state.signal, signal
        if before is not None and step != total - 1:
            change = np.polyval(self._options.coefficients, _change(signal, before))
            state.drift += abs(float(change))
            if state.drift < self._options.rel_l1_thresh:
                return True
        state.drift = 0
        return False


class DualBlock(_ResidualCache):
    """DBCache: skips while the front blocks add about what they added at the last full step."""

    def __init__(self, options: DBCache, model: Any, runner: HookRunner) -> None:
        super().__init__(model, runner, options.front_blocks, options.back_blocks)
        self._options = options
        self._computed = selection("cache.compute_steps", options.compute_steps)

    def _may_skip(self, state: _State, added: Tensor, step: int, total: int) -> bool:
        options = self._options
        if (
            state.signal is not None
            and step >= options.warmup_steps
            and step not in self._computed
            and state.skipped != options.max_cached_steps
            and state.skipped_in_a_row != options.max_continuous_cached_steps
            and _change(added, state.signal) < options.threshold
        ):
            return True
        state.signal = added
        return False
