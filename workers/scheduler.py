"""Decides which requests share the next step. No I/O, no clock, no tensors."""

import math
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

PATIENCE = 16  # steps that a request lets others take before it goes first


class Need(NamedTuple):
    """A request's next step. Requests with equal keys can share it; None shares with nobody."""

    key: Hashable = None
    rows: int = 1
    steps_left: int = 0


@dataclass
class Limits:
    max_batch_size: int  # requests admitted at once
    rows_per_step: float = math.inf  # a request with more rows than this steps alone
    capacity: float = math.inf  # admitted requests, times the largest of their sizes


@dataclass(slots=True)
class _Entry:
    need: Need | None
    size: int
    last_step: int = 0


class Scheduler:
    """Admits in order of arrival. Of those admitted, the fewest steps left go first, and a request
    that can step does so within PATIENCE + max_batch_size steps."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._waiting: OrderedDict[int, _Entry] = OrderedDict()
        self._admitted: dict[int, _Entry] = {}
        self._steps = 0

    def add(self, id: int, need: Need | None, size: int = 0) -> None:
        self._waiting[id] = _Entry(need, size)

    def update(self, id: int, need: Need | None) -> None:
        """None: the request keeps its place, but cannot step until the next update."""
        self._admitted[id].need = need

    def remove(self, id: int) -> None:
        self._admitted.pop(id, None)
        self._waiting.pop(id, None)

    def next(self) -> list[int]:
        """The requests of the next step; none if nothing can step."""
        self._admit()
        due = self._steps - PATIENCE
        ready = [
            (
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
        *_, first, lead = min(ready)
        batch, rows = [first], lead.rows
        if lead.key is not None:
            for *_, id, need in sorted(ready)[1:]:
                if rows + need.rows <= self._limits.rows_per_step and need.key == lead.key:
                    batch.append(id)
                    rows += need.rows
        self._steps += 1
        for id in batch:
            self._admitted[id].last_step = self._steps
        return batch

    def _admit(self) -> None:
        admitted, limits = self._admitted, self._limits
        while self._waiting and len(admitted) < limits.max_batch_size:
            id, entry = next(iter(self._waiting.items()))
            if admitted and limits.capacity < math.inf:
                largest = max(entry.size, *(other.size for other in admitted.values()))
                if (len(admitted) + 1) * largest > limits.capacity:
                    return  # smaller ones behind it wait too, or it could starve
            entry.last_step = self._steps
            admitted[id] = self._waiting.pop(id)
