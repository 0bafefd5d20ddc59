"""A stage's replicas as a whole: scaling, rolling restarts, and calls to all of them."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from ...stages.options.common import StageOptions
from ...transport.errors import Aborted, InvalidRequest, OmniError, copy_of
from ..results import ReplicaHealth
from .journal import Rpc
from .replica import Owner, Replica
from .threads import ThreadShares

log = logging.getLogger("omnistage")
T = TypeVar("T")


class ReplicaSet:
    def __init__(
        self, name: str, options: StageOptions, threads: ThreadShares, owner: Owner
    ) -> None:
        self._name = name
        self._options = options
        self._threads = threads
        self._owner = owner
        self.replicas: list[Replica] = []  # in order of index
        self._leaving: set[Replica] = set()
        self._changes: set[asyncio.Task[Any]] = set()
        self._turn = asyncio.Lock()
        self._closed = False

    def start(self) -> None:
        for _ in range(self._options.replicas):
            self._add()

    def _add(self) -> Replica:
        taken = {replica.index for replica in self.replicas}
        index = next(index for index in itertools.count() if index not in taken)
        replica = Replica(self._name, index, self._options, self._threads, self._owner)
        self.replicas.insert(index, replica)
        return replica

    async def scale(self, count: int, drain: float | None) -> None:
        if (addresses := self._options.run_site.addresses) and count > len(addresses):
            message = f"stage {self._name!r}: each replica needs an `address`, and it has"
            raise InvalidRequest(f"{message} {len(addresses)}", stage=self._name)
        await self.in_turn(self._scale(count, drain))

    async def restart(self, drain: float | None) -> None:
        await self.in_turn(self._restart(drain))

    async def in_turn(
        self,
        work: Coroutine[Any, Any, T],
        waiting: Callable[[str], AbstractContextManager[Any]] = nullcontext,
    ) -> T:
        """Changes take turns. One whose caller is cancelled goes on, or it would leave a replica
        half stopped or half changed."""

        async def run() -> T:
            try:
                with waiting("an earlier change"):
                    await self._turn.acquire()
                try:
                    self._check_open()
                    answer = await work
                    self._check_open()
                    return answer
                finally:
                    self._turn.release()
            finally:
                work.close()

        task = asyncio.create_task(run())
        self._changes.add(task)
        task.add_done_callback(self._changes.discard)
        return await asyncio.shield(task)

    def _check_open(self) -> None:
        if self._closed:
            raise Aborted("the orchestrator was closed")

    async def _scale(self, count: int, drain: float | None) -> None:
        if count < len(self.replicas):
            best_first = sorted(
                self.replicas, key=lambda r: (r.state == "failed", r.state != "ready")
            )
            await self._remove(best_first[count:], drain)
            return
        added: list[Replica] = []
        try:
            while len(self.replicas) < count:
                added.append(self._add())
            for replica in added:
                if error := await replica.loaded():
                    raise copy_of(error)
        except Exception:
            await self._remove(added, None)
            raise

    async def _remove(self, replicas: list[Replica], drain: float | None) -> None:
        self._leaving.update(replicas)
        await asyncio.gather(*(replica.drain(drain) for replica in replicas))
        for replica in replicas:
            replica.close()
            self.replicas.remove(replica)
        self._leaving.clear()
        self._owner.on_removed()

    async def _restart(self, drain: float | None) -> None:
        """Those that are down go first, so that the last one serving is not stopped before."""
        journal = self._owner.desired.journal
        if journal.lost:
            log.warning("stage %r restarts without what RPCs had set: %s", self._name, journal.lost)
            journal.lost = ""
        in_order = sorted(self.replicas, key=lambda replica: replica.state == "ready")
        for replica in in_order:
            await replica.drain(drain)
            self._check_open()
            replica.start_again(sets_pins=replica is in_order[0])
            if error := await replica.loaded():
                self._check_open()
                raise copy_of(error)

    async def call(
        self,
        method: str,
        args: list[Any],
        kwargs: Any,
        timeout: float,
        replicas: list[Replica] | None = None,
        **how: Any,
    ) -> list[Any]:
        replicas = replicas or [each for each in self.replicas if each not in self._leaving]
        rpc = None
        if not how.get("control"):
            drains = any(each.ready and each.ready.methods.get(method) for each in replicas)
            rpc = Rpc.of(method, args, kwargs, how, drains=drains)
        calls = (each.call(method, args, kwargs, timeout, rpc, **how) for each in replicas)
        answers = await asyncio.gather(*calls, return_exceptions=True)
        by_index = {r.index: answer for r, answer in zip(replicas, answers, strict=True)}
        failed = {i: answer for i, answer in by_index.items() if isinstance(answer, BaseException)}
        if not failed:
            return answers
        first = next(iter(failed.values()))
        if not isinstance(first, OmniError):
            raise first
        heading = f"{method!r} failed on {len(failed)} of {len(replicas)} replicas"
        lines = [heading, *(f"replica {index}: {error}" for index, error in failed.items())]
        error = copy_of(first, "\n".join(lines) if len(replicas) > 1 else None)
        error.answers = by_index
        raise error

    def health(self) -> list[ReplicaHealth]:
        return [replica.health() for replica in self.replicas]

    def close(self) -> None:
        self._closed = True
        for replica in self.replicas:
            replica.close()

    async def exited(self) -> None:
        for replica in list(self.replicas):
            await replica.exited()
        if self._changes:
            await asyncio.wait(self._changes)
        self._owner.desired.spool.close()
