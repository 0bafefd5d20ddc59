"""The node that evaluates a stage's `when`, `unless` and `each` before the stage runs."""

import math
from collections.abc import Generator
from typing import Any

from ...stages.options.edges import Condition
from ...transport.errors import InvalidRequest, OmniError, StageError
from ...transport.messages import Done
from ...transport.values.references import dereference
from ..config.graph import Graph
from ..config.references import ABSENT, REQUEST, follow, is_empty
from .actions import CallHook
from .nodes import Node, Parent, Values


class ConditionNode(Node):
    """Decides whether a stage runs, and on which items. The parent then runs or skips the stage.

    The evaluation is a generator, which yields wherever it needs the answer of one of the user's
    functions. Those hooks run in another process, so that a busy one cannot block the loop."""

    def __init__(
        self, parent: Parent, stage: str, inputs: Values, *, graph: Graph, values: Values
    ) -> None:
        super().__init__(parent, stage, inputs, {})
        self._evaluation = _evaluate(graph, stage, values, inputs)

    def start(self) -> None:
        self._resume(None)

    def on_done(self, item: int | None, output: Any, done: Done) -> None:
        self._resume(done.output["value"])

    def on_error(self, item: int | None, error: OmniError) -> None:
        problem = str(error).removeprefix(f"stage {error.stage!r}: ")
        self._fail(type(error), problem, error.traceback)

    def _resume(self, answer: Any) -> None:
        try:
            self.parent.act(self._evaluation.send(answer))
        except StopIteration as end:
            runs, items = end.value
            if runs:
                self.parent.run(self.stage, self.inputs, items)
            else:
                self.parent.skip(self.stage)
        except OmniError as error:
            self.parent.fail_stage(self.stage, error)
        except Exception as error:  # one of the request's values has no truth value
            self._fail(InvalidRequest, f"{type(error).__name__}: {error}")

    def _fail(self, kind: type[OmniError], problem: str, traceback: str = "") -> None:
        error = kind(f"stage {self.stage!r}: {problem}", stage=self.stage, traceback=traceback)
        self.parent.fail_stage(self.stage, error)


def _evaluate(
    graph: Graph, stage: str, values: Values, inputs: Values
) -> Generator[CallHook, Any, tuple[bool, list[Values] | None]]:
    """Return whether the stage runs and, if it maps over lists, the inputs of each item."""
    for key, (reference, condition) in graph.conditions[stage].items():
        if (value := follow(reference, values)) is ABSENT:
            holds = False
        elif condition.call:
            holds = yield CallHook(stage, f"{key}.call", value)
        else:
            holds = _holds(condition, value)
        if holds != (key == "when"):
            return False, None

    columns = {}
    for name, (references, edge) in (graph.wiring[stage] or {}).items():
        if not edge.each or edge.stream:
            continue
        option, source = f"inputs.{name}.each", " or ".join(edge.sources)
        from_request = all(reference.origin == REQUEST for reference in references)
        kind = InvalidRequest if from_request else StageError
        if name not in inputs:
            raise kind(f"stage {stage!r}: {option}: there is no {source}", stage=stage)
        value = inputs[name]
        if isinstance(edge.each, str):
            value = yield CallHook(stage, option, value)
        elif from_request and not isinstance(value, list | tuple):
            value = [value]  # the request gave one prompt where it could give several
        if not isinstance(value, list | tuple):
            problem = f"{source} is a {type(dereference(value)).__name__}, not a list"
            raise kind(f"stage {stage!r}: {option}: {problem}", stage=stage)
        columns[name] = value
    if len({len(column) for column in columns.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(column)}" for name, column in columns.items())
        problem = f"the lists of `each` differ in length: {lengths}"
        raise InvalidRequest(f"stage {stage!r}: {problem}", stage=stage)
    items = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return True, items if columns else None


def _holds(condition: Condition, value: Any) -> bool:
    if hasattr(value, "shape") and (size := math.prod(value.shape)) != 1:
        return condition.equals is None and size > 0
    value = dereference(value)
    if condition.equals is None:
        return not is_empty(value) and bool(value)
    return bool((value.strip() if isinstance(value, str) else value) == condition.equals)
