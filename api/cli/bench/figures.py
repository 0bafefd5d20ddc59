"""Computes a load test's figures from the samples of its requests.

The fields of `Figures` and of the structs in it are the keys of the `--json` file.
"""

import math
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from ...orchestrator.observe.load import StageLoad

OVERLOADED, INVALID, UNREACHABLE = "overloaded", "invalid_request", "unreachable"


class Node(Struct, frozen=True):
    """A stage and its incoming edges."""

    name: str
    after: list[str]  # the stages that it reads from
    each: bool = False


class Times(Struct, frozen=True):
    """One request's times in one stage. The first three count from when it was accepted."""

    began_s: float
    ended_s: float
    first_s: float | None
    queue_s: float
    run_s: float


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
    failure: Failure | None = None

    def on_output(self) -> None:
        """Note that a part of the answer has arrived."""
        self.first = self.first or time.perf_counter()

    def on_text(self, stage: str) -> None:
        """Count a text delta as one token, in case the stage reports no usage."""
        self.on_output()
        self.tokens[stage] = self.tokens.get(stage, 0) + 1

    def on_stage_done(self, stage: str, output: Any) -> None:
        """Take the stage's token count from its output, or from its list of outputs."""
        outputs = output if isinstance(output, list) else [output]
        usages: list[Any] = [getattr(each, "usage", None) for each in outputs]
        if all(usages):
            self.tokens[stage] = sum(usage.completion_tokens for usage in usages)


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


class StageFigures(Struct, frozen=True):
    """The figures of one stage."""

    finished: int
    queue: Seconds | None
    run: Seconds | None
    first_token: Seconds | None
    tokens_per_s: float | None
    replicas: int | None
    mean_batch: float | None
    utilisation: float | None  # the share of its replicas' time that went on steps
    backlog: float  # the share of the run in which some request waited in its queue
    share: float  # of the requests' time, counted from when the stages before it had ended
    readers: list[str]  # the stages that read from it while it ran


class Failures(Struct, frozen=True):
    """The number of failures of one kind, with the first one's message."""

    count: int
    example: str


class Figures(Struct, frozen=True):
    """The figures of a load test. Rates and percentiles count only the requests that finished."""

    seconds: float
    finished: int
    overloaded: int
    failed: dict[str, Failures]
    requests_per_s: float
    tokens_per_s: float | None
    latency: Seconds | None
    first_token: Seconds | None
    entrance: Seconds | None  # the wait for admission to the graph
    entrance_backlog: float  # the share of the run in which some request waited for admission
    outside_share: float  # of the requests' time, after they were sent and outside the pipeline
    lateness: Seconds | None  # from due to sent
    generator_cpu: float
    generator_stalled: float
    stages: dict[str, StageFigures]


def figures(run: Run, nodes: Sequence[Node]) -> Figures:
    good = [each for each in run.samples if each.failure is None]
    failures = [each.failure for each in run.samples if each.failure]
    kinds = Counter(failure.kind for failure in failures)
    overloaded = kinds.pop(OVERLOADED, 0)
    examples = {failure.kind: failure.message for failure in reversed(failures)}
    total_s = sum(each.ended - each.due for each in good) or math.inf
    inside_s = sum(max((t.ended_s for t in each.stages.values()), default=0) for each in good)
    return Figures(
        seconds=run.seconds,
        finished=len(good),
        overloaded=overloaded,
        failed={kind: Failures(count, examples[kind]) for kind, count in kinds.most_common()},
        requests_per_s=len(good) / run.seconds,
        tokens_per_s=sum(sum(each.tokens.values()) for each in good) / run.seconds or None,
        latency=_seconds(each.ended - each.due for each in good),
        first_token=_seconds(each.first - each.due for each in good if each.first is not None),
        entrance=_seconds(map(_admission_s, good)),
        entrance_backlog=_covered((each.sent, _admission_s(each)) for each in good) / run.seconds,
        outside_share=max(0, sum(each.ended - each.sent for each in good) - inside_s) / total_s,
        lateness=_seconds(each.sent - each.due for each in run.samples),
        generator_cpu=run.cpu_s / run.seconds,
        generator_stalled=run.stalled_s / run.seconds,
        stages={node.name: _stage(node, nodes, run, total_s) for node in nodes},
    )


def _stage(node: Node, nodes: Sequence[Node], run: Run, total_s: float) -> StageFigures:
    """Compute one stage's figures. `total_s` is the summed latency of the finished requests."""
    name, good = node.name, [each for each in run.samples if each.failure is None]
    requests = [(each, each.stages[name]) for each in good if name in each.stages]
    own_s, queues, waits = 0.0, [], []
    for each, times in requests:
        # A stream's consumer is not charged for its producer's time.
        ends = (each.stages[source].ended_s for source in node.after if source in each.stages)
        own_s += max(0, times.ended_s - max([times.began_s, *ends]))
        stay_s = times.ended_s - times.began_s
        if node.each:  # its queue_s and run_s are sums over the items, and can exceed the stay
            queues.append(times.queue_s)
            wait_s = min(times.queue_s, stay_s)
        else:
            # queue_s misses the wait in the socket, for the end of a step that was under way.
            queues.append(max(0, stay_s - times.run_s))
            # A root stage's queue_s includes the wait for admission, which any stage can cause.
            wait_s = times.queue_s if node.after else times.queue_s - times.began_s
        waits.append((each.sent + times.began_s, wait_s))
    readers = [
        reader
        for reader in (other.name for other in nodes if name in other.after)
        if any(reader in s.stages and s.stages[reader].began_s < t.ended_s for s, t in requests)
    ]
    replicas = mean_batch = utilisation = None
    if after := run.after.get(name):
        before, replicas = run.before[name], after.replicas.count("ready")
        if steps := after.steps - before.steps:
            mean_batch = (after.stepped - before.stepped) / steps
        utilisation = min(1, (after.busy_s - before.busy_s) / run.seconds / (replicas or 1))
    return StageFigures(
        finished=len(requests),
        queue=_seconds(queues),
        run=_seconds(t.run_s for _, t in requests),
        first_token=_seconds(t.first_s - t.began_s for _, t in requests if t.first_s is not None),
        tokens_per_s=sum(each.tokens.get(name, 0) for each in good) / run.seconds or None,
        replicas=replicas,
        mean_batch=mean_batch,
        utilisation=utilisation,
        backlog=_covered(waits) / run.seconds,
        share=own_s / total_s,
        readers=readers,
    )


def _admission_s(sample: Sample) -> float:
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
