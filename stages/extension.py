"""The public base class and decorator with which users add their own methods to a stage."""

from collections.abc import Callable
from typing import Any, TypeVar, overload

Method = TypeVar("Method", bound=Callable[..., Any])
MARK = "_rpc_drains"  # The attribute in which `rpc_method` leaves its `drain` argument.


class WorkerExtension:
    """The base class of a stage's `worker_extension`.

    A stage makes one in each rank of each replica, once its model has loaded."""

    rank = 0
    rank_count = 1

    def __init__(self, stage: str, replica: int, engine: Any) -> None:
        self.stage = stage
        self.replica = replica
        self._engine = engine

    @property
    def model(self) -> Any:
        """The transformers model, the diffusers pipeline, or the function."""
        return self._engine.model

    def setup(self) -> None:
        """Override this to run code before the replica's first request. It may change the model."""


@overload
def rpc_method(method: Method, /) -> Method: ...
@overload
def rpc_method(*, drain: bool = True) -> Callable[[Method], Method]: ...
def rpc_method(method: Any = None, /, *, drain: bool = True) -> Any:
    """Let `rpc` call a method of a `WorkerExtension`.

    The method runs while no request does, and the stage's caches are dropped after it. A method
    that leaves the model unchanged can pass `drain=False`, to run between two steps instead."""

    def declare(method: Method) -> Method:
        setattr(method, MARK, drain)
        return method

    return declare if method is None else declare(method)
