"""The queue in which requests wait: for admission, for a replica, and for a batch slot.

A tenant is a client of the server. Without a server, every request has the tenant None."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")
Tenant = str | None
PATIENCE = 16  # After this many pops, the oldest item goes first, whatever its priority.


def spare_slots(limit: int) -> int:
    """Return how many slots beyond `limit` are kept for tenants that would be shut out."""
    return max(1, limit // 4) if limit > 1 else 0


class TenantShares:
    """Counts the slots that each tenant holds."""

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
        """Return whether a tenant may take one of `spare` slots once `limit` are taken.

        The tenant must stay within an equal share of `limit`. It must also hold fewer slots than
        are still spare, so that a second large tenant leaves some for a third."""
        if (held := self.held.get(tenant, 0)) == self.total:
            return False  # No other tenant holds a slot.
        spare = spare_slots(limit) if spare is None else spare
        tenants = len(self.held) + (held == 0)
        within_share = (held + 1) * tenants <= limit
        return within_share and held < min(spare, limit + spare - self.total)


class FairQueue(Generic[T]):
    """A priority queue that is fair to tenants. The highest priority goes first.

    Within a priority, the tenant that holds the fewest of `shares` goes first, and a tenant's own
    items keep their order. So that no priority starves, the oldest item goes after every PATIENCE
    pops. An item's id must rise with its arrival."""

    def __init__(self, shares: TenantShares | None = None) -> None:
        self._held = (shares or TenantShares()).held
        self._by_priority: dict[int, OrderedDict[Tenant, OrderedDict[int, T]]] = {}
        self._passed = 0  # The pops in a row that have kept a lower priority waiting.
        self.size = 0  # The same as `len`, but cheaper to read on a request's path.

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[T]:
        """Yield the items, those of a higher priority first."""
        for priority in sorted(self._by_priority, reverse=True):
            for queue in self._by_priority[priority].values():
                yield from queue.values()

    def add(
        self, id: int, item: T, priority: int, tenant: Tenant = None, *, front: bool = False
    ) -> None:
        """Queue an item behind its tenant's others, or with `front`, first in its priority."""
        if (tenants := self._by_priority.get(priority)) is None:
            tenants = self._by_priority[priority] = OrderedDict()
        if (queue := tenants.get(tenant)) is None:
            queue = tenants[tenant] = OrderedDict()
        self.size += id not in queue
        queue[id] = item
        if front:
            queue.move_to_end(id, last=False)
            tenants.move_to_end(tenant, last=False)

    def discard(self, id: int, priority: int, tenant: Tenant = None) -> None:
        """Remove an item if it is queued. `priority` and `tenant` must be those given to `add`."""
        tenants = self._by_priority.get(priority)
        if tenants and (queue := tenants.get(tenant)) and id in queue:
            del queue[id]
            self.size -= 1
            if not queue:
                self._drop(priority, tenant)

    def first(self) -> T:
        """Return the item that `pop` would remove."""
        priority, tenant = self._next_source()
        return next(iter(self._by_priority[priority][tenant].values()))

    def pop(self) -> T:
        priority, tenant = self._next_source()
        self._passed = (self._passed + 1) % (PATIENCE + 1) if len(self._by_priority) > 1 else 0
        tenants = self._by_priority[priority]
        _, item = tenants[tenant].popitem(False)
        self.size -= 1
        if tenants[tenant]:
            tenants.move_to_end(tenant)  # Tenants that hold equally many slots take turns.
        else:
            self._drop(priority, tenant)
        return item

    def pop_all(self) -> Iterable[T]:
        """Remove all items, and return them in the order of `pop`."""
        levels = self._by_priority
        if len(levels) != 1 or len(next(iter(levels.values()))) != 1:
            return [self.pop() for _ in range(self.size)]
        self.size = self._passed = 0
        _, tenants = levels.popitem()
        return tenants.popitem()[1].values()

    def _drop(self, priority: int, tenant: Tenant) -> None:
        """Delete a tenant's empty queue, and its priority if that has no other tenant."""
        del self._by_priority[priority][tenant]
        if not self._by_priority[priority]:
            del self._by_priority[priority]

    def _next_source(self) -> tuple[int, Tenant]:
        """Return the priority and the tenant whose turn it is."""
        levels = self._by_priority
        priority = max(levels) if self._passed < PATIENCE else min(levels, key=self._first_id)
        for tenant in (tenants := levels[priority]):
            # This ends the search early: few tenants hold a slot, however many wait.
            if tenant not in self._held or len(tenants) == 1:
                return priority, tenant
        return priority, min(tenants, key=self._held.__getitem__)

    def _first_id(self, priority: int) -> int:
        """Return the id of a priority's first item, as a measure of its age."""
        return next(iter(next(iter(self._by_priority[priority].values()))))
