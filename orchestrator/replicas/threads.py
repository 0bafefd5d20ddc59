"""Divides the CPU's threads among the replicas that have work, so a lone request gets them all."""

import functools
import os
import sys
from collections.abc import Callable

from ...stages.cpus import shares, usable_cpus
from ...stages.options.common import ModelOptions, StageOptions

SetThreads = Callable[[int], None]


class ThreadShares:
    """The shares of all local replicas of one pool group. Each replica is given as its setter."""

    def __init__(self) -> None:
        self._stages: list[StageOptions] = []
        self._total = self.while_loading = 1
        self._busy: list[SetThreads] = []
        self._taken = 0  # The threads of busy replicas that have a fixed count.

    def add(self, options: StageOptions) -> None:
        """Count a stage, before any has started."""
        self._stages.append(options)
        self._total = usable_cpus()
        if all(each.inline for each in self._stages) and "OMP_NUM_THREADS" not in os.environ:
            self._total = min(self._total, _callers_threads() or self._total)
        here = (each for each in self._stages if not each.run_site.remote)
        models = sum(each.replicas for each in here if isinstance(each, ModelOptions))
        self.while_loading = max(1, self._total // max(1, models))

    def set_busy(self, replica: SetThreads, busy: bool, fixed: int = 0) -> None:
        """Divide the threads again. A replica keeps its `fixed` count; others share the rest."""
        if fixed:
            self._taken += fixed if busy else -fixed
        else:
            (self._busy.append if busy else self._busy.remove)(replica)
        counts = shares(max(1, self._total - self._taken), len(self._busy))
        for set_threads, count in zip(self._busy, counts, strict=True):
            set_threads(count)


@functools.cache  # Inline stages change the count, so only the first reading is the caller's.
def _callers_threads() -> int | None:
    """Return torch's thread count in the user's process.

    Inline stages keep within it, because sums round differently on more threads."""
    torch = sys.modules.get("torch")
    return int(torch.get_num_threads()) if torch else None
