"""Checks the stages' `calls`, and works out which stages each one can reach through them."""

from collections.abc import Collection, Mapping
from graphlib import CycleError, TopologicalSorter

from ...stages.options.common import StageOptions
from ...transport.errors import ConfigError, unknown


def only_called(stages: Mapping[str, StageOptions]) -> list[str]:
    """Return the stages that run only when a function calls them, as they have no `inputs`."""
    for name, options in stages.items():
        for callee in options.callees:
            if callee not in stages:
                raise ConfigError(f"stages.{name}.calls: {unknown('stage', callee, stages)}")
    named = {callee for options in stages.values() for callee in options.callees}
    found = [name for name in stages if name in named and stages[name].inputs is None]
    for name in found:
        for option in ("when", "unless", "optional"):
            if getattr(stages[name], option):
                raise ConfigError(f"stages.{name}.{option}: has no effect, as {not_run(name)}")
    return found


def not_run(stage: str) -> str:
    return f"{stage!r} is in a function's `calls` and has no `inputs`, so it runs only when called"


def reachable(stages: Mapping[str, StageOptions]) -> dict[str, frozenset[str]]:
    """Return the stages that each one calls, directly or through others. Refuse a cycle."""
    sorter = TopologicalSorter({name: options.callees for name, options in stages.items()})
    found: dict[str, frozenset[str]] = {}
    try:
        for name in sorter.static_order():
            callees = stages[name].callees
            found[name] = frozenset(callees).union(*map(found.__getitem__, callees))
    except CycleError as error:
        cycle = " -> ".join(error.args[1][::-1])
        raise ConfigError(f"stages: their `calls` form a cycle: {cycle}") from None
    return found


def check_calls_can_end(
    stages: Mapping[str, StageOptions], stream_waits: Mapping[str, Collection[str]]
) -> None:
    """Refuse a call to a stage whose batch slots can all be held by requests that wait for the
    caller. `stream_waits` has the stages for which each one may wait in the middle of a stream."""
    for caller, options in stages.items():
        for callee in options.callees:
            awaited = [callee]
            for name in awaited:  # The list grows meanwhile.
                more = {*stages[name].callees, *stream_waits.get(name, ())}
                awaited += more.difference(awaited)
            if caller in awaited:
                raise ConfigError(
                    f"stages.{caller}.calls: it waits for {callee!r}, which may in turn wait for "
                    "it in a stream; make that a plain edge"
                )
