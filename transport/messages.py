"""Every type on the wire. Fields typed `Any` hold users' values; codec.py says which can cross."""

from typing import Any, Literal

from msgspec import Struct


class Tagged(Struct, frozen=True, tag=True, array_like=True):
    pass


# Events: what a request reports while a stage works on it.


class TextDelta(Tagged, frozen=True):
    """The next piece of a stage's text."""

    text: str
    stage: str = ""


class Progress(Tagged, frozen=True):
    """`step` of `total` steps are done."""

    step: int
    total: int
    stage: str = ""


class Preview(Tagged, frozen=True):
    """Unfinished pictures."""

    images: list[Any]
    stage: str = ""


class Chunk(Tagged, frozen=True):
    """One item from a generator."""

    value: Any
    stage: str = ""


StageEvent = TextDelta | Progress | Preview | Chunk


# Parts of messages.


class Signature(Struct, frozen=True):
    """The keyword arguments that a stage takes."""

    names: frozenset[str]
    required: frozenset[str] = frozenset()
    numbers: frozenset[str] = frozenset()
    takes_any: bool = False


class StageStats(Struct, frozen=True, array_like=True):
    """One request's time in one stage."""

    queue_s: float
    run_s: float
    largest_batch: int
    peak_memory_mb: float


# To a stage.


class Load(Tagged, frozen=True):
    options: Any
    import_path: list[str]
    threads: int


class Submit(Tagged, frozen=True):
    id: int
    inputs: dict[str, Any]
    params: dict[str, Any]
    stream: bool


class Abort(Tagged, frozen=True):
    id: int


class Call(Tagged, frozen=True):
    id: int
    method: str
    args: list[Any]
    kwargs: dict[str, Any]
    deadline: float  # seconds since the epoch; after it, the call is not started


class Threads(Tagged, frozen=True):
    count: int


class Shutdown(Tagged, frozen=True):
    pass


# From a stage.


class Hello(Tagged, frozen=True):
    """The stage is connected and waits for Load."""


class Downloading(Tagged, frozen=True):
    active: bool


class Ready(Tagged, frozen=True):
    signature: Signature
    mode: str
    reason: str = ""
    revision: str | None = None
    weight_bytes: int = 0
    shares_threads: bool = False


class Emit(Tagged, frozen=True):
    id: int
    event: StageEvent


class Done(Tagged, frozen=True):
    id: int
    output: dict[str, Any]
    stats: StageStats
    params: dict[str, Any]  # the values that the stage settled on
    warnings: list[str]


class Reply(Tagged, frozen=True):
    id: int
    value: Any


class Fault(Struct, frozen=True):
    kind: Literal["ConfigError", "InvalidRequest", "StageError"]
    message: str
    traceback: str = ""


class Failed(Tagged, frozen=True):
    """Ends the request or the call with this id."""

    id: int
    fault: Fault


class Died(Tagged, frozen=True):
    """The death sentinel. Before Ready, it carries the load error."""

    fault: Fault


# Both ways.


class Release(Tagged, frozen=True):
    """These shared-memory segments go back to the side that made them."""

    segments: list[int]


Message = (
    Load | Submit | Abort | Call | Threads | Shutdown
    | Hello | Downloading | Ready | Emit | Done | Reply | Failed | Died
    | Release
)  # fmt: skip
