"""The Prometheus metrics."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.core import GaugeMetricFamily

from ..orchestrator.observe.timings import ObservedRequest
from ..orchestrator.observer import Observer
from ..orchestrator.results import Failure, Outcome, Result
from .series import Counters, Histogram, Histograms
from .store import Store

_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 2.5, 5)]
_SIZES = [2**power for power in range(10)]
_STATES = ("starting", "ready", "asleep", "draining", "restarting", "failed")


class ServerMetrics:
    """Counts responses, and joins the pipelines' metrics. With several, `model` is a label."""

    def __init__(self, pipelines: Mapping[str, "Metrics"]) -> None:
        self._pipelines, self._several = pipelines, len(pipelines) > 1
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        labels = ["route", "status", *["model"] * self._several]
        self._responses = Counters("http_responses", "Responses, by status", *labels)

    def on_response(self, route: str, status: int, model: str) -> None:
        """Count a response. `model` is empty if the call had none."""
        self._responses[(route, status, model) if self._several else (route, status)] += 1

    def collect(self) -> Iterator[Metric]:
        """Yield each family once, with the samples of all pipelines."""
        joined: dict[str, Metric] = {}
        for model, metrics in self._pipelines.items():
            label = {"model": model} if self._several else {}
            for family in metrics.collect():
                samples = [each._replace(labels=each.labels | label) for each in family.samples]
                family.samples = []
                joined.setdefault(family.name, family).samples += samples
        yield from (*joined.values(), self._responses.family())


class Metrics:
    """Counts one pipeline's requests and steps as they end. Gauges are read at each scrape."""

    def __init__(self, observer: Observer, store: Store) -> None:
        self._observer, self._store = observer, store
        timer = partial(Histograms, label="stage", bounds=_SECONDS)
        self._requests = Counters("requests", "Requests that ran, by outcome", "route", "outcome")
        self._latency = timer("request_seconds", "From acceptance to the result", label="route")
        self._first = timer("stage_time_to_first_token_seconds", "From acceptance to that token")
        self._queue = timer("stage_queue_seconds", "A request's wait for its first step")
        self._run = timer("stage_run_seconds", "From a request's first step to its last")
        self._tokens = Counters("stage_tokens", "Prompt and completion tokens", "stage", "kind")
        self._restarts = Counters("stage_restarts", "Restarts after a replica's death", "stage")
        sizes = Histograms("stage_batch_size", "The requests that share a step", "stage", _SIZES)
        steps = timer("stage_step_seconds", "The length of a step")
        self._counted: list[Counters | Histograms] = [
            *(self._requests, self._latency, self._first, self._queue, self._run),
            *(self._tokens, self._restarts, sizes, steps),
        ]
        for name, meter in observer.meters.items():
            meter.listeners.append(partial(_on_step, sizes[name], steps[name]))
            self._restarts[name,] = 0  # A series that begins at 1 would show no increase.
        observer.omni.on_failure(self._on_failure)

    def _on_failure(self, failure: Failure) -> None:
        if failure.restart_in is not None:
            self._restarts[failure.stage,] += 1

    def on_end(self, route: str, run: ObservedRequest, outcome: Outcome) -> None:
        done = isinstance(outcome, Result)
        self._requests[route, "done" if done else type(outcome).__name__] += 1
        if done:
            self._latency[route].observe(run.seconds)
        for stage, timing in run.stats.items():
            if timing.first_s is not None:
                self._first[stage].observe(timing.first_s)
            if run.has_run(stage):
                self._queue[stage].observe(timing.queue_s)
                self._run[stage].observe(timing.run_s)
                if usage := run.usage.get(stage):
                    self._tokens[stage, "prompt"] += usage.prompt_tokens
                    self._tokens[stage, "completion"] += usage.completion_tokens

    def collect(self) -> Iterator[Metric]:
        """Yield the counters and histograms, and the gauges as they are now."""

        def gauge(name: str, meaning: str, **options: Any) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"omnistage_{name}", meaning, **options)

        yield from (each.family() for each in self._counted)
        load = self._observer.load()
        yield gauge("requests_held", "Requests in the pipeline", value=load.requests)
        yield gauge("requests_waiting", "Requests that wait for admission", value=load.waiting)
        yield gauge("sessions", "Open Realtime sessions", value=len(self._observer.sessions.open))
        yield gauge("stored_bytes", "Stored videos and pictures", value=self._store.bytes)
        queued = gauge("stage_queue_depth", "Requests that wait for a first step", labels=["stage"])
        running = gauge("stage_running", "Requests under way", labels=["stage"])
        replicas = gauge("stage_replicas", "Replicas, by state", labels=["stage", "state"])
        for name, stage in load.stages.items():
            queued.add_metric([name], stage.queued)
            running.add_metric([name], stage.running)
            for state in _STATES:
                replicas.add_metric([name, state], stage.replicas.count(state))
        yield from (queued, running, replicas)


def _on_step(sizes: Histogram, steps: Histogram, batch: int, seconds: float) -> None:
    sizes.observe(batch)
    steps.observe(seconds)
