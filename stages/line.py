"""The waiting line at every door: the pipeline's, a stage's and a replica's."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Generic, TypeVar

T = TypeVar("T")
PATIENCE = 16  # turns that a request lets others take before it goes first


class Line(Generic[T]):
    """The highest priority goes first, and equals in order. So that none starves, the oldest goes
    after every PATIENCE turns. Ids rise with arrival."""

    def __init__(self) -> None:
        self._ranks: dict[int, OrderedDict[int, T]] = {}
        self._passed = 0
        self.size = 0  # to read on a request's path, where `len` costs a call

    def __len__(self) -> int:
        return self.size

    def add(self, id: int, item: T, priority: int, *, front: bool = False) -> None:
        if (rank := self._ranks.get(priority)) is None:
            rank = self._ranks[priority] = OrderedDict()
        self.size += id not in rank
        rank[id] = item
        if front:
            rank.move_to_end(id, last=False)

    def discard(self, id: int, priority: int) -> None:
        if (rank := self._ranks.get(priority)) is not None and id in rank:
            del rank[id]
            self.size -= 1
            if not rank:
                del self._ranks[priority]

    def first(self) -> T:
        return next(iter(self._ranks[self._turn()].values()))

    def pop(self) -> T:
        priority = self._turn()
        self._passed = (self._passed + 1) % (PATIENCE + 1) if len(self._ranks) > 1 else 0
        rank = self._ranks[priority]
        _, item = rank.popitem(False)
        self.size -= 1
        if not rank:
            del self._ranks[priority]
        return item

    def pop_all(self) -> Iterable[T]:
        """In the order of `pop`."""
        if len(self._ranks) != 1:
            return [self.pop() for _ in range(self.size)]
        self.size = self._passed = 0
        return self._ranks.popitem()[1].values()

    def _turn(self) -> int:
        if self._passed < PATIENCE:
            return max(self._ranks)
        return min(self._ranks, key=lambda priority: next(iter(self._ranks[priority])))
