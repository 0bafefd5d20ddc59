"""Whether a stage runs for a request, and on which items: `when`, `unless` and `each`."""

import math
from collections.abc import Callable, Generator, Mapping
from typing import Any, NamedTuple

from ...stages.options.edges import Condition
from ...transport.errors import InvalidRequest, OmniError, StageError
from ...transport.values.references import opened
from ..config.references import ABSENT, REQUEST, follow, is_empty
from ..config.schema import Config
from .hooks import HookCall, HookStage

HookArguments = tuple[str, Any]  # the option that names a function, and the value to pass it


class Decision(NamedTuple):
    runs: bool
    items: list[dict[str, Any]] | None = None  # each one's own inputs


class Decider:
    """Of one stage."""

    def __init__(self, config: Config, stage: str, hooks: Mapping[str, HookStage]) -> None:
        self._stage = stage
        self._conditions = config.graph.conditions[stage]
        wiring = config.graph.wiring[stage] or {}
        self._lists = {k: w for k, w in wiring.items() if w.edge.each and not w.edge.stream}
        self.hooks = hooks.get(stage)

    def decide(
        self,
        values: Mapping[str, Any],
        inputs: dict[str, Any],
        then: Callable[[Decision | OmniError], None],
    ) -> Callable[[], None] | None:
        """Calls `then` with the outcome. If that waits for a hook, returns how to withdraw."""
        pending = _Pending(self, self._steps(dict(values) if self.hooks else values, inputs), then)
        pending.advance(None)
        return pending.withdraw if pending.call else None

    def _steps(
        self, values: Mapping[str, Any], inputs: dict[str, Any]
    ) -> Generator[HookArguments, Any, Decision]:
        """Yields each call of a hook that the decision needs, and is sent what it returned."""
        for key, (reference, condition) in self._conditions.items():
            if (value := follow(reference, values)) is ABSENT:
                holds = False
            elif condition.call:
                holds = yield f"{key}.call", value
            else:
                holds = self._holds(condition, value)
            if holds != (key == "when"):
                return Decision(False)
        return Decision(True, (yield from self._items(inputs)) if self._lists else None)

    def _holds(self, condition: Condition, value: Any) -> bool:
        if hasattr(value, "shape") and (size := math.prod(value.shape)) != 1:
            return condition.equals is None and size > 0
        value = opened(value)
        if condition.equals is None:
            return not is_empty(value) and bool(value)
        return bool((value.strip() if isinstance(value, str) else value) == condition.equals)

    def _items(self, inputs: dict[str, Any]) -> Generator[HookArguments, Any, list[dict[str, Any]]]:
        columns = {}
        for name, wire in self._lists.items():
            option, source = f"inputs.{name}.each", " or ".join(wire.edge.sources)
            ours = any(reference.origin != REQUEST for reference in wire.references)
            kind = StageError if ours else InvalidRequest
            if name not in inputs:
                raise self.error(kind, f"{option}: there is no {source}")
            value = inputs[name]
            if isinstance(wire.edge.each, str):
                value = yield option, value
            elif not ours and not isinstance(value, list | tuple):
                value = [value]  # one prompt, where several could be
            if not isinstance(value, list | tuple):
                got = type(opened(value)).__name__
                raise self.error(kind, f"{option}: {source} is a {got}, not a list")
            columns[name] = value
        if len({len(column) for column in columns.values()}) > 1:
            lengths = ", ".join(f"{name} has {len(column)}" for name, column in columns.items())
            raise self.error(InvalidRequest, f"the lists of `each` differ in length: {lengths}")
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def error(self, kind: type[OmniError], message: str) -> OmniError:
        return kind(f"stage {self._stage!r}: {message}", stage=self._stage)


class _Pending:
    """One decision, taken from each call of a hook to the next."""

    def __init__(
        self,
        decider: Decider,
        steps: Generator[HookArguments, Any, Decision],
        then: Callable[[Decision | OmniError], None],
    ) -> None:
        self._decider, self._steps, self._then = decider, steps, then
        self.call: HookCall | None = None

    def advance(self, answer: Any) -> None:
        self.call = None
        outcome: Decision | OmniError
        try:
            failed = isinstance(answer, OmniError)
            option, value = self._steps.throw(answer) if failed else self._steps.send(answer)
        except StopIteration as end:
            outcome = end.value
        except OmniError as error:
            outcome = error
        except Exception as error:  # a value of the request's that has no truth value
            outcome = self._decider.error(InvalidRequest, f"{type(error).__name__}: {error}")
        else:
            assert self._decider.hooks is not None
            self.call = HookCall(self._decider.hooks, option, value, self.advance)
            self.call.start()
            return
        self._then(outcome)

    def withdraw(self) -> None:
        if self.call:
            self.call.cancel()


def deciders(config: Config, hooks: Mapping[str, HookStage]) -> dict[str, Decider]:
    graph = config.graph
    deciding = (name for name in config.stages if graph.conditions[name] or name in graph.mapped)
    return {name: Decider(config, name, hooks) for name in deciding}
