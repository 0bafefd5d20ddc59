"""Picks the replica for a request."""

from .replica import Replica
from .visit import Visit


def cheapest(visit: Visit, replicas: list[Replica], batch: int, spare: bool) -> Replica | None:
    """The least loaded of those with room. The requests whose steps it could share count half.
    With `spare`, its tenant is owed a place beyond the usual limit."""
    roomy = [replica for replica in replicas if _has_room(visit, replica, batch, spare)]
    if len(roomy) < 2:
        return roomy[0] if roomy else None

    def cost(replica: Replica) -> tuple[float, int]:
        alike = 0
        merges = replica.ready is not None and replica.ready.mode in ("merged", "batched")
        if merges and replica.load < batch:
            alike = sum(other.hint == visit.hint for other in replica.visits.values())
        return replica.load - alike / 2, -alike

    return min(roomy, key=cost)


def _has_room(visit: Visit, replica: Replica, batch: int, spare: bool) -> bool:
    """Two batches: so many that a replica never waits for work, and so few that the rest can go
    elsewhere. A third is for requests that will pass some of those."""
    if replica.load < 2 * batch:
        return True
    return replica.load < 3 * batch and (spare or visit.priority > replica.lowest_priority())


def for_suspect(visit: Visit, replicas: list[Replica]) -> Replica:
    """If it has only ever died on one replica, that one may be at fault, so another is tried."""
    return min(replicas, key=lambda replica: (set(visit.victims) == {replica}, replica.load))
