"""Decides which requests share the next step. No I/O, no clock, no tensors."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct

from ...stages.queue import PATIENCE, FairQueue, Tenant, TenantShares

REGROWTH_STEPS = 64  # after running out of memory, the batch grows by one in this many steps


class Need(NamedTuple):
    """A request's next step. Requests with equal keys can share it; None shares with nobody."""

    key: Hashable = None
    rows: float = 1
    steps_left: int = 0
    minor: bool = False  # before or after its steps proper, so sharing it counts as no batch


@dataclass
class Limits:
    max_batch_size: int  # requests admitted at once
    rows_per_step: float = math.inf  # a request with more rows than this steps alone
    capacity: float = math.inf  # admitted requests, times the largest of their sizes
    adapters: float = math.inf  # that the admitted requests use, and the pinned ones
    pinned: frozenset[Hashable] = frozenset()
    spare: int = 0  # places beyond max_batch_size, for tenants that others would shut out


class _Entry(Struct, gc=False):
    id: int
    need: Need | None
    size: int
    priority: int
    alone: bool
    adapters: frozenset[Hashable]
    tenant: Tenant
    last_step: int = 0  # or when it was admitted
    begun: bool = False


class Scheduler:
    """Admits by priority, then fair share, then arrival. Of those admitted, the highest priority
    goes first, then the fewest steps left. Among equal priorities, a request that can step does so
    within PATIENCE + max_batch_size steps; among unequal ones, within about their product."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._entries: dict[int, _Entry] = {}
        self._shares = TenantShares()  # of those admitted
        self._waiting: FairQueue[_Entry] = FairQueue(self._shares)
        self._admitted: dict[int, _Entry] = {}
        self._steps = 0
        self._prioritised = False  # some request has had a priority
        self._demanding = False  # some request has needed more than a place
        self._outranked = 0  # steps in a row at which a lower priority was kept waiting
        self._fit = math.inf  # requests that there was memory for

    def add(
        self,
        id: int,
        need: Need | None,
        size: int = 0,
        priority: int = 0,
        *,
        alone: bool = False,
        adapters: frozenset[Hashable] = frozenset(),
        tenant: Tenant = None,
    ) -> None:
        """`alone`: it goes to the front, and nothing is admitted beside it."""
        entry = self._entries[id] = _Entry(id, need, size, priority, alone, adapters, tenant)
        if priority:
            self._prioritised = True
        if alone or adapters or size:
            self._demanding = True
        self._waiting.add(id, entry, priority, tenant, front=alone)

    def update(self, id: int, need: Need | None) -> None:
        """None: the request keeps its place, but cannot step until the next update."""
        self._entries[id].need = need

    def remove(self, id: int) -> None:
        entry = self._entries.pop(id)
        if self._admitted.pop(id, None) is None:
            self._waiting.discard(id, entry.priority, entry.tenant)
        else:
            self._shares.release(entry.tenant)

    def shrink(self, fit: int) -> None:
        """There was memory for only this many requests."""
        self._fit = min(self._fit, fit)

    def next(self) -> list[int]:
        """The requests of the next step; none if nothing can step."""
        if not self._entries:
            return []
        if self._waiting.size:
            self._admit()
        if batch := self._plain_batch() or self._best_batch():
            self._steps += 1
            self._fit += 1 / REGROWTH_STEPS
            for id in batch:
                entry = self._admitted[id]
                entry.last_step, entry.begun = self._steps, True
        return batch

    def _plain_batch(self) -> list[int]:
        """What `_best_batch` would pick, where that takes no sorting: the oldest request is at a
        call that nothing can outrank, and shares it with none or with all."""
        entries = self._admitted.values()
        oldest = next(iter(entries))
        need = oldest.need
        if self._prioritised or oldest.begun or need is None or need.steps_left:
            return []
        if need.key is None:
            return [oldest.id]
        alike = [entry.id for entry in entries if entry.need is need and not entry.begun]
        fits = len(alike) * need.rows <= self._limits.rows_per_step and len(alike) <= self._fit
        return alike if fits and len(alike) == len(entries) else []

    def _best_batch(self) -> list[int]:
        due = self._steps - PATIENCE
        ready = [
            (
                -entry.priority,
                -1 if entry.last_step <= due else entry.need.steps_left,
                entry.last_step,
                id,
                entry.need,
            )
            for id, entry in self._admitted.items()
            if entry.need is not None
        ]
        if not ready:
            return []
        best = min(ready)
        if self._prioritised:
            self._outranked = self._outranked + 1 if max(ready)[0] != best[0] else 0
            if self._outranked > PATIENCE:
                best, self._outranked = min(ready, key=lambda each: each[2:]), 0
        first, lead = best[3:]
        batch, rows = [first], lead.rows
        if lead.key is not None:
            for *_, id, need in sorted(ready):
                fits = (
                    rows + need.rows <= self._limits.rows_per_step and len(batch) + 1 <= self._fit
                )
                if fits and id != first and need.key == lead.key:
                    batch.append(id)
                    rows += need.rows
        return batch

    def _admit(self) -> None:
        admitted, limits = self._admitted, self._limits
        places = min(limits.max_batch_size, self._fit)
        if len(admitted) + self._waiting.size <= places and not self._demanding:
            for entry in self._waiting.pop_all():
                entry.last_step, admitted[entry.id] = self._steps, entry
                self._shares.take(entry.tenant)
        most = min(limits.max_batch_size + limits.spare, self._fit)
        while self._waiting.size and len(admitted) + 1 <= most:
            entry = self._waiting.first()
            if len(admitted) >= limits.max_batch_size and not self._shares.gets_spare(
                entry.tenant, limits.max_batch_size, limits.spare
            ):
                return
            if admitted and (entry.alone or next(iter(admitted.values())).alone):
                return
            if admitted and limits.capacity < math.inf:
                largest = max(entry.size, *(other.size for other in admitted.values()))
                if (len(admitted) + 1) * largest > limits.capacity:
                    return  # smaller ones behind it wait too, or it could starve
            if admitted and entry.adapters:
                used = (other.adapters for other in admitted.values())
                if len(limits.pinned.union(entry.adapters, *used)) > limits.adapters:
                    return
            entry.last_step = self._steps
            admitted[entry.id] = self._waiting.pop()
            self._shares.take(entry.tenant)
