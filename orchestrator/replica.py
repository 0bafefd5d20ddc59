"""One of a stage's processes, started again when it dies."""

import logging
from typing import Protocol

from ..stages.client import StageClient
from ..stages.options import StageOptions
from ..transport.errors import OmniError, StageDied
from ..transport.messages import Done, Emit, Failed, Ready, Threads
from .results import Rank, ReplicaHealth
from .threads import ThreadShares

log = logging.getLogger("omnistage")

MAX_IDLE_DEATHS = 3  # in a row, with no request to blame


class Owner(Protocol):
    def on_ready(self, replica: "Replica") -> None: ...
    def on_message(self, replica: "Replica", message: Emit | Done | Failed) -> None: ...
    def on_death(self, replica: "Replica", error: OmniError) -> None: ...


class Replica:
    def __init__(
        self, name: str, index: int, options: StageOptions, threads: ThreadShares, owner: Owner
    ) -> None:
        self._name = name
        self._index = index
        self._options = options
        self._threads = threads
        self._owner = owner
        self._restarts = 0
        self._idle_deaths = 0
        self._shares_threads = False
        self.state = "starting"
        self.load = 0
        self.ready: Ready | None = None
        self.last_error = ""
        self.clients: list[StageClient] = []  # the current one, and any whose process lingers
        self._launch()

    def _launch(self) -> None:
        self._thread_count = self._options.threads or self._threads.while_loading
        self.client = StageClient(self._name, self._index, self._options, self._thread_count, self)
        self.clients = [*(c for c in self.clients if not c.exited.is_set()), self.client]

    def add_load(self, change: int) -> None:
        was_busy = bool(self.load)
        self.load += change
        if self._shares_threads and bool(self.load) != was_busy:
            self._threads.set_busy(self.set_threads, bool(self.load))

    def set_threads(self, count: int) -> None:
        if count != self._thread_count:
            self._thread_count = count
            self.client.send(Threads(count))

    def on_ready(self, ready: Ready) -> None:
        self.ready, self.state = ready, "ready"
        self._shares_threads = ready.shares_threads and not self._options.threads
        self._owner.on_ready(self)

    def on_message(self, message: Emit | Done | Failed) -> None:
        self._idle_deaths = 0
        self._owner.on_message(self, message)

    def on_death(self, error: OmniError) -> None:
        self._idle_deaths += not self.load
        self.last_error = str(error)
        restart = self.state == "ready" and self._idle_deaths <= MAX_IDLE_DEATHS
        if self.ready is not None:
            log.warning("%s: %s", "restarting" if restart else "giving up", error)
        self.state = "failed"
        if restart:
            try:
                self._launch()
            except OSError as refusal:
                error = StageDied(f"{error}; no new process: {refusal}", stage=self._name)
                self.last_error = str(error)
            else:
                self.state = "restarting"
                self._restarts += 1
        self._owner.on_death(self, error)

    def close(self) -> None:
        self.state = "stopped"
        self.client.close()

    def health(self) -> ReplicaHealth:
        ready = self.ready
        return ReplicaHealth(
            self.state,
            self.client.pid,
            self._restarts,
            [Rank(self.client.pid, ready.weight_bytes if ready else 0)],
            self.load,
            mode=ready.mode if ready else "",
            reason=self.last_error if self.state == "failed" else ready.reason if ready else "",
            revision=ready.revision if ready else None,
        )
