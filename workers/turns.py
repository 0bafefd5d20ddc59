"""Cuts any stock call into steps, at the forwards of chosen modules."""

from collections.abc import Callable
from typing import Any

import torch
from greenlet import getcurrent, greenlet

from .model import global_generators


class Turns(greenlet):
    """`call` draws from the global generators as if it were alone: on the CPU it goes on from
    `generator`, and on an accelerator it starts from that generator's seed."""

    def __init__(
        self, call: Callable[[], Any], generator: torch.Generator, device: torch.device
    ) -> None:
        super().__init__(call)
        self.result: Any = None
        self.forwards = 0  # that it has run, of the modules given to `pause_before`
        cpu, *others = global_generators(device)
        self._states = {cpu: generator.get_state()}
        for other in others:
            seeded = torch.Generator(device).manual_seed(generator.initial_seed())
            self._states[other] = seeded.get_state()

    @staticmethod
    def pause_before(*modules: torch.nn.Module) -> None:
        """Calls that are made outside a `Turns` run straight through."""
        for module in modules:
            module.register_forward_pre_hook(_pause)

    def advance(self) -> bool:
        """Runs to the next pause, and raises what the call raises. True once `result` is set."""
        for generator, state in self._states.items():
            generator.set_state(state)
        self.result = self.switch()
        self._states = {generator: generator.get_state() for generator in self._states}
        return self.dead

    def cancel(self) -> None:
        if self:  # started, and not finished
            self.throw()


def _pause(*_: object) -> None:
    if isinstance(turns := getcurrent(), Turns) and turns.parent is not None:
        turns.parent.switch(None)
        turns.forwards += 1
