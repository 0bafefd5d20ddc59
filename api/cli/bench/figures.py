"""From the times of a run's requests to its figures. No I/O and no clock."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from msgspec import Struct

OVERLOADED, INVALID, UNREACHABLE = "overloaded", "invalid_request", "unreachable"


class Node(Struct, frozen=True):
    """A stage's place in the graph."""

    name: str
    after: list[str]  # the stages that it reads from
    each: bool = False


class Times(Struct, frozen=True):
    """One request in one stage. The first three count from when the request was accepted."""

    began_s: float
    ended_s: float
    first_s: float | None
    queue_s: float
    run_s: float


class Failure(Struct, frozen=True):
    kind: str  # the code that the server has for the error, or what went wrong on the way
    message: str


class Sample(Struct):
    """One request, on the clock of `time.perf_counter`."""

    due: float
    sent: float
    ended: float = 0
    first: float | None = None  # when its first text or chunk arrived
    stages: dict[str, Times] = {}
    tokens: dict[str, int] = {}
    failure: Failure | None = None


class Steps(Struct, frozen=True):
    """A stage's totals since it started."""

    steps: int
    stepped: int
    busy_s: float
    replicas: list[str]


class Run(Struct, frozen=True):
    samples: list[Sample]
    seconds: float
    cpu_s: float  # of the thread that sent the requests
    stalled_s: float  # by which that thread's timers were late
    before: dict[str, Steps]
    after: dict[str, Steps]  # empty if the server no longer answered


class Seconds(Struct, frozen=True):
    p50: float
    p90: float
    p99: float
    mean: float


class StageFigures(Struct, frozen=True):
    finished: int
    queue: Seconds | None
    run: Seconds | None
    first_token: Seconds | None
    tokens_per_s: float | None
    replicas: int | None
    mean_batch: float | None
    utilisation: float | None  # the share of its replicas' time that went on steps
    backlog: float  # the share of the run in which some request stood in its line
    share: float  # of the requests' time, counted from when the stages before it had ended
    readers: list[str]  # the stages that read from it while it ran


class Failures(Struct, frozen=True):
    count: int
    example: str


class Figures(Struct, frozen=True):
    seconds: float
    finished: int
    overloaded: int
    failed: dict[str, Failures]
    requests_per_s: float
    tokens_per_s: float | None
    latency: Seconds | None
    first_token: Seconds | None
    entrance: Seconds | None  # the wait to be let into the graph
    entrance_backlog: float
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
        entrance=_seconds(map(_entrance_s, good)),
        entrance_backlog=_covered((each.sent, _entrance_s(each)) for each in good) / run.seconds,
        outside_share=max(0, sum(each.ended - each.sent for each in good) - inside_s) / total_s,
        lateness=_seconds(each.sent - each.due for each in run.samples),
        generator_cpu=run.cpu_s / run.seconds,
        generator_stalled=run.stalled_s / run.seconds,
        stages={node.name: _stage(node, nodes, good, run, total_s) for node in nodes},
    )


def _stage(
    node: Node, nodes: Sequence[Node], good: list[Sample], run: Run, total_s: float
) -> StageFigures:
    name = node.name
    visits = [(each, each.stages[name]) for each in good if name in each.stages]
    own_s, queues, lines = 0.0, [], []
    for each, times in visits:
        # A stream's reader is not charged for its producer's time.
        ends = (each.stages[source].ended_s for source in node.after if source in each.stages)
        own_s += max(0, times.ended_s - max([times.began_s, *ends]))
        stay_s = times.ended_s - times.began_s
        if node.each:  # its queue_s and run_s are sums over the items, and can exceed the stay
            queues.append(times.queue_s)
            line_s = min(times.queue_s, stay_s)
        else:
            # queue_s misses the wait in the socket, for the end of a step that was under way.
            queues.append(max(0, stay_s - times.run_s))
            # A first stage's includes the wait at the entrance, which any stage can cause.
            line_s = times.queue_s if node.after else times.queue_s - times.began_s
        lines.append((each.sent + times.began_s, line_s))
    readers = [
        reader
        for reader in (other.name for other in nodes if name in other.after)
        if any(reader in s.stages and s.stages[reader].began_s < t.ended_s for s, t in visits)
    ]
    replicas = mean_batch = utilisation = None
    if after := run.after.get(name):
        before, replicas = run.before[name], after.replicas.count("ready")
        if steps := after.steps - before.steps:
            mean_batch = (after.stepped - before.stepped) / steps
        utilisation = min(1, (after.busy_s - before.busy_s) / run.seconds / (replicas or 1))
    return StageFigures(
        finished=len(visits),
        queue=_seconds(queues),
        run=_seconds(t.run_s for _, t in visits),
        first_token=_seconds(t.first_s - t.began_s for _, t in visits if t.first_s is not None),
        tokens_per_s=sum(each.tokens.get(name, 0) for each in good) / run.seconds or None,
        replicas=replicas,
        mean_batch=mean_batch,
        utilisation=utilisation,
        backlog=_covered(lines) / run.seconds,
        share=own_s / total_s,
        readers=readers,
    )


def _entrance_s(sample: Sample) -> float:
    return min((times.began_s for times in sample.stages.values()), default=0)


def _seconds(values: Iterable[float]) -> Seconds | None:
    """Nearest rank, so that each percentile is a time that some request had."""
    if not (listed := list(values)):
        return None
    p50, p90, p99 = np.percentile(listed, [50, 90, 99], method="inverted_cdf").tolist()
    return Seconds(p50, p90, p99, sum(listed) / len(listed))


def _covered(spans: Iterable[tuple[float, float]]) -> float:
    """The time that lies within any of these (start, length)."""
    total, reached = 0.0, -math.inf
    for start, length in sorted(spans):
        total += max(0, start + length - max(start, reached))
        reached = max(reached, start + length)
    return total
