"""Finds the requests whose unread streams block other requests."""

import time

from ...transport.errors import DeadlineExceeded
from .pool import StagePool
from .stage_request import RequestOwner


def stalled(stage: str, limit: float) -> DeadlineExceeded:
    message = (
        f"stage {stage!r}: its stream was not read for the stall_timeout of {limit:g} s, "
        "while other requests waited"
    )
    return DeadlineExceeded(message, stage=stage)


def is_blocked_by(pool: StagePool, owner: RequestOwner) -> bool:
    """Return whether other requests wait at a stage for a slot or backlog that `owner` holds."""
    others_queued = any(each.owner is not owner for each in pool.queued())
    if others_queued and pool.backlog.full and owner in pool.backlog.holders:
        return True
    slots = pool.options.max_batch_size
    for replica in pool.replicas:
        held = sorted(
            replica.requests.values(), key=lambda r: (not r.window_is_full, not r.has_started)
        )
        in_batch = (each for index, each in enumerate(held) if each.has_started or index < slots)
        if any(each.owner is owner for each in in_batch):
            # A replica may have fewer slots than max_batch_size, which shows as silence.
            silent = time.monotonic() - replica.active_at >= pool.options.stall_timeout
            waiting = (each for each in held[0 if silent else slots :] if not pool.is_paused(each))
            if others_queued or any(each.owner is not owner for each in waiting):
                return True
    return False
