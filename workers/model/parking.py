"""Stock calls that take turns, each in a greenlet and with random state of its own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from greenlet import getcurrent, greenlet

from .engine import global_generators


class Resumable(greenlet):
    """While it runs, the global `generators` count as its own: not all code takes a generator.

    It starts from `states`. Without them, its `run` must seed the generators."""

    def __init__(
        self, generators: list[torch.Generator], states: Sequence[torch.Tensor] = ()
    ) -> None:
        super().__init__()
        self._generators = generators
        self._states = states

    def resume(self, *values: Any) -> Any:
        """As `switch`."""
        for generator, state in zip(self._generators, self._states, strict=False):
            generator.set_state(state)
        answer = self.switch(*values)
        self._states = [generator.get_state() for generator in self._generators]
        return answer

    def cancel(self) -> None:
        if self:  # started, and not finished
            self.throw()


class Turns(Resumable):
    """Cuts any stock call into steps, at the forwards of chosen modules.

    `call` draws from the global generators as if it were alone: on the CPU it goes on from
    `generator`, and on an accelerator it starts from that generator's seed."""

    def __init__(
        self, call: Callable[[], Any], generator: torch.Generator, device: torch.device
    ) -> None:
        generators = global_generators(device)
        seed = generator.initial_seed()
        starts = [generator, *(torch.Generator(device).manual_seed(seed) for _ in generators[1:])]
        super().__init__(generators, [each.get_state() for each in starts])
        self.run = call
        self.result: Any = None
        self.forwards = 0  # that it has run, of the modules given to `pause_before`

    @staticmethod
    def pause_before(*modules: torch.nn.Module) -> None:
        """Calls that are made outside a `Turns` run straight through."""
        for module in modules:
            module.register_forward_pre_hook(_pause)

    def advance(self) -> bool:
        """Runs to the next pause, and raises what the call raises. True once `result` is set."""
        self.result = self.resume()
        return self.dead


def _pause(*_: object) -> None:
    if isinstance(turns := getcurrent(), Turns) and turns.parent is not None:
        turns.parent.switch(None)
        turns.forwards += 1
