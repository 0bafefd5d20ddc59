"""Prometheus metrics. Gauges are read when they are scraped."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import GaugeMetricFamily

from ..orchestrator.observe.observer import Observer, Run
from ..orchestrator.results import Failure, Outcome, Result
from .response.answers import usage_in
from .store import Store

_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 2.5, 5)]
_SIZES = [2**power for power in range(10)]
_STATES = ("starting", "ready", "asleep", "draining", "restarting", "failed")


class Metrics:
    def __init__(self, omni: Observer, store: Store) -> None:
        self._omni = omni
        self._store = store
        registry = self.registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)

        # Each gives a cached function from labels to a series: finding one costs more than its use.
        def counter(name: str, meaning: str, labels: list[str]) -> Callable[..., Counter]:
            return cache(Counter(name, meaning, labels, "omnistage", registry=registry).labels)

        def timer(
            name: str, meaning: str, labels: list[str], buckets: Sequence[float] = _SECONDS
        ) -> Callable[..., Histogram]:
            made = Histogram(name, meaning, labels, "omnistage", registry=registry, buckets=buckets)
            return cache(made.labels)

        stage = ["stage"]
        self._responses = counter("http_responses", "By status", ["route", "status"])
        self._requests = counter("requests", "That ran, by how they ended", ["route", "outcome"])
        self._latency = timer("request_seconds", "From acceptance to the result", ["route"])
        self._first = timer("stage_time_to_first_token_seconds", "Since acceptance", stage)
        self._queue = timer("stage_queue_seconds", "A request's wait for its first step", stage)
        self._run = timer("stage_run_seconds", "From a request's first step to its last", stage)
        self._tokens = counter("stage_tokens", "Read and written", [*stage, "kind"])
        self._restarts = counter("stage_restarts", "After a replica's death", stage)
        sizes = timer("stage_batch_size", "The requests that share a step", stage, buckets=_SIZES)
        steps = timer("stage_step_seconds", "The length of a step", stage)
        for name, meter in omni.meters.items():
            meter.listeners.append(partial(_on_step, sizes(name), steps(name)))
            self._restarts(name)  # a series that begins at 1 would show no increase
        omni.on_failure(self._on_failure)

    def _on_failure(self, failure: Failure) -> None:
        if failure.restart_in is not None:
            self._restarts(failure.stage).inc()

    def on_response(self, route: str, status: int) -> None:
        self._responses(route, status).inc()

    def on_end(self, route: str, run: Run, outcome: Outcome) -> None:
        done = isinstance(outcome, Result)
        self._requests(route, "done" if done else type(outcome).__name__).inc()
        if done:
            self._latency(route).observe(run.seconds)
        for stage, timing in run.stats.items():
            if timing.first_s is not None:
                self._first(stage).observe(timing.first_s)
            if stage in run.outputs:
                self._queue(stage).observe(timing.queue_s)
                self._run(stage).observe(timing.run_s)
                for usage in usage_in(run.outputs[stage]):
                    self._tokens(stage, "prompt").inc(usage.prompt_tokens)
                    self._tokens(stage, "completion").inc(usage.completion_tokens)

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"omnistage_{name}", meaning, labels=labels)

        load = self._omni.load()
        for name, meaning, value in (
            ("requests_held", "In the pipeline", load.requests),
            ("requests_waiting", "Not yet let into the graph", load.waiting),
            ("stored_bytes", "Of videos and pictures", self._store.bytes),
        ):
            yield GaugeMetricFamily(f"omnistage_{name}", meaning, value)
        queued = gauge("stage_queue_depth", "Requests that wait for a first step", "stage")
        running = gauge("stage_running", "Requests under way", "stage")
        replicas = gauge("stage_replicas", "By state", "stage", "state")
        for name, stage in load.stages.items():
            queued.add_metric([name], stage.queued)
            running.add_metric([name], stage.running)
            for state in _STATES:
                replicas.add_metric([name, state], stage.replicas.count(state))
        yield from (queued, running, replicas)


def _on_step(sizes: Histogram, steps: Histogram, batch: int, seconds: float) -> None:
    sizes.observe(batch)
    steps.observe(seconds)
