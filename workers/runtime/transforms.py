"""The `transform` of each of a stage's edges. It runs here, at the receiving end, so that what it
reads need not be opened in the orchestrator, and a slow one holds up this stage alone."""

from typing import Any

from ...stages.callables import find_hook
from ...stages.options.common import StageOptions
from ...transport.errors import InvalidRequest, StageError


class Transforms:
    def __init__(self, options: StageOptions) -> None:
        self._by_input = {
            name: find_hook(f"inputs.{name}.transform", edge.transform)
            for name, edge in options.edges.items()
            if edge.transform
        }

    def of_inputs(self, inputs: dict[str, Any], streamed: str | None) -> dict[str, Any]:
        if not self._by_input:
            return inputs
        return {k: value if k == streamed else self.of(k, value) for k, value in inputs.items()}

    def of(self, name: str, value: Any) -> Any:
        if name not in self._by_input:
            return value
        try:
            return self._by_input[name](value)
        except InvalidRequest:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise StageError(f"inputs.{name}.transform raised {cause}") from error
