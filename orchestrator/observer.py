"""What the server and `omnistage bench` see of a pipeline: requests' timings and stages' load."""

from collections.abc import Callable, Collection
from functools import cached_property

from ..transport.messages import Ready
from .config.arguments import TurnOptions
from .config.schema import Config
from .config.subgraph import subgraph
from .observe.load import Load, Meter
from .observe.timings import ObservedRequest
from .orchestrator import Orchestrator
from .results import Outcome, Request


class Observer:
    """Submits timed requests to an orchestrator, and reports its stages' load and abilities."""

    def __init__(self, omni: Orchestrator) -> None:
        self.omni = omni
        self.config = omni.config
        self.sessions = omni._sessions
        self._pipeline = omni._pipeline
        self._pools = omni._pipeline.pools
        self._subgraphs: dict[tuple[frozenset[str], str | None], Config] = {}

    @cached_property
    def meters(self) -> dict[str, Meter]:
        """Each stage's meter. They count the steps from the first time that they are asked for."""
        meters = {name: Meter() for name in self._pools}
        for name, meter in meters.items():
            self._pipeline.users[name].step_listeners.append(meter.on_step)
        return meters

    def ready(self, stage: str) -> Ready:
        return self._pipeline.ready(stage)

    def adapters(self, stage: str) -> Collection[str]:
        return self._pools[stage].desired.loras

    def subgraph(self, outputs: Collection[str], entry: str | None = None) -> Config:
        """Return the stages that `outputs` need. The stage `entry` gets the request's texts."""
        key = frozenset(outputs), entry
        if key not in self._subgraphs:
            argument = entry and self.ready(entry).signature.text_argument
            start = (entry, argument) if entry and argument else None
            self._subgraphs[key] = subgraph(self.config, outputs, start)
        return self._subgraphs[key]

    def submit(
        self,
        request: Request,
        streamed: Collection[str],
        *,
        subgraph: Config | None = None,
        turn: TurnOptions | None = None,
        on_end: Callable[[ObservedRequest, Outcome], None] | None = None,
    ) -> ObservedRequest:
        """Start a request. Only the `streamed` stages report deltas, chunks and progress."""
        observed = ObservedRequest(on_end)
        return observed.submit(self._pipeline, request, streamed, subgraph=subgraph, turn=turn)

    def load(self) -> Load:
        admission = self._pipeline.admission
        stages = {name: meter.load(self._pools[name]) for name, meter in self.meters.items()}
        return Load(len(admission.requests), admission.queued, stages)
