"""Loads a stage's `worker_extension`, and finds the methods that it declares."""

import inspect
from collections.abc import Callable
from contextlib import closing
from typing import Any

import uvloop

from ....stages.callables import find
from ....stages.extension import MARK, WorkerExtension
from ....stages.options.common import StageOptions
from ....transport.errors import ConfigError
from ....transport.messages import Load
from ..engine import Engine


def load_extension(options: StageOptions, engine: Engine[Any], load: Load) -> WorkerExtension:
    """Build the extension, and run its `setup` if it defines one."""
    source = str(options.worker_extension)
    kind = find("worker_extension", source, {})
    if not (isinstance(kind, type) and issubclass(kind, WorkerExtension)):
        raise ConfigError(f"worker_extension: {source} is not a subclass of WorkerExtension")
    extension = kind(load.stage, load.replica, engine)
    if options.rank_count > 1:
        extension.rank, extension.rank_count = load.rank, options.rank_count
    if kind.setup is not WorkerExtension.setup:
        with engine.changing():
            blocking(extension.setup)()
    return extension


def extension_methods(extension: WorkerExtension) -> dict[str, bool]:
    """Return the name of each `rpc_method`, and whether it needs a drain."""
    marked = inspect.getmembers(type(extension), lambda member: hasattr(member, MARK))
    return {name: getattr(member, MARK) for name, member in marked}


def blocking(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method so that a coroutine that it returns is run to its end."""

    def call(*args: Any, **kwargs: Any) -> Any:
        answer = method(*args, **kwargs)
        if not inspect.iscoroutine(answer):
            return answer
        with closing(uvloop.new_event_loop()) as loop:
            return loop.run_until_complete(answer)

    return call
