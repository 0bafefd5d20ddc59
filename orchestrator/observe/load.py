"""Counts each stage's steps, and reports how many requests it queues and runs."""

from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec import Struct

from ...transport.messages import Stepped
from ..pool.pool import StagePool


class StageLoad(Struct, frozen=True):
    """What one stage is doing now, and has done so far."""

    queued: int
    running: int
    batch: int  # the requests in its last step; 0 if it is idle
    steps: int
    stepped: int  # the sum of its steps' batch sizes
    busy_s: float
    replicas: list[str]


class Load(Struct, frozen=True):
    """What the whole pipeline is doing now."""

    requests: int
    waiting: int  # for admission into the graph
    stages: dict[str, StageLoad]


@dataclass(slots=True)
class Meter:
    """Counts one stage's steps. Each of `listeners` gets a step's batch size and seconds."""

    steps: int = 0
    stepped: int = 0
    busy_s: float = 0
    batch: int = 0
    listeners: list[Callable[[int, float], None]] = field(default_factory=list)

    def on_step(self, stage: str, replica: int, step: Stepped) -> None:
        self.batch, seconds = len(step.ids), step.ended - step.began
        self.steps += 1
        self.stepped += self.batch
        self.busy_s += seconds
        for listener in self.listeners:
            listener(self.batch, seconds)

    def load(self, pool: StagePool) -> StageLoad:
        # A step is reported once it is over, so in a replica's first step one request counts.
        held = [replica.requests.values() for replica in pool.replicas if replica.requests]
        running = sum(max(1, sum(r.first_step_reported for r in requests)) for requests in held)
        return StageLoad(
            queued=len(pool.queued()) + sum(map(len, held)) - running,
            running=running,
            batch=max(1, min(self.batch, running)) if running else 0,
            steps=self.steps,
            stepped=self.stepped,
            busy_s=self.busy_s,
            replicas=[health.state for health in pool.replica_set.health()],
        )
