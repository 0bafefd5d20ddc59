"""A stage as a request sees it: a queue in front of its replicas."""

import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from msgspec import structs

from ..stages.client import copy_of, ids
from ..stages.options import StageOptions
from ..transport.errors import InvalidRequest, OmniError, StageDied
from ..transport.messages import (
    Abort,
    Chunk,
    Done,
    Emit,
    Failed,
    Signature,
    StageEvent,
    Submit,
    TextDelta,
)
from .replica import Replica
from .threads import ThreadShares


class Visitor(Protocol):
    def on_event(self, name: str, event: StageEvent) -> None: ...
    def on_done(self, name: str, done: Done) -> None: ...
    def on_error(self, name: str, error: OmniError) -> None: ...


@dataclass(slots=True, eq=False)
class Visit:
    """One request at one stage."""

    visitor: Visitor
    inputs: dict[str, Any]
    params: dict[str, Any]
    stream: bool
    id: int = field(default_factory=ids.__next__)
    arrived: float = field(default_factory=time.perf_counter)
    waited: float = 0.0
    replica: Replica | None = None
    deaths: int = 0
    streamed: list[str] = field(default_factory=list)  # each delta's text, or "" for a chunk
    replayed: int = 0  # how many of those this attempt has made


class Stage:
    signature: Signature  # from the first replica that is ready

    def __init__(
        self,
        name: str,
        options: StageOptions,
        threads: ThreadShares,
        on_loaded: Callable[["Stage", OmniError | None], None],
    ) -> None:
        self.name = name
        self.options = options
        self.replicas: list[Replica] = []
        self._threads = threads
        self._on_loaded = on_loaded
        self._queue: OrderedDict[int, Visit] = OrderedDict()
        self._sent: dict[int, Visit] = {}
        # Enough that a replica never waits for work, and few enough that the rest can go elsewhere.
        self._window = 2 * options.max_batch_size
        self._alone: set[Replica] = set()  # those that are running a retry

    def start(self) -> None:
        for index in range(self.options.replicas):
            self.replicas.append(Replica(self.name, index, self.options, self._threads, self))

    def submit(self, visit: Visit) -> None:
        self._queue[visit.id] = visit
        self._dispatch()

    def cancel(self, visit: Visit) -> None:
        self._queue.pop(visit.id, None)
        if visit.replica is not None:
            visit.replica.client.send(Abort(visit.id))
            self._recall(visit)
            self._dispatch()

    def _dispatch(self) -> None:
        while self._queue:
            visit = next(iter(self._queue.values()))
            usable = [r for r in self.replicas if r.state == "ready" and r not in self._alone]
            if not usable:
                if any(replica.state != "failed" for replica in self.replicas):
                    return
                del self._queue[visit.id]
                message = f"stage {self.name!r} is down: {self.replicas[0].last_error}"
                visit.visitor.on_error(self.name, StageDied(message, stage=self.name))
                continue
            replica = min(usable, key=lambda replica: replica.load)
            # One that was there when a replica died runs alone: it may have been the cause.
            if replica.load >= (1 if visit.deaths else self._window):
                return
            del self._queue[visit.id]
            try:
                replica.client.send(Submit(visit.id, visit.inputs, visit.params, visit.stream))
            except InvalidRequest as error:
                visit.visitor.on_error(self.name, error)
                continue
            self._sent[visit.id] = visit
            visit.replica, visit.waited = replica, time.perf_counter() - visit.arrived
            if visit.deaths:
                self._alone.add(replica)
            replica.add_load(1)

    def _recall(self, visit: Visit) -> None:
        assert visit.replica is not None
        del self._sent[visit.id]
        self._alone.discard(visit.replica)
        visit.replica.add_load(-1)
        visit.replica = None

    def on_message(self, replica: Replica, message: Emit | Done | Failed) -> None:
        if (visit := self._sent.get(message.id)) is None:
            return  # it was aborted
        if isinstance(message, Emit):
            self._relay(visit, message.event)
            return
        self._recall(visit)
        if isinstance(message, Failed):
            visit.visitor.on_error(self.name, replica.client.error(message.fault))
        elif visit.replayed < len(visit.streamed):
            self._diverged(visit)
        else:
            stats = structs.replace(message.stats, queue_s=message.stats.queue_s + visit.waited)
            visit.visitor.on_done(self.name, structs.replace(message, stats=stats))
        self._dispatch()

    def _relay(self, visit: Visit, event: StageEvent) -> None:
        """A retry makes its stream again from the start; the caller gets only what is new."""
        if isinstance(event, TextDelta | Chunk):
            text = event.text if isinstance(event, TextDelta) else ""
            visit.replayed += 1
            if visit.replayed <= len(visit.streamed):
                if text != visit.streamed[visit.replayed - 1]:
                    self.cancel(visit)
                    self._diverged(visit)
                return
            visit.streamed.append(text)
        visit.visitor.on_event(self.name, event)

    def _diverged(self, visit: Visit) -> None:
        message = f"stage {self.name!r} died, and the retry contradicted what had been streamed"
        visit.visitor.on_error(self.name, StageDied(message, stage=self.name))

    def on_ready(self, replica: Replica) -> None:
        assert replica.ready is not None
        self.signature = replica.ready.signature
        self._on_loaded(self, None)
        self._dispatch()

    def on_death(self, replica: Replica, error: OmniError) -> None:
        if replica.ready is None:  # it has never loaded
            self._on_loaded(self, error)
        lost = [visit for visit in self._sent.values() if visit.replica is replica]
        for visit in reversed(lost):
            self._recall(visit)
            visit.deaths += 1
            visit.replayed = 0
            if visit.deaths <= self.options.retries:
                self._queue[visit.id] = visit
                self._queue.move_to_end(visit.id, last=False)
        for visit in lost:
            if visit.deaths > self.options.retries:
                visit.visitor.on_error(self.name, copy_of(error))
        self._dispatch()
