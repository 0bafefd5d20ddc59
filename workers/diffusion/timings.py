"""Where one request's time went, and what work it was spared."""

import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch


class Timings:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._seconds = dict.fromkeys(("text_encoder", "denoiser", "decoder"), 0.0)
        self._queued: deque[tuple[str, torch.Event, torch.Event]] = deque()

    def add(self, part: str, seconds: float) -> None:
        self._seconds[part] = self._seconds.get(part, 0) + seconds

    def add_later(self, part: str, start: torch.Event, end: torch.Event) -> None:
        self._queued.append((part, start, end))
        self._collect(wait=False)

    def seconds(self) -> dict[str, float]:
        self._collect(wait=True)
        return self._seconds

    def _collect(self, *, wait: bool) -> None:
        while self._queued and (wait or self._queued[0][2].query()):
            part, start, end = self._queued.popleft()
            end.synchronize()
            self.add(part, start.elapsed_time(end) / 1000)


@contextmanager
def timing(part: str, device: torch.device, ledgers: Iterable[Timings]) -> Iterator[None]:
    """A GPU is timed by events in its queue, so that nothing waits for it."""
    if device.type in ("cuda", "xpu"):
        start, end = (torch.Event(device, enable_timing=True) for _ in range(2))
        start.record()
        yield
        end.record()
        for ledger in ledgers:
            ledger.add_later(part, start, end)
    else:
        began = time.perf_counter()
        yield
        seconds = time.perf_counter() - began
        for ledger in ledgers:
            ledger.add(part, seconds)
