"""What the worker loop asks of a stage type: an engine that advances jobs one step at a time."""

import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime
from pathlib import PurePath
from typing import Any, Generic, TypeVar

from ...transport.channel import Channel, readable
from ...transport.codec import EncodeError
from ...transport.errors import ConfigError, InvalidRequest, StageError
from ...transport.messages import Fault, Ready, Submit
from .inlet import Inlet
from .outlet import Contradiction, Outlet
from .scheduler import Limits, Need

State = TypeVar("State")
ALONE = Need()
_SCALARS = (str, int, float, bytes, PurePath, datetime)


class Job(Generic[State]):
    """One request inside a stage. A step leaves it with an `output`, an `error` or a `need`."""

    state: State  # the engine's own

    def __init__(self, submit: Submit, channel: Channel) -> None:
        self.id = submit.id
        self.inputs = submit.inputs
        self.params = submit.params
        self.tenant = submit.tenant
        self.cache_salt = submit.cache_salt
        self.submit = submit
        self.outlet = (
            Outlet(submit.id, channel, submit.resume, submit.piped) if submit.stream else None
        )
        self.inlet: Inlet | None = None
        if submit.inlet is not None:
            self.inlet = Inlet(submit.id, channel)
            self.inputs = self.inputs | {submit.inlet: self.inlet}

        self.need: Need | None = ALONE
        self.size = 0
        self.adapters: frozenset[Hashable] = frozenset()  # that must stay loaded while it runs
        self.output: dict[str, Any] | None = None
        self.error: BaseException | None = None
        self.settled_params: dict[str, Any] = {}
        self.warnings: list[str] = []
        self.seconds: dict[str, float] | None = None
        self.counts: dict[str, int] | None = None

        self.arrived = time.perf_counter()
        self.started: float | None = None
        self.step_began = self.arrived
        self.largest_batch = 1
        self.crowd = submit.crowd  # the requests under way when an attempt ran out of memory

    @property
    def paused(self) -> bool:
        return self.outlet is not None and self.outlet.full

    @property
    def next_need(self) -> Need | None:
        """Whatever its engine, a job waits for a later stage that has fallen behind."""
        return None if self.submit.piped and self.paused else self.need

    @property
    def waits_for_others(self) -> bool:
        return self.paused or (self.inlet is not None and self.inlet.starved)


class Engine(ABC, Generic[State]):
    limits: Limits  # shared with the scheduler, so a change applies from the next step
    ready: Ready  # sent again whenever the engine replaces it
    methods: Mapping[str, Callable[..., Any]] = {}  # what an RPC may call
    controls: Mapping[str, Callable[..., Any]] = {}  # behind the orchestrator's own methods
    model: Any = None  # what an extension works on

    @abstractmethod
    def open(self, job: Job[State]) -> None:
        """Checks a request that has just arrived, and sets its state, size and first need."""

    @abstractmethod
    def step(self, jobs: list[Job[State]]) -> None:
        """If this raises, each job must be able to take the same step again, alone."""

    @abstractmethod
    def close(self, job: Job[State]) -> None:
        """Frees what an opened job holds, however it ended."""

    def on_loaded(self) -> None:
        """Runs once, between `__init__` and the first request."""

    def rpc_state(self) -> Any:
        """Return the object that `methods` may change, or None if they only read."""
        return self

    def unpause(self, job: Job[State]) -> None:
        """The reader has caught up with a job whose paced events had filled its window."""

    def on_input(self, job: Job[State]) -> None:
        """More of the job's streamed input has arrived, or its end."""
        job.need = job.need or ALONE

    def mark(self, job: Job[State]) -> int:
        """Stands for how far the job has got. All of a replica's ranks must agree on it."""
        return 0

    def changing(self) -> AbstractContextManager[None]:
        """Surrounds a change to `model`, made while no request runs."""
        return nullcontext()

    def shut_down(self) -> None:
        """Frees what would outlive an inline stage."""

    def has_own_work(self) -> bool:
        """Whether `wait` has more to do than to wait, even while there is no job."""
        return type(self).wait is not Engine.wait

    def wait(self, fd: int) -> list[Job[State]]:
        """Blocks until `fd` is readable or jobs without a need have moved on; returns those."""
        readable(fd)
        return []

    def device_peak_mb(self) -> float | None:
        """The accelerator's peak memory; None if the work is on the CPU."""
        return None


def fault_of(error: BaseException) -> Fault:
    def sendable(text: str) -> str:
        return text.encode(errors="backslashreplace").decode()

    if isinstance(error, InvalidRequest):
        return Fault("InvalidRequest", sendable(str(error)))
    if isinstance(error, ConfigError):
        return Fault("ConfigError", sendable(str(error)))
    if isinstance(error, Contradiction):
        return Fault("StageDied", sendable(str(error)))
    ours = isinstance(error, StageError | EncodeError)
    message = str(error) if ours else f"{type(error).__name__}: {error}"
    trace = "".join(traceback.format_exception(error))
    return Fault("StageError", sendable(message), sendable(trace))


def by_value(value: Any, other: Callable[[Any], Hashable] = id) -> Hashable:
    """Plain data as part of a batch key. `other` stands in for anything else."""
    if value is None or isinstance(value, _SCALARS):
        return type(value).__name__, value
    if isinstance(value, list | tuple):
        return "list", *(by_value(item, other) for item in value)
    if isinstance(value, dict):
        return frozenset((name, by_value(item, other)) for name, item in value.items())
    return other(value)
