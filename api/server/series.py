"""Counters and histograms that one event loop updates, and that Prometheus reads.

prometheus_client's own take a lock for each update, and try a histogram's buckets one by one. A
request makes about eight updates, which then cost as much as its way through a stage."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString


class Counters(defaultdict[tuple[Any, ...], float]):
    """A family of counters, by the values of their labels."""

    def __init__(self, name: str, meaning: str, *labels: str) -> None:
        super().__init__(float)
        self._new = partial(CounterMetricFamily, f"omnistage_{name}", meaning, labels=labels)

    def family(self) -> Metric:
        family = self._new()
        for labels, value in self.items():
            family.add_metric([*map(str, labels)], value)
        return family


class Histogram:
    """Counts the values up to each bound, and those above the last."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self._bounds, value)] += 1
        self.total += value


class Histograms(defaultdict[str, Histogram]):
    """A family of histograms, by the value of their one label."""

    def __init__(self, name: str, meaning: str, label: str, bounds: Sequence[float]) -> None:
        super().__init__(partial(Histogram, bounds))
        self._new = partial(HistogramMetricFamily, f"omnistage_{name}", meaning, labels=[label])
        self._bounds = [*map(floatToGoString, bounds), "+Inf"]

    def family(self) -> Metric:
        family = self._new()
        for label, each in self.items():
            buckets = zip(self._bounds, accumulate(each.counts), strict=True)
            family.add_metric([label], [*buckets], each.total)
        return family
