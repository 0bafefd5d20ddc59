"""Measures where a larger batch stops paying, for this model on this device."""

import logging
import math
import time
from contextlib import suppress
from pathlib import Path

import torch

from ....stages.types.diffusion import DiffusionOptions
from ...ranks.process_group import agreed
from ...runtime.device.memory import free_cached_memory, is_out_of_memory
from ..merge import Call
from .saved_costs import Costs, SavedCosts

log = logging.getLogger(__name__)

SLOWEST_STEP_S = 0.5  # Beyond this, more rows only delay new requests and aborts.
_ROUNDS = 4
_LONGEST_WAIT = 0.05  # The share of a forward that a thread may wait on an idle machine.


def measure_rows(
    call: Call, device: torch.device, options: DiffusionOptions, least_gain: float = 1
) -> int:
    """Return the fewest rows of this call's size whose cost per row is close to the lowest.

    Returns one request's rows unless that cost is `least_gain` times below a lone request's."""
    close = 1.05 if device.type == "cpu" else 1.01  # About what the timings can tell apart.
    saved, part = SavedCosts(options, device, call), call.model.part
    if not (costs := saved.read()):
        try:
            if _measure(costs, call, device, most_requests=options.max_batch_size, close=close):
                saved.write(costs)
            else:
                log.info("%s was timed on a busy machine; the next start times it again", part)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            free_cached_memory()  # Nothing is saved, as the next start may have more memory.
    each = ", ".join(f"{1000 * cost:.3g} among {count}" for count, cost in costs.items())
    log.info("%s, ms a request: %s", part, each)
    enough = [count for count, cost in costs.items() if cost <= close * min(costs.values())]
    pays = bool(enough) and costs[1] >= least_gain * costs[min(enough)]
    return call.rows * (min(enough) if pays else 1)


def _measure(
    costs: Costs, call: Call, device: torch.device, *, most_requests: int, close: float
) -> bool:
    """Add the costs of 1, 2, 4… requests, until they are flat or a step would be too slow.

    Returns whether each size ran at least once while no other work held it up."""
    undisturbed = set()

    def measure(requests: int) -> None:
        for _ in range(2):  # A new shape's first forward also picks kernels and grows pools.
            before = _cpu_waits()
            seconds = _seconds(call, requests, device)
            waits = (wait - before.get(thread, 0) for thread, wait in _cpu_waits().items())
            if max(waits, default=0) <= _LONGEST_WAIT * seconds:
                undisturbed.add(requests)
            costs[requests] = min(costs.get(requests, math.inf), seconds / requests)
            if seconds > 4 * SLOWEST_STEP_S:
                break

    def measure_each_size() -> None:
        measure(requests := 1)
        while requests < most_requests:
            measure(requests := min(2 * requests, most_requests))
            flat = costs[requests] * close > costs.get(requests // 4, math.inf)
            if flat or 2 * requests * costs[requests] > SLOWEST_STEP_S:
                break

    measure_each_size()
    # The sizes take turns, so that a burst of other work, such as another stage loading, does
    # not spoil every measurement of one size, or keep the larger sizes from being tried.
    began = time.perf_counter()
    for _ in range(_ROUNDS):
        one_round = sum(requests * cost for requests, cost in costs.items())
        if agreed(time.perf_counter() - began) + one_round < 2 * SLOWEST_STEP_S:
            measure_each_size()
    return undisturbed == costs.keys()


def _seconds(call: Call, requests: int, device: torch.device) -> float:
    began = time.perf_counter()
    call.model.merged([call] * requests)
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return agreed(time.perf_counter() - began)


def _cpu_waits() -> dict[Path, float]:
    """Return the seconds that each thread has spent waiting for a core. Only Linux says."""
    waits = {}
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # The thread has ended.
            waits[path] = int(path.read_text().split()[1]) / 1e9
    return waits
