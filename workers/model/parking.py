"""Parks an ordinary blocking call halfway and resumes it later, so that calls can interleave.

Engines run stock library code, which has no way to hand control back between steps. A `ParkedCall`
runs such code on a stack of its own, and a hook inside the code calls `park` to return to the
engine. This is the only module that uses greenlets. Function stages use it too, so importing it
must not import torch.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

from greenlet import getcurrent, greenlet

if TYPE_CHECKING:
    import torch


class ParkedCall(greenlet):
    """A call that `resume` runs until it calls `park`, returns or raises.

    Give `function`, or define `run` in a subclass. The object is true from the first `resume`
    until the call ends, and `dead` after that.

    Some code ignores its `generator` argument and draws from torch's global `generators`. Those
    start from `seed`, and each `resume` restores the state in which the call left them, so that
    the call draws the same numbers as it would alone.
    """

    def __init__(
        self,
        function: Callable[[], Any] | None = None,
        generators: Sequence["torch.Generator"] = (),
        seed: int = 0,
    ) -> None:
        super().__init__()
        if function:
            self.run = function
        self.seed = seed
        self._generators = generators
        self._states: list[torch.Tensor] = []

    @classmethod
    def current(cls) -> Self | None:
        """Return the innermost call that is running, if it is of this class."""
        call = getcurrent()
        return call if isinstance(call, cls) else None

    def resume(self, value: Any = None) -> Any:
        """Start or continue the call; the `park` at which it waits returns `value`.

        Returns what the call gives to its next `park`, or else its result, and raises what it
        raises."""
        if not self:
            for generator in self._generators:
                generator.manual_seed(self.seed)
        for generator, state in zip(self._generators, self._states, strict=False):
            generator.set_state(state)
        answer = self.switch(value) if self else self.switch()
        self._states = [generator.get_state() for generator in self._generators]
        return answer

    def cancel(self) -> None:
        """Unwind a parked call now. Left to the garbage collector, it could wake at any time."""
        if self:
            self.throw()


def park(value: Any = None) -> Any:
    """Suspend the running `ParkedCall`, whose `resume` returns `value`.

    Returns what the next `resume` is given."""
    caller = getcurrent().parent
    assert caller is not None, "park() was called outside a ParkedCall"
    return caller.switch(value)


class Turns(ParkedCall):
    """Cuts any stock call into steps, at the forwards of chosen modules.

    `call` draws from the global generators as if it were alone: on the CPU it goes on from
    `generator`, and on an accelerator it starts from that generator's seed."""

    def __init__(
        self, call: Callable[[], Any], generator: "torch.Generator", device: "torch.device"
    ) -> None:
        from .engine import global_generators  # Imported here because it imports torch.

        super().__init__(call, global_generators(device), generator.initial_seed())
        self._states = [generator.get_state()]
        self.result: Any = None
        self.forwards = 0  # Counts only the modules that were given to `pause_before`.

    @staticmethod
    def pause_before(*modules: "torch.nn.Module") -> None:
        """Pause every `Turns` before these modules' forwards. Other callers are not paused."""
        for module in modules:
            module.register_forward_pre_hook(_pause)

    def advance(self) -> bool:
        """Run to the next pause, raising what the call raises. Return True once `result` is set."""
        self.result = self.resume()
        return self.dead


def _pause(*_: object) -> None:
    if turns := Turns.current():
        park()
        turns.forwards += 1
