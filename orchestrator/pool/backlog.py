"""Bounds the memory that one stage's outputs take while their requests wait for other stages."""

from .stage_request import RequestOwner

MAX_BACKLOG_BYTES = 512 * 2**20
MIN_COUNTED_BYTES = 64 * 2**10  # `max_active` bounds smaller outputs well enough


class Backlog:
    """The bytes of one stage's outputs that each unfinished request holds.

    While the backlog is full, the stage starts no request that ranks behind one of the holders.
    The request that ranks first in the whole pipeline is therefore never held back, so two
    branches with full backlogs cannot wait for each other."""

    def __init__(self) -> None:
        self.holders: dict[RequestOwner, int] = {}
        self.full = False
        self._bytes = 0

    def add(self, request: RequestOwner, size: int, replicas: int) -> None:
        """Count `size` more bytes, or fewer if it is negative. However large the outputs are, there
        is room for one request at each of the pipeline's `replicas`, so that all can work."""
        if held := self.holders.pop(request, 0) + size:
            self.holders[request] = held
        self._bytes += size
        self.full = self._bytes > MAX_BACKLOG_BYTES and len(self.holders) > replicas

    def first_rank(self) -> tuple[int, int]:
        return min(map(rank, self.holders))


def rank(request: RequestOwner) -> tuple[int, int]:
    return -request.priority, request.number
