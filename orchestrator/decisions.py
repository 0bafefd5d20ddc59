"""Whether a stage runs for a request, and on which items: `when`, `unless` and `each`."""

import asyncio
import math
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ..stages.callables import find_hook
from ..stages.edges import Condition
from ..transport.errors import ConfigError, DeadlineExceeded, InvalidRequest, OmniError, StageError
from ..transport.parcels import opened
from .config import Config
from .references import ABSENT, REQUEST, follow, is_empty


class Decision(NamedTuple):
    runs: bool
    items: list[dict[str, Any]] | None = None  # each one's own inputs


class Decider:
    """Of one stage."""

    def __init__(self, config: Config, stage: str, modules: dict[str, Any]) -> None:
        options = config.stages[stage]
        self._stage = stage
        self._timeout = options.step_timeout
        self._conditions = config.graph.conditions[stage]
        wiring = config.graph.wiring[stage] or {}
        self._lists = {k: w for k, w in wiring.items() if w.edge.each and not w.edge.stream}
        calls = {f"{key}.call": each.call for key, each in options.conditions.items()}
        named = calls | {f"inputs.{name}.each": w.edge.each for name, w in self._lists.items()}
        self._hooks: dict[str, Callable[[Any], Any]] = {}
        for option, call in named.items():
            try:
                if isinstance(call, str):
                    self._hooks[option] = find_hook(option, call, modules)
            except Exception as error:
                ours = isinstance(error, ConfigError)
                problem = error if ours else f"{option}: {type(error).__name__}: {error}"
                message = f"{config.origin}: stages.{stage}.{problem}"
                raise ConfigError(message, stage=stage) from error

    def decide(
        self,
        values: Mapping[str, Any],
        inputs: dict[str, Any],
        then: Callable[[Decision | OmniError], None],
    ) -> Callable[[], None] | None:
        """The user's functions get a thread, so that a slow one delays only its own request."""
        if not self._hooks:
            then(self._outcome(values, inputs))
            return None
        loop, due = asyncio.get_running_loop(), [then]

        def answer(outcome: Decision | OmniError) -> None:
            if timer:
                timer.cancel()
            if due:
                due.pop()(outcome)

        def work(values: Mapping[str, Any]) -> None:
            outcome = self._outcome(values, inputs)
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(answer, outcome)

        timer = None
        if self._timeout:
            late = f"{' or '.join(self._hooks)} outran the step_timeout of {self._timeout:g} s"
            timer = loop.call_later(self._timeout, answer, self._error(DeadlineExceeded, late))
        try:  # a daemon: a stuck one must not keep the program from ending
            threading.Thread(target=work, args=[dict(values)], daemon=True).start()
        except RuntimeError as refusal:
            answer(self._error(StageError, f"{' or '.join(self._hooks)} cannot run: {refusal}"))
        return due.clear

    def _outcome(self, values: Mapping[str, Any], inputs: dict[str, Any]) -> Decision | OmniError:
        try:
            for key, (reference, condition) in self._conditions.items():
                if self._holds(key, condition, follow(reference, values)) != (key == "when"):
                    return Decision(False)
            return Decision(True, self._items(inputs) if self._lists else None)
        except OmniError as error:
            return error
        except Exception as error:  # a value of the request's that has no truth value
            return self._error(InvalidRequest, f"{type(error).__name__}: {error}")

    def _holds(self, key: str, condition: Condition, value: Any) -> bool:
        if value is ABSENT:
            return False
        if condition.call:
            return bool(self._call(f"{key}.call", value))
        if hasattr(value, "shape") and (size := math.prod(value.shape)) != 1:
            return condition.equals is None and size > 0
        value = opened(value)
        if condition.equals is None:
            return not is_empty(value) and bool(value)
        return bool((value.strip() if isinstance(value, str) else value) == condition.equals)

    def _items(self, inputs: dict[str, Any]) -> list[dict[str, Any]]:
        columns = {}
        for name, wire in self._lists.items():
            option, source = f"inputs.{name}.each", " or ".join(wire.edge.sources)
            ours = any(reference.origin != REQUEST for reference in wire.references)
            kind = StageError if ours else InvalidRequest
            if name not in inputs:
                raise self._error(kind, f"{option}: there is no {source}")
            value = inputs[name]
            if option in self._hooks:
                value, source, kind = self._call(option, value), "what it returned", StageError
            elif not ours and not isinstance(value, list | tuple):
                value = [value]  # one prompt, where several could be
            if not isinstance(value, list | tuple):
                got = type(opened(value)).__name__
                raise self._error(kind, f"{option}: {source} is a {got}, not a list")
            columns[name] = value
        if len({len(column) for column in columns.values()}) > 1:
            lengths = ", ".join(f"{name} has {len(column)}" for name, column in columns.items())
            raise self._error(InvalidRequest, f"the lists of `each` differ in length: {lengths}")
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def _call(self, option: str, value: Any) -> Any:
        try:
            return self._hooks[option](opened(value))
        except InvalidRequest as error:
            raise self._error(InvalidRequest, str(error)) from None
        except BaseException as error:
            message = f"{option} raised {type(error).__name__}: {error}"
            raise self._error(StageError, message, traceback.format_exc()) from None

    def _error(self, kind: type[OmniError], message: str, trace: str = "") -> OmniError:
        return kind(f"stage {self._stage!r}: {message}", stage=self._stage, traceback=trace)


def deciders(config: Config) -> dict[str, Decider]:
    """Imports the functions that they name."""
    modules: dict[str, Any] = {}
    graph = config.graph
    deciding = (name for name in config.stages if graph.conditions[name] or name in graph.mapped)
    return {name: Decider(config, name, modules) for name in deciding}
