"""TeaCache and DBCache. Front blocks always run; if little has changed, the middle ones are
replaced by what they added last time; back blocks always run."""

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....stages.types.diffusion_acceleration import DBCache, TeaCache, selection
from ....transport.errors import ConfigError
from .shares import Shares
from .stock import Streams, block_lists


@dataclass
class _State:
    signal: Tensor | None = None  # what the next step's is compared with
    drift: float = 0
    skipping: bool = False
    skipped: int = 0
    skipped_in_a_row: int = 0
    entered: list[Any] = field(default_factory=list)  # the streams before these blocks
    residuals: dict[int, list[Any]] = field(default_factory=dict)


_FRESH = _State()


class _ResidualCache:
    def __init__(self, model: Any, shares: Shares, front: int, back: int) -> None:
        self._shares = shares
        # Between two lists a model may join its streams, so each has a residual of its own.
        blocks = [(n, block) for n, each in enumerate(block_lists(model)) for block in each]
        if front + back >= len(blocks):
            raise ConfigError(
                f"cache: {front} front and {back} back blocks leave none of {len(blocks)} to skip"
            )
        middle = blocks[front : len(blocks) - back]
        for index, (_, block) in enumerate(blocks[:front]):
            hook = functools.partial(self._front, Streams(block), index == 0, index == front - 1)
            shares.attach(block, hook)
        for number, block in middle:
            same = [other for n, other in middle if n == number]
            ends = block is same[0], block is same[-1]
            shares.attach(block, functools.partial(self._middle, Streams(block), number, *ends))
        for _, block in blocks[len(blocks) - back :]:
            shares.attach(block, shares.compute)  # only to be counted

    def _may_skip(self, state: _State, added: Tensor, step: int, total: int) -> bool:
        """`added` is what the front blocks added to the image tokens."""
        raise NotImplementedError

    def _front(self, streams: Streams, first: bool, last: bool, /, *args: Any, **kw: Any) -> Any:
        share = self._shares.current
        state = share.state(self, _FRESH)
        if first:
            state.entered = streams.given(args, kw)
        output = self._shares.compute()
        if last:
            added = streams.returned(output)[0] - state.entered[0]
            state.skipping = self._may_skip(state, added, share.run.step, share.run.total)
            state.skipped += state.skipping
            state.skipped_in_a_row = state.skipped_in_a_row + 1 if state.skipping else 0
        return output

    def _middle(
        self, streams: Streams, number: int, first: bool, last: bool, /, *args: Any, **kw: Any
    ) -> Any:
        state = self._shares.current.state(self, _FRESH)
        if first:
            state.entered = streams.given(args, kw)
        if state.skipping and not last:
            return streams.output(streams.given(args, kw))
        if state.skipping:
            pairs = zip(state.entered, state.residuals[number], strict=True)
            output = streams.output([None if add is None else own + add for own, add in pairs])
        else:
            output = self._shares.compute()
            if last:  # a model's last block may return no text tokens
                pairs = zip(state.entered, streams.returned(output), strict=True)
                state.residuals[number] = [None if new is None else new - old for old, new in pairs]
        if last:
            state.entered = []
        return output


def _change(new: Tensor, old: Tensor) -> float:
    return float((new - old).abs().mean(dtype=torch.float32) / old.abs().mean(dtype=torch.float32))


class Tea(_ResidualCache):
    """Adds up, through a polynomial, how much the timestep-modulated input has changed from step to
    step. Whatever the model, that is what its first attention layer is given."""

    def __init__(self, options: TeaCache, model: Any, shares: Shares) -> None:
        super().__init__(model, shares, 1, 0)
        self._options = options
        block = block_lists(model)[0][0]
        layer = next((each for each in block.modules() if hasattr(each, "processor")), None)
        if layer is None:
            raise ConfigError(f"cache: tea finds no attention layer in {type(block).__name__}")
        stock = layer.forward

        note = torch.compiler.disable(self._note)

        @functools.wraps(stock)
        def forward(*args: Any, **kwargs: Any) -> Any:
            note(args[0] if args else kwargs["hidden_states"])
            return stock(*args, **kwargs)

        layer.forward = forward

    def _note(self, modulated: Tensor) -> None:
        self._modulated = modulated

    def _may_skip(self, state: _State, added: Tensor, step: int, total: int) -> bool:
        signal = self._shares.own_rows(self._modulated)
        before, state.signal = state.signal, signal
        if before is not None and step != total - 1:
            change = np.polyval(self._options.coefficients, _change(signal, before))
            state.drift += abs(float(change))
            if state.drift < self._options.rel_l1_thresh:
                return True
        state.drift = 0
        return False


class DualBlock(_ResidualCache):
    """Compares what the front blocks add with what they added at the last full step."""

    def __init__(self, options: DBCache, model: Any, shares: Shares) -> None:
        super().__init__(model, shares, options.front_blocks, options.back_blocks)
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
