"""Loads a stage's `worker_extension`, and finds the methods that it declares."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import uvloop

from ....stages.callables import find
from ....stages.extension import MARK, WorkerExtension
from ....transport.errors import ConfigError
from ....transport.messages import Load
from ..engine import Engine


def load_extension(engine: Engine[Any], load: Load) -> WorkerExtension:
    """Build the extension, and run its `setup` if it defines one."""
    source = load.options.worker_extension
    kind = find("worker_extension", source, {})
    if not (isinstance(kind, type) and issubclass(kind, WorkerExtension)):
        raise ConfigError(f"worker_extension: {source} is not a subclass of WorkerExtension")
    extension = kind(load.stage, load.replica, engine)
    if load.rank_count > 1:
        extension.rank, extension.rank_count = load.rank, load.rank_count
    if kind.setup is not WorkerExtension.setup:
        with engine.changing():
            _call_blocking(extension.setup)
    return extension


def extension_methods(extension: WorkerExtension) -> Iterator[tuple[str, Callable[..., Any], bool]]:
    """Yield each `rpc_method`'s name, a function that runs it, and whether it needs a drain."""
    for name, member in inspect.getmembers(type(extension), lambda member: hasattr(member, MARK)):
        yield name, partial(_call_blocking, getattr(extension, name)), getattr(member, MARK)


def _call_blocking(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a method. If it is async, run it to its end."""
    answer = method(*args, **kwargs)
    if not inspect.iscoroutine(answer):
        return answer
    with closing(uvloop.new_event_loop()) as loop:
        return loop.run_until_complete(answer)
