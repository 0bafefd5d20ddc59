"""A stage's replicas as a whole: scaling, rolling restarts, and calls to all of them."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from ...transport.calls import Call, Rpc
from ...transport.errors import Aborted, InvalidRequest, OmniError, copy_of
from ..results import ReplicaHealth
from .journal import JournalEntry
from .replica import Replica, ReplicaOwner
from .supervisor import Supervisor
from .threads import ThreadShares

log = logging.getLogger("omnistage")
T = TypeVar("T")


class ReplicaSet:
    """Owns a stage's replicas and their supervisors. Changes to them run one at a time."""

    def __init__(self, threads: ThreadShares, owner: ReplicaOwner) -> None:
        self._threads = threads
        self._owner = owner
        self.replicas: list[Replica] = []  # In order of index.
        self._supervisors: dict[Replica, Supervisor] = {}
        self._leaving: list[Replica] = []
        self._changes: set[asyncio.Task[Any]] = set()
        self._turn = asyncio.Lock()
        self._closed = False

    def start(self) -> None:
        for _ in range(self._owner.options.replicas):
            self._add()

    def _add(self) -> Replica:
        taken = {replica.index for replica in self.replicas}
        index = next(index for index in itertools.count() if index not in taken)
        replica = Replica(index, self._threads, self._owner)
        self._supervisors[replica] = Supervisor(replica)
        self.replicas.insert(index, replica)
        return replica

    def health(self) -> list[ReplicaHealth]:
        return [self._supervisors[replica].health() for replica in self.replicas]

    async def in_turn(
        self,
        work: Callable[[], Awaitable[T]],
        waiting: Callable[[str], AbstractContextManager[Any]] = nullcontext,
    ) -> T:
        """Run a change once the earlier ones are done. `waiting` may put a limit on that wait.

        The change goes on if its caller is cancelled, or it would leave a replica half stopped or
        half changed."""

        async def run() -> T:
            with waiting("an earlier change"):
                await self._turn.acquire()
            try:
                self._check_open()
                answer = await work()
                self._check_open()
                return answer
            finally:
                self._turn.release()

        task = asyncio.create_task(run())
        self._changes.add(task)
        task.add_done_callback(self._changes.discard)
        return await asyncio.shield(task)

    def _check_open(self) -> None:
        if self._closed:
            raise Aborted("the orchestrator was closed")

    async def scale(self, count: int, drain_s: float | None) -> None:
        """Add or remove replicas. Failed ones are removed first, then those that are not ready."""
        name, addresses = self._owner.name, self._owner.options.run_site.addresses
        if addresses and count > len(addresses):
            message = f"each replica needs an `address`, and it has {len(addresses)}"
            raise InvalidRequest(f"stage {name!r}: {message}", stage=name)
        await self.in_turn(lambda: self._scale(count, drain_s))

    async def _scale(self, count: int, drain_s: float | None) -> None:
        if count < len(self.replicas):
            ranked = sorted(self.replicas, key=lambda r: (r.state == "failed", r.state != "ready"))
            await self._remove(ranked[count:], drain_s)
            return
        added: list[Replica] = []
        try:
            while len(self.replicas) < count:
                added.append(self._add())
            for replica in added:
                await self._supervisors[replica].loaded()
        except Exception:
            await self._remove(added, None)
            raise

    async def _remove(self, replicas: list[Replica], drain_s: float | None) -> None:
        self._leaving = replicas
        await asyncio.gather(*(self._supervisors[each].drain(drain_s) for each in replicas))
        for replica in replicas:
            self._supervisors[replica].stop()
            self.replicas.remove(replica)
            del self._supervisors[replica]
        self._leaving = []
        self._owner.on_replicas_changed()

    async def restart(self, drain_s: float | None) -> None:
        """Replace each replica's process, one at a time."""
        await self.in_turn(lambda: self._restart(drain_s))

    async def _restart(self, drain_s: float | None) -> None:
        journal = self._owner.desired.journal
        if journal.lost:
            name = self._owner.name
            log.warning("stage %r restarts without what RPCs had set: %s", name, journal.lost)
            journal.lost = ""
        # Replicas that are down go first, so that the last one serving does not stop before them.
        in_order = sorted(self.replicas, key=lambda replica: replica.state == "ready")
        for replica in in_order:
            supervisor = self._supervisors[replica]
            await supervisor.drain(drain_s)
            self._check_open()
            supervisor.start_again(sets_pins=replica is in_order[0])
            try:
                await supervisor.loaded()
            finally:
                self._check_open()

    async def outcomes(self, call: Call, timeout: float, replicas: list[Replica]) -> dict[int, Any]:
        """Make a call on these replicas, and return each one's answer or exception by index."""
        entry = None
        if isinstance(call, Rpc):
            drains = any(each.ready and each.ready.methods.get(call.method) for each in replicas)
            entry = JournalEntry.of(call, drains=drains)
        calls = (self._supervisors[each].calls.call(call, timeout, entry) for each in replicas)
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
        return {each.index: outcome for each, outcome in zip(replicas, outcomes, strict=True)}

    async def call(
        self, call: Call, timeout: float, replicas: list[Replica] | None = None
    ) -> list[Any]:
        """Return the answers of these replicas, or of all. Raise if the call fails on any."""
        replicas = replicas or [each for each in self.replicas if each not in self._leaving]
        outcomes = await self.outcomes(call, timeout, replicas)
        failed = {
            index: each for index, each in outcomes.items() if isinstance(each, BaseException)
        }
        if not failed:
            return list(outcomes.values())
        first = next(iter(failed.values()))
        if not isinstance(first, OmniError):
            raise first
        heading = f"{call.method!r} failed on {len(failed)} of {len(replicas)} replicas"
        lines = [heading, *(f"replica {index}: {error}" for index, error in failed.items())]
        error = copy_of(first, "\n".join(lines) if len(replicas) > 1 else None)
        error.answers = outcomes
        raise error

    def close(self) -> None:
        self._closed = True
        for supervisor in self._supervisors.values():
            supervisor.stop()

    async def exited(self) -> None:
        """After `close`, wait for all processes and changes to end, and remove the spool."""
        for supervisor in list(self._supervisors.values()):
            await supervisor.exited()
        if self._changes:
            await asyncio.wait(self._changes)
        self._owner.desired.spool.close()
