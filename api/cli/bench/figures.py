"""Computes a load test's figures from the samples of its requests.

The attributes of `Figures` and of the objects in it are the keys of the `--json` file.
"""

import math
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from ...orchestrator.observe.load import StageLoad
from ...orchestrator.observe.timings import Timing

OVERLOADED, INVALID, UNREACHABLE = "overloaded", "invalid_request", "unreachable"


class Node(Struct, frozen=True):
    """A stage and its incoming edges."""

    name: str
    after: list[str]  # the stages that it reads from
    each: bool = False
    calls: list[str] = []


class Times(Timing):
    """One request's times in a stage that has ended."""

    ended_s: float = 0

    @property
    def in_calls_s(self) -> float:
        """The time in calls to the stage, without the pauses between them."""
        return min(self.queue_s + self.run_s, self.ended_s - self.began_s) if self.calls else 0


class Failure(Struct, frozen=True):
    """Why a request failed."""

    kind: str  # the server's error code, or `timeout`, `dropped` or `unreachable`
    message: str


class Sample(Struct):
    """What was measured of one request. The times are those of `time.perf_counter`."""

    due: float
    sent: float
    ended: float = 0
    first: float | None = None  # when its first text or chunk arrived
    stages: dict[str, Times] = {}
    tokens: dict[str, int] = {}
    with_usage: set[str] = set()  # the stages whose tokens come from their outputs
    failure: Failure | None = None

    def on_output(self) -> None:
        """Note that a part of the answer has arrived."""
        self.first = self.first or time.perf_counter()

    def on_text(self, stage: str) -> None:
        """Count a text delta as one token, in case the stage reports no usage."""
        self.on_output()
        if stage not in self.with_usage:
            self.tokens[stage] = self.tokens.get(stage, 0) + 1

    def on_stage_done(self, stage: str, output: Any) -> None:
        """Take the stage's token count from its output, its list of outputs, or a call's output."""
        outputs = output if isinstance(output, list) else [output]
        usages: list[Any] = [getattr(each, "usage", None) for each in outputs]
        if all(usages):
            earlier = self.tokens[stage] if stage in self.with_usage else 0
            self.tokens[stage] = earlier + sum(usage.completion_tokens for usage in usages)
            self.with_usage.add(stage)


class Run(Struct):
    """Everything that was measured during a load test."""

    samples: list[Sample] = []  # of the requests that have ended
    sent: int = 0
    seconds: float = 0
    cpu_s: float = 0  # of the thread that sent the requests
    stalled_s: float = 0  # the sum of the delays of that thread's timers
    before: dict[str, StageLoad] = {}
    after: dict[str, StageLoad] = {}  # empty if the server no longer answered


class Seconds(Struct, frozen=True):
    """The distribution of a duration."""

    p50: float
    p90: float
    p99: float
    mean: float


class Failures(Struct, frozen=True):
    """The number of failures of one kind, with the first one's message."""

    count: int
    example: str


class Figures:
    """The figures of a load test. Rates and percentiles count only the requests that finished."""

    def __init__(self, run: Run, nodes: Sequence[Node]) -> None:
        good = [each for each in run.samples if each.failure is None]
        failures = [each.failure for each in run.samples if each.failure]
        kinds = Counter(failure.kind for failure in failures)
        examples = {failure.kind: failure.message for failure in reversed(failures)}
        total_s = sum(each.ended - each.due for each in good) or math.inf
        inside_s = sum(max((t.ended_s for t in each.stages.values()), default=0) for each in good)

        self.seconds = run.seconds
        self.finished = len(good)
        self.overloaded = kinds.pop(OVERLOADED, 0)
        self.failed = {kind: Failures(count, examples[kind]) for kind, count in kinds.most_common()}
        self.requests_per_s = len(good) / run.seconds
        self.tokens_per_s = sum(sum(each.tokens.values()) for each in good) / run.seconds or None
        self.latency = _seconds(each.ended - each.due for each in good)
        self.first_token = _seconds(each.first - each.due for each in good if each.first)
        # The wait for admission, and the share of the run in which some request was waiting for it.
        self.entrance = _seconds(map(_admission_s, good))
        self.entrance_backlog = _covered((s.sent, _admission_s(s)) for s in good) / run.seconds
        # The share of the requests' time that was after they were sent, yet outside the pipeline.
        self.outside_share = max(0, sum(s.ended - s.sent for s in good) - inside_s) / total_s
        self.lateness = _seconds(each.sent - each.due for each in run.samples)
        self.generator_cpu = run.cpu_s / run.seconds
        self.generator_stalled = run.stalled_s / run.seconds
        self.stages = {node.name: StageFigures(node, nodes, run, total_s) for node in nodes}


class StageFigures:
    """The figures of one stage. `total_s` is the summed latency of the finished requests."""

    def __init__(self, node: Node, nodes: Sequence[Node], run: Run, total_s: float) -> None:
        name, good = node.name, [each for each in run.samples if each.failure is None]
        timed = [(each, each.stages[name]) for each in good if name in each.stages]
        own_s, queues, waits = 0.0, [], []
        for each, times in timed:
            # A stream's consumer is not charged for its producer's time.
            ends = (each.stages[source].ended_s for source in node.after if source in each.stages)
            own = times.in_calls_s or times.ended_s - max([times.began_s, *ends])
            # Nor is a function charged for its calls.
            called = (each.stages[callee] for callee in node.calls if callee in each.stages)
            own_s += max(0, own - sum(callee.in_calls_s for callee in called))
            stay_s = times.ended_s - times.began_s
            if node.each or times.calls:  # queue_s and run_s are sums, and can exceed the stay
                queues.append(times.queue_s)
                wait_s = min(times.queue_s, stay_s)
            else:
                # queue_s misses the wait in the socket, for the end of a step that was under way.
                queues.append(max(0, stay_s - times.run_s))
                # A root stage's queue_s includes the wait for admission, which any stage can cause.
                wait_s = times.queue_s if node.after else times.queue_s - times.began_s
            waits.append((each.sent + times.began_s, wait_s))

        self.finished = len(timed)
        self.queue = _seconds(queues)
        self.run = _seconds(t.run_s for _, t in timed)
        self.first_token = _seconds(t.first_s - t.began_s for _, t in timed if t.first_s)
        self.tokens_per_s = sum(each.tokens.get(name, 0) for each in good) / run.seconds or None
        self.replicas = self.mean_batch = self.utilisation = None
        if after := run.after.get(name):
            before, self.replicas = run.before[name], after.replicas.count("ready")
            if steps := after.steps - before.steps:
                self.mean_batch = (after.stepped - before.stepped) / steps
            busy_s = (after.busy_s - before.busy_s) / (self.replicas or 1)
            self.utilisation = min(1, busy_s / run.seconds)
        # The share of the run in which some request waited in the stage's queue.
        self.backlog = _covered(waits) / run.seconds
        # The stage's share of the requests' time, counted from when the stages before it had ended.
        self.share = own_s / total_s
        self.calls = node.calls
        # The stages that read from this one while it ran.
        self.readers = [
            reader
            for reader in (other.name for other in nodes if name in other.after)
            if any(reader in s.stages and s.stages[reader].began_s < t.ended_s for s, t in timed)
        ]


def _admission_s(sample: Sample) -> float:
    """Return how long the request waited before its first stage began."""
    return min((times.began_s for times in sample.stages.values()), default=0)


def _seconds(values: Iterable[float]) -> Seconds | None:
    """Take percentiles by nearest rank, so that each is a time that some request had."""
    if not (listed := list(values)):
        return None
    p50, p90, p99 = np.percentile(listed, [50, 90, 99], method="inverted_cdf").tolist()
    return Seconds(p50, p90, p99, sum(listed) / len(listed))


def _covered(spans: Iterable[tuple[float, float]]) -> float:
    """Return the time that lies within at least one of the spans, each a start and a length."""
    total, reached = 0.0, -math.inf
    for start, length in sorted(spans):
        total += max(0, start + length - max(start, reached))
        reached = max(reached, start + length)
    return total
