"""Picks the replica for a stage request."""

from ..replicas.replica import Replica
from .stage_request import StageRequest


def least_loaded(
    request: StageRequest, replicas: list[Replica], batch: int, *, spare: bool, ranked: bool
) -> Replica | None:
    """Return the least loaded replica with room. Requests that could share its steps count half.

    A replica holds two batches: enough that it never waits for work, and few enough that the rest
    can go elsewhere. A third is for requests that will overtake some of those, because their tenant
    is owed a `spare` slot or, if requests are `ranked`, because their priority is higher.

    A session's turn goes to the replica that has its prefix, unless it would wait there."""

    def has_room(replica: Replica) -> bool:
        if replica.load < 2 * batch or replica.load >= 3 * batch:
            return replica.load < 2 * batch
        return spare or (ranked and request.priority > replica.lowest_priority())

    def cost(replica: Replica) -> tuple[float, int]:
        alike = 0
        merges = replica.ready is not None and replica.ready.mode in ("merged", "batched")
        if merges and replica.load < batch:
            alike = sum(each.batch_hint == request.batch_hint for each in replica.requests.values())
        return replica.load - alike / 2, -alike

    wanted = request.owner.affinity.get(request.stage)
    for replica in replicas if wanted is not None else ():
        if replica.index == wanted and replica.load < batch:
            return replica
    candidates = list(filter(has_room, replicas))
    return min(candidates, key=cost) if len(candidates) > 1 else next(iter(candidates), None)


def for_suspect(request: StageRequest, replicas: list[Replica]) -> Replica:
    """Return the replica on which a request that may have caused deaths is to run alone.

    If all those deaths were one replica's, that replica may be at fault, so another is tried."""
    return min(replicas, key=lambda replica: (set(request.died_on) == {replica}, replica.load))
