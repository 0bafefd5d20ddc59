"""The interface between the worker loop and a stage type: an `Engine` that steps `Job`s."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, TypeVar

from ...transport.calls import Control
from ...transport.channel import Channel, readable
from ...transport.messages import Ready, Submit, ToCaller
from .inlet import Inlet
from .outlet import Outlet
from .scheduler import Limits, Need

State = TypeVar("State")
ALONE = Need()  # A step that is shared with no other request.


class Job(Generic[State]):
    """One request inside a stage. A step leaves it with an `output`, an `error` or a `need`."""

    state: State  # Whatever the engine keeps for this request. `Engine.open` sets it.

    def __init__(self, submit: Submit, channel: Channel) -> None:
        self.id = submit.id
        self.inputs = submit.inputs
        self.params = submit.params
        self.tenant = submit.tenant
        self.cache_salt = submit.cache_salt
        self.submit = submit
        self.channel = channel
        self.outlet = Outlet(submit, channel) if submit.stream else None
        self.inlet: Inlet | None = None
        if submit.inlet is not None:
            self.inlet = Inlet(submit.id, channel)
            self.inputs = self.inputs | {submit.inlet: self.inlet}

        # The engine sets these.
        self.need: Need | None = ALONE  # None while the job cannot step.
        self.adapters: frozenset[Hashable] = frozenset()  # These stay loaded while the job runs.
        self.output: dict[str, Any] | None = None
        self.error: BaseException | None = None
        self.settled_params: dict[str, Any] = {}
        self.warnings: list[str] = []
        self.used_seed = True  # If false, the result cache reuses the output for any seed.
        self.seconds: dict[str, float] | None = None
        self.counts: dict[str, int] | None = None

        # The loop sets these. Times are from `perf_counter`.
        self.arrived = time.perf_counter()
        self.started: float | None = None
        self.step_began = self.arrived  # `step_timeout` counts from here.
        self.largest_batch = 1

    @property
    def paused(self) -> bool:
        """Whether the consumer of the job's stream is a whole window behind."""
        return self.outlet is not None and self.outlet.full

    @property
    def next_need(self) -> Need | None:
        """The job's `need`, or None while a later stage that reads its stream is behind."""
        return None if self.submit.piped and self.paused else self.need

    @property
    def waits_for_others(self) -> bool:
        """Whether the job waits for its consumer or its producer, which `step_timeout` excuses."""
        return self.paused or (self.inlet is not None and self.inlet.starved)


class Engine(ABC, Generic[State]):
    """Runs one stage type's requests, one step at a time.

    A subclass is built as `Engine(options, threads)`, sets `limits` and `ready`, and implements
    `open`, `step` and `close`. The other methods are optional. All run on one thread."""

    limits: Limits  # Shared with the scheduler, so a change applies from the next step.
    ready: Ready  # Sent to the orchestrator again whenever the engine replaces it.
    methods: Mapping[str, Callable[..., Any]] = {}  # What an RPC may call, by name.
    # A handler for each type of control message in transport/calls.py that the engine supports.
    controls: Mapping[type[Control], Callable[[Any], Any]] = {}
    may_warm_up = True  # On a request, so that `open` gets `init_timeout` on top of a step's time.
    model: Any = None  # What a `WorkerExtension` sees as `model`.

    @abstractmethod
    def open(self, job: Job[State]) -> None:
        """Check a request that has just arrived, and set its state and first need."""

    @abstractmethod
    def step(self, jobs: list[Job[State]]) -> None:
        """Advance jobs whose needs have the same key by one step.

        After an exception, each job must be able to take the same step again, alone."""

    @abstractmethod
    def close(self, job: Job[State]) -> None:
        """Free what an opened job holds, however it ended."""

    def preempt(self, job: Job[State]) -> None:
        """Free a job's memory and set its need, because `Limits.fits` refused it.

        The job waits for admission again, and must then give the same output."""

    def on_loaded(self) -> None:
        """Do any work that belongs between `__init__` and the first request."""

    def rpc_state(self) -> Any:
        """Return the object that `methods` may change, or None if they only read."""
        return self

    def unpause(self, job: Job[State]) -> None:
        """Resume a job that was `paused`, now that its consumer has caught up."""

    def on_input(self, job: Job[State]) -> None:
        """Resume a job, now that more of its streamed input has arrived, or the end."""
        job.need = job.need or ALONE

    def on_answer(self, job: Job[State], message: ToCaller) -> None:
        """Take an event or the outcome of a call that the job made to another stage."""

    def mark(self, job: Job[State]) -> int:
        """Return a number for the job's progress. All of a replica's ranks must agree on it."""
        return 0

    def changing(self) -> AbstractContextManager[None]:
        """Return a context around a change to `model`, which is made while no request runs."""
        return nullcontext()

    def shut_down(self) -> None:
        """Free what would outlive an inline stage."""

    def has_own_work(self) -> bool:
        """Return whether the loop must call `wait` even while there is no job."""
        return type(self).wait is not Engine.wait

    def wait(self, fd: int) -> list[Job[State]]:
        """Block until `fd` is readable or jobs without a need have moved on. Return those jobs."""
        readable(fd)
        return []

    def device_peak_mb(self) -> float | None:
        """Return the accelerator's peak memory, or None if the work is on the CPU."""
        return None
