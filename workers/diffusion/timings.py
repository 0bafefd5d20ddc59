"""Measures the time that a request spends in each of the pipeline's models."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch


class Timings:
    """One request's seconds in each kind of model, and its counts of cache hits and misses."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.measured = defaultdict(float, text_encoder=0.0, denoiser=0.0, decoder=0.0)
        # The start and end events of forwards that the device may not have finished yet.
        self.queued: deque[tuple[str, torch.Event, torch.Event, int]] = deque()

    def seconds(self, *, wait: bool = True) -> dict[str, float]:
        """Return the totals. Without `wait`, leave out what the device has not finished."""
        while self.queued and (wait or self.queued[0][2].query()):
            part, start, end, sign = self.queued.popleft()
            end.synchronize()
            self.measured[part] += sign * start.elapsed_time(end) / 1000
        return dict(self.measured)


@contextmanager
def timing(
    part: str, device: torch.device, requests: Iterable[Timings], sign: int = 1
) -> Iterator[None]:
    """Add the block's time to each request, or subtract it with a `sign` of -1.

    A GPU is timed by events, so nothing waits for it."""
    if device.type in ("cuda", "xpu"):
        start, end = (torch.Event(device, enable_timing=True) for _ in range(2))
        start.record()
        yield
        end.record()
        for timings in requests:
            timings.queued.append((part, start, end, sign))
            timings.seconds(wait=False)  # Keeps the queue short.
    else:
        began = time.perf_counter()
        yield
        seconds = time.perf_counter() - began
        for timings in requests:
            timings.measured[part] += sign * seconds
