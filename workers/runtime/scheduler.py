"""Decides which requests share the next step. It uses no I/O, no clock and no tensors."""

import math
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct

from ...stages.queue import PATIENCE, FairQueue, Tenant, TenantShares

REGROWTH_STEPS = 64  # After running out of memory, the batch grows by one in this many steps.


class Need(NamedTuple):
    """A request's next step. Requests with equal keys can share it; a key of None steps alone."""

    key: Hashable = None
    rows: float = 1
    steps_left: int = 0
    minor: bool = False  # A side step, such as text encoding. It does not count in `largest_batch`.
    yields: bool = False  # A slice of long work. Other requests get a step between two of these.


@dataclass
class Limits:
    """What an engine can take at once. The scheduler reads these again before every step."""

    max_batch_size: int  # Requests admitted at once.
    rows_per_step: float = math.inf  # A request with more rows than this steps alone.
    # Says whether there is memory for the next steps of the requests with these ids.
    fits: Callable[[Collection[int]], bool] | None = None
    adapters: float = math.inf  # Bounds the admitted requests' adapters plus the `pinned` ones.
    pinned: frozenset[Hashable] = frozenset()
    spare: int = 0  # Batch slots beyond `max_batch_size`, for tenants that others would shut out.


class Entry(Struct, gc=False):
    """What the scheduler knows about one request."""

    id: int
    need: Need | None
    priority: int = 0
    alone: bool = False  # The request is admitted first, and no other is admitted beside it.
    adapters: frozenset[Hashable] = frozenset()
    tenant: Tenant = None
    # The scheduler sets these.
    last_step: int = 0  # The number of its last step, or of the step at which it was admitted.
    has_stepped: bool = False


class Scheduler:
    """Admits requests to batch slots, and picks each step's batch from those admitted.

    Admission goes by priority, then fair share, then arrival. A step goes to the highest priority,
    then to the fewest steps left. Nothing starves: among equal priorities, a request that can step
    does so within PATIENCE + max_batch_size steps, and otherwise within about their product.

    When the admitted requests outgrow `Limits.fits`, the newest of the lowest priority goes back to
    the front of the queue, and `on_preempt` gets its id."""

    def __init__(self, limits: Limits, on_preempt: Callable[[int], None] = lambda _: None) -> None:
        self._limits = limits
        self._on_preempt = on_preempt
        self._entries: dict[int, Entry] = {}
        self._admitted: dict[int, Entry] = {}
        self._shares = TenantShares()  # Counts the admitted requests.
        self._waiting: FairQueue[Entry] = FairQueue(self._shares)
        self._steps = 0
        self._yielding = False  # The last step was one that `yields`.
        self._has_priorities = False  # Some request has had a priority.
        self._has_demands = False  # Some request has needed more than a batch slot.
        self._outranked_steps = 0  # Steps in a row at which a lower priority was kept waiting.
        self._memory_limit = math.inf  # The most requests that there was memory for.

    def add(self, entry: Entry) -> None:
        """Queue a request for admission."""
        self._entries[entry.id] = entry
        self._has_priorities |= entry.priority != 0
        if entry.alone or entry.adapters or self._limits.fits:
            self._has_demands = True
        self._waiting.add(entry.id, entry, entry.priority, entry.tenant, front=entry.alone)

    def update(self, id: int, need: Need | None) -> None:
        """Set a request's next step. With None, it keeps its batch slot but does not step."""
        self._entries[id].need = need

    def remove(self, id: int) -> None:
        """Forget a request, whether it is waiting or admitted."""
        entry = self._entries.pop(id)
        if self._admitted.pop(id, None) is None:
            self._waiting.discard(id, entry.priority, entry.tenant)
        else:
            self._shares.release(entry.tenant)

    def shrink(self, batch_size: int) -> None:
        """Note that there was memory for only this many requests."""
        self._memory_limit = min(self._memory_limit, batch_size)

    def next(self) -> list[int]:
        """Return the ids of the next step's requests, or an empty list if none can step."""
        for entry in self._admissions() if self._waiting.size else ():
            entry.last_step = self._steps
            self._admitted[entry.id] = entry
            self._shares.take(entry.tenant)
        while (
            self._limits.fits and len(self._admitted) > 1 and not self._limits.fits(self._admitted)
        ):
            self._preempt()
        batch = (self._single_calls() or self._pick_batch()) if self._admitted else []
        if batch:
            self._steps += 1
            self._memory_limit += 1 / REGROWTH_STEPS
            for id in batch:
                entry = self._admitted[id]
                entry.last_step, entry.has_stepped = self._steps, True
        return batch

    def _admissions(self) -> Iterator[Entry]:
        """Take requests from the queue for as long as the first one fits.

        A smaller request never overtakes one that does not fit, because that one could starve."""
        limits, waiting = self._limits, self._waiting
        slots = min(limits.max_batch_size, self._memory_limit)
        if len(self._entries) <= slots and not self._has_demands:
            yield from waiting.pop_all()  # Checking each would add a tenth to a no-op request.
        most = min(limits.max_batch_size + limits.spare, self._memory_limit)
        while waiting.size and len(self._admitted) + 1 <= most and self._fits(waiting.first()):
            yield waiting.pop()

    def _fits(self, entry: Entry) -> bool:
        """Return whether a request may join those that are admitted."""
        limits, others = self._limits, self._admitted.values()
        count = len(others) + 1
        if count == 1:
            return True
        if entry.alone or next(iter(others)).alone:
            return False
        if entry.adapters:
            adapters = limits.pinned.union(entry.adapters, *(other.adapters for other in others))
            if len(adapters) > limits.adapters:
                return False
        slots = limits.max_batch_size
        if count > slots and not self._shares.gets_spare(entry.tenant, slots, limits.spare):
            return False
        if limits.fits is None:
            return True
        # Requests of a lower priority will be preempted for it.
        staying = [other.id for other in others if other.priority >= entry.priority]
        return not staying or limits.fits([*staying, entry.id])

    def _preempt(self) -> None:
        """Queue an admitted request again. Within a priority, the largest tenant loses one."""
        held = self._shares.held
        entry = max(self._admitted.values(), key=lambda e: (-e.priority, held[e.tenant], e.id))
        del self._admitted[entry.id]
        self._shares.release(entry.tenant)
        self._waiting.add(entry.id, entry, entry.priority, entry.tenant, front=True)
        self._on_preempt(entry.id)

    def _single_calls(self) -> list[int]:
        """Return the next batch if it is plain without ranking the requests, and otherwise nothing.

        That is so for function calls of one step. Ranking adds about 5% to a no-op request."""
        entries = self._admitted.values()
        oldest = next(iter(entries))
        need = oldest.need
        if self._has_priorities or oldest.has_stepped or need is None or need.steps_left:
            return []
        if need.key is None:
            return [oldest.id]
        alike = [entry.id for entry in entries if entry.need is need and not entry.has_stepped]
        rows_fit = len(alike) * need.rows <= self._limits.rows_per_step
        return alike if rows_fit and len(entries) == len(alike) <= self._memory_limit else []

    def _pick_batch(self) -> list[int]:
        """Pick the request that ranks first, and fill its step with requests of the same key."""
        # Requests rank by priority, then by steps left, then by how long they have waited. One that
        # is overdue ranks as if it had the fewest steps left.
        overdue = self._steps - PATIENCE
        ranks = [
            (
                -entry.priority,
                -1 if entry.last_step <= overdue else entry.need.steps_left,
                entry.last_step,
                id,
                entry.need,
            )
            for id, entry in self._admitted.items()
            if entry.need is not None
        ]
        if not ranks:
            return []
        if self._yielding:
            ranks = [rank for rank in ranks if not rank[4].yields] or ranks
        best = min(ranks)
        outranks_others = self._has_priorities and max(ranks)[0] != best[0]
        self._outranked_steps = self._outranked_steps + 1 if outranks_others else 0
        if self._outranked_steps > PATIENCE:  # The request that has waited longest gets a turn.
            best, self._outranked_steps = min(ranks, key=lambda rank: rank[2:]), 0
        first_id, first = best[3:]
        self._yielding = first.yields
        batch, rows = [first_id], first.rows
        for _, _, _, id, need in sorted(ranks) if first.key is not None else ():
            fits = rows + need.rows <= self._limits.rows_per_step
            fits &= len(batch) + 1 <= self._memory_limit
            if fits and id != first_id and need.key == first.key:
                batch.append(id)
                rows += need.rows
        return batch
