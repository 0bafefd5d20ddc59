"""Loads a stage's `worker_extension`, and finds the methods that it declares."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import uvloop

from ....stages.callables import find
from ....stages.extension import MARK, WorkerExtension
from ....stages.options.common import StageOptions
from ....transport.errors import ConfigError
from ..engine import Engine

Method = Callable[..., Any]


def extend(
    options: StageOptions, engine: Engine[Any], stage: str, replica: int, rank: int
) -> Iterator[tuple[str, Method, bool, WorkerExtension]]:
    """Yields each method's name, what to call, whether that needs a drain, and the extension."""
    source = str(options.worker_extension)
    kind = find("worker_extension", source, {})
    if not (isinstance(kind, type) and issubclass(kind, WorkerExtension)):
        raise ConfigError(f"worker_extension: {source} is not a subclass of WorkerExtension")
    extension = kind(stage, replica, engine)
    if options.rank_count > 1:
        extension.rank, extension.rank_count = rank, options.rank_count
    if kind.setup is not WorkerExtension.setup:
        _served(extension.setup, engine, drain=True)()
    for name, member in inspect.getmembers(kind, lambda member: hasattr(member, MARK)):
        drain = getattr(member, MARK)
        yield name, _served(getattr(extension, name), engine, drain), drain, extension


def _served(method: Method, engine: Engine[Any], drain: bool) -> Method:
    def call(*args: Any, **kwargs: Any) -> Any:
        answer = method(*args, **kwargs)
        if not inspect.iscoroutine(answer):
            return answer
        with closing(uvloop.new_event_loop()) as loop:
            return loop.run_until_complete(answer)

    def change(*args: Any, **kwargs: Any) -> Any:
        with engine.changing():
            return call(*args, **kwargs)

    return change if drain else call
