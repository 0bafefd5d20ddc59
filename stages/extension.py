"""What a `worker_extension` is written against."""

from collections.abc import Callable
from typing import Any, TypeVar, overload

Method = TypeVar("Method", bound=Callable[..., Any])
MARK = "_rpc_drains"


class WorkerExtension:
    """A stage makes one of these in each rank of each replica, once its model has loaded."""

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
        """Runs before the replica's first request, and may change the model."""


@overload
def rpc_method(method: Method, /) -> Method: ...
@overload
def rpc_method(*, drain: bool = True) -> Callable[[Method], Method]: ...
def rpc_method(method: Any = None, /, *, drain: bool = True) -> Any:
    """Lets `rpc` call a method. It runs while no request does, and the stage's caches are dropped
    after it. One that leaves the model as it is can say `drain=False`, to run between two steps."""

    def declare(method: Method) -> Method:
        setattr(method, MARK, drain)
        return method

    return declare if method is None else declare(method)
