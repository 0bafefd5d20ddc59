"""The types that callers pass to the orchestrator, and those that it returns."""

import os
import secrets
from collections.abc import Collection, ItemsView, Iterator, KeysView, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast, get_args, get_origin

from msgspec import Struct, json, structs

from ..transport.errors import OmniError, unknown
from ..transport.messages import StageDone, StageEvent, StageStats
from .notebook import as_html
from .saving import Saver, file_stem, written_atomically

T = TypeVar("T")
Inputs = str | Mapping[str, Any]
Params = Mapping[str, Mapping[str, Any]]
Outputs = Collection[str]


class TorchGenerator(Protocol):
    """Names a `torch.Generator` without importing torch."""

    def initial_seed(self) -> int: ...


SeedLike = int | TorchGenerator


class Request(Struct, frozen=True):
    """A request with its settings. `generate_many` takes one as an item."""

    inputs: Inputs
    seed: SeedLike | None = None
    params: Params | None = None
    request_id: str | None = None
    timeout: float | None = None
    priority: int | None = None
    outputs: Outputs | None = None
    tenant: str | None = None  # whose fair share of the capacity it counts against
    cache_salt: str | None = None  # only requests with equal salts share cached prefixes


class Result(Struct, frozen=True):
    """A finished request. `result[stage]` is that stage's output, or with `each` a list of them.

    A stage that was skipped has no output, nor has an optional stage that failed."""

    request_id: str
    seed: int
    outputs: dict[str, Any]
    stats: dict[str, StageStats]
    params: dict[str, dict[str, Any]]  # as each stage resolved them
    warnings: list[str]
    skipped: list[str] = []  # by a condition, its own or an earlier stage's

    def __getitem__(self, stage: str) -> Any:
        if stage in self.skipped:
            raise KeyError(f"stage {stage!r} was skipped")
        if stage not in self.outputs:
            raise KeyError("; ".join([unknown("output", stage, self.outputs), *self.warnings]))
        return self.outputs[stage]

    def __iter__(self) -> Iterator[str]:
        return iter(self.outputs)

    def keys(self) -> KeysView[str]:
        return self.outputs.keys()

    def items(self) -> ItemsView[str, Any]:
        return self.outputs.items()

    def output(self, stage: str, kind: type[T]) -> T:
        """Return `result[stage]` with its type, such as `TextOutput` or `list[TextOutput]`."""
        value, (item, *_) = self[stage], get_args(kind) or [object]
        items = value if isinstance(value, list) else []
        if not isinstance(value, get_origin(kind) or kind) or not all(
            isinstance(each, get_origin(item) or item) for each in items if item is not Any
        ):
            found = f"list[{type(items[0]).__name__}]" if items else type(value).__name__
            raise TypeError(f"the output of stage {stage!r} is a {found}")
        return cast(T, value)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the pictures, sound, videos and arrays to files in `folder`, and the rest to a JSON
        file that names them. Return that file. No earlier result is overwritten."""
        (folder := Path(folder).expanduser()).mkdir(parents=True, exist_ok=True)
        stem = file_stem(self.request_id, secrets.token_hex())
        saver = Saver(folder, stem)
        saved = structs.asdict(self) | {
            "outputs": {stage: saver.store(each, stage) for stage, each in self.items()},
            "stats": {stage: structs.asdict(each) for stage, each in self.stats.items()},
            "params": {stage: saver.store(each, stage) for stage, each in self.params.items()},
        }
        saved |= {"warnings": [*self.warnings, *saver.warnings], "joined_clips": saver.joined}
        with written_atomically(path := folder / f"{stem}.json") as file:
            file.write(json.format(json.encode(saved)))
        return path

    def _repr_html_(self) -> str:
        return as_html(self.outputs, self.warnings)


class CallDone(Struct, frozen=True):
    """A call that the function `caller` made to a stage has returned.

    `call` counts the request's calls to that stage from 0, in the order in which they were made."""

    stage: str
    call: int
    caller: str
    output: Any
    stats: StageStats
    params: dict[str, Any]


class ItemDone(Struct, frozen=True):
    """One item's output, from a stage with `each`. These events come in the items' order."""

    stage: str
    item: int
    output: Any


class StageBegan(Struct, frozen=True):
    """The request has joined a stage's queue. Only an observer gets this event."""

    stage: str


class ItemBegan(Struct, frozen=True):
    """An item has joined the queue of a streamed stage with `each`. Only an observer gets this."""

    stage: str
    item: int
    inputs: dict[str, Any]


class StageEnded(Struct, frozen=True):
    """A stage has ended, after its StageDone if it has one. Only an observer gets this event."""

    stage: str
    outcome: str  # done, skipped or failed
    error: OmniError | None = None


Outcome = Result | OmniError
Event = StageEvent | ItemDone | CallDone | StageDone | Result
ObservedEvent = Event | StageBegan | ItemBegan | StageEnded


class Rank(Struct, frozen=True):
    """One process of a replica."""

    pid: int
    weight_bytes: int


class ReplicaHealth(Struct, frozen=True):
    """One replica's state, as `health` reports it."""

    state: str  # starting, ready, asleep, draining, restarting, failed or stopped
    pid: int
    restarts: int
    ranks: list[Rank]
    in_flight: int
    mode: str  # how its requests share steps
    reason: str
    revision: str | None
    index: int = 0
    weight_version: int | str = 0
    wakes_on_request: bool = False  # It is asleep only because of its `idle_timeout`.


class SleepAck(Struct, frozen=True):
    """One replica's memory, summed over its ranks, and measured around `sleep` or `wake_up`."""

    stage: str
    replica: int
    device: str
    freed_bytes: int  # on that device
    held_bytes: int  # there, afterwards
    resident_bytes: int  # of its process, in main memory
    asleep: list[str]  # the tags that are yet to be woken


class WeightUpdate(Struct, frozen=True):
    """One replica's answer to `update_weights`."""

    stage: str
    replica: int
    version: int | str
    loaded: list[str]  # by the model's own names


class PipelineSwap(Struct, frozen=True):
    """One replica's answer to `swap_pipeline`."""

    stage: str
    replica: int
    mode: str  # how the new pipeline's requests share steps
    reason: str


class Failure(Struct, frozen=True):
    """A replica has died, or has failed to load."""

    stage: str
    replica: int
    pid: int
    error: OmniError
    requests: int  # that it held
    restart_in: float | None  # seconds; None if the supervisor will not restart it
