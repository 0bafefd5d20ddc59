"""Picks the replica for a request."""

from ..replicas.replica import Replica
from .stage_request import StageRequest


def cheapest(
    visit: StageRequest, replicas: list[Replica], batch: int, *, spare: bool, ranked: bool
) -> Replica | None:
    """Return the least loaded replica with room. Requests that could share its steps count half.

    A replica holds two batches: enough that it never waits for work, and few enough that the rest
    can go elsewhere. A third is for requests that will pass some of those, because their tenant
    is owed a `spare` place or, if requests are `ranked`, because their priority is higher."""
    roomy = [
        replica
        for replica in replicas
        if replica.load < 2 * batch
        or (
            replica.load < 3 * batch
            and (spare or (ranked and visit.priority > replica.lowest_priority()))
        )
    ]
    if len(roomy) < 2:
        return roomy[0] if roomy else None

    def cost(replica: Replica) -> tuple[float, int]:
        alike = 0
        merges = replica.ready is not None and replica.ready.mode in ("merged", "batched")
        if merges and replica.load < batch:
            alike = sum(other.hint == visit.hint for other in replica.requests.values())
        return replica.load - alike / 2, -alike

    return min(roomy, key=cost)


def for_suspect(visit: StageRequest, replicas: list[Replica]) -> Replica:
    """If it has only ever died on one replica, that one may be at fault, so another is tried."""
    return min(replicas, key=lambda replica: (set(visit.victims) == {replica}, replica.load))
