"""The queue at the pipeline's entrance, at a stage and in a replica, and how tenants share the
places behind it."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")
Tenant = str | None
PATIENCE = 16  # turns that a request lets others take before it goes first


def spare_slots(limit: int) -> int:
    """Return how many places beyond `limit` are kept for tenants that would be shut out."""
    return max(1, limit // 4) if limit > 1 else 0


class TenantShares:
    """Counts the places that each tenant holds."""

    def __init__(self) -> None:
        self.held: dict[Tenant, int] = {}
        self.total = 0

    def take(self, tenant: Tenant) -> None:
        self.held[tenant] = self.held.get(tenant, 0) + 1
        self.total += 1

    def release(self, tenant: Tenant) -> None:
        self.total -= 1
        if count := self.held[tenant] - 1:
            self.held[tenant] = count
        else:
            del self.held[tenant]

    def gets_spare(self, tenant: Tenant, limit: int, spare: int | None = None) -> bool:
        """Return whether a tenant may take one of `spare` places once `limit` are taken.

        The tenant must stay within an equal share of `limit`. It must also hold fewer places than
        are still spare, so that a second large tenant leaves some for a third."""
        if (held := self.held.get(tenant, 0)) == self.total:
            return False  # it has no rival
        spare = spare_slots(limit) if spare is None else spare
        tenants = len(self.held) + (held == 0)
        within_share = (held + 1) * tenants <= limit
        return within_share and held < min(spare, limit + spare - self.total)


class FairQueue(Generic[T]):
    """A queue. The highest priority goes first. Within a priority, the tenant that holds the
    fewest of `shares` goes first, and a tenant's own items keep their order. So that no priority
    starves, the oldest item goes after every PATIENCE turns. Ids rise with arrival."""

    def __init__(self, shares: TenantShares | None = None) -> None:
        self._held = (shares or TenantShares()).held
        self._ranks: dict[int, OrderedDict[Tenant, OrderedDict[int, T]]] = {}
        self._passed = 0
        self.size = 0  # to read on a request's path, where `len` costs a call

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[T]:
        """Yield the items, those of a higher priority first."""
        for priority in sorted(self._ranks, reverse=True):
            for queue in self._ranks[priority].values():
                yield from queue.values()

    def add(
        self, id: int, item: T, priority: int, tenant: Tenant = None, *, front: bool = False
    ) -> None:
        if (rank := self._ranks.get(priority)) is None:
            rank = self._ranks[priority] = OrderedDict()
        if (queue := rank.get(tenant)) is None:
            queue = rank[tenant] = OrderedDict()
        self.size += id not in queue
        queue[id] = item
        if front:
            queue.move_to_end(id, last=False)
            rank.move_to_end(tenant, last=False)

    def discard(self, id: int, priority: int, tenant: Tenant = None) -> None:
        rank = self._ranks.get(priority)
        if rank and (queue := rank.get(tenant)) and id in queue:
            del queue[id]
            self.size -= 1
            if not queue:
                self._drop(priority, tenant)

    def first(self) -> T:
        priority, tenant = self._turn()
        return next(iter(self._ranks[priority][tenant].values()))

    def pop(self) -> T:
        priority, tenant = self._turn()
        self._passed = (self._passed + 1) % (PATIENCE + 1) if len(self._ranks) > 1 else 0
        rank = self._ranks[priority]
        _, item = rank[tenant].popitem(False)
        self.size -= 1
        if rank[tenant]:
            rank.move_to_end(tenant)  # tenants that hold equally many take turns
        else:
            self._drop(priority, tenant)
        return item

    def pop_all(self) -> Iterable[T]:
        """Remove all items, and return them in the order of `pop`."""
        if len(self._ranks) != 1 or len(next(iter(self._ranks.values()))) != 1:
            return [self.pop() for _ in range(self.size)]
        self.size = self._passed = 0
        return self._ranks.popitem()[1].popitem()[1].values()

    def _drop(self, priority: int, tenant: Tenant) -> None:
        del self._ranks[priority][tenant]
        if not self._ranks[priority]:
            del self._ranks[priority]

    def _turn(self) -> tuple[int, Tenant]:
        ranks = self._ranks
        priority = max(ranks) if self._passed < PATIENCE else min(ranks, key=self._first_id)
        for tenant in (rank := ranks[priority]):
            # This ends the search early: few tenants hold a place, however many wait.
            if tenant not in self._held or len(rank) == 1:
                return priority, tenant
        return priority, min(rank, key=self._held.__getitem__)

    def _first_id(self, priority: int) -> int:
        return next(iter(next(iter(self._ranks[priority].values()))))
