"""Applies the `transform` of each of a stage's input edges.

A transform runs in the receiving stage, so that the orchestrator need not decode the value, and a
slow transform holds up only this stage."""

from typing import Any

from ...stages.callables import find_hook
from ...stages.options.common import StageOptions
from ...transport.errors import InvalidRequest, StageError
from .watchdog import Watchdog


class Transforms:
    """A stage's transform functions, by the name of their input. Each has the `step_timeout`."""

    def __init__(self, options: StageOptions, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._by_input = {
            name: find_hook(f"inputs.{name}.transform", edge.transform)
            for name, edge in options.edges.items()
            if edge.transform
        }

    def apply_all(self, inputs: dict[str, Any], streamed: str | None) -> dict[str, Any]:
        """Transform each input except the `streamed` one, which is transformed chunk by chunk."""
        if not self._by_input:
            return inputs
        names = [name for name in inputs if name in self._by_input and name != streamed]
        return inputs | {name: self.apply(name, inputs[name]) for name in names}

    def apply(self, name: str, value: Any) -> Any:
        if name not in self._by_input:
            return value
        self._watchdog.start()
        try:
            return self._by_input[name](value)
        except InvalidRequest:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise StageError(f"inputs.{name}.transform raised {cause}") from error
