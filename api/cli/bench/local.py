"""A pipeline in this process, as the target of a load test."""

import re

import msgspec

from ...orchestrator.config.arguments import wanted_outputs
from ...orchestrator.config.loading import Source
from ...orchestrator.observe.load import Load
from ...orchestrator.observer import Observer
from ...orchestrator.orchestrator import Orchestrator
from ...orchestrator.results import CallDone, ItemDone, Request
from ...transport.errors import InvalidRequest, OmniError
from ...transport.messages import Chunk, StageDone, TextDelta
from ..logs import note
from ..run.input_files import decode
from ..run.rows import Declared, Row
from .figures import INVALID, Failure, Node, Sample, Times


class Local:
    """Starts the pipeline, and sends each request through its orchestrator.

    `nodes` lists the stages that will run, in the graph's order, and `declared` is complete
    after `open`. `Remote` has the same interface.
    """

    read = staticmethod(decode)

    def __init__(self, source: Source, want: list[str]) -> None:
        self._observer = Observer(Orchestrator(source.without_result_cache()))
        config = self._observer.config
        graph, stages, self._want = config.graph, config.stages, want or None
        self._outputs = wanted_outputs(config, want) if want else config.outputs
        needed = graph.with_callees(graph.needed_for(self._outputs) if want else graph.order)
        self.declared = Declared.by(config, needed)
        self.nodes = [
            Node(name, sorted(graph.before[name]), name in graph.mapped, [*stages[name].callees])
            for name in graph.listed
            if name in needed
        ]

    async def open(self) -> None:
        note(f"loading {', '.join(node.name for node in self.nodes)}")
        await self._observer.omni.start()
        needed = [node.name for node in self.nodes]
        self.declared = Declared.by(self._observer.config, needed, self._observer.ready)

    async def close(self) -> None:
        await self._observer.omni.close()

    async def load(self) -> Load:
        return self._observer.load()

    async def send(self, row: Row, seed: int, sample: Sample) -> None:
        request = Request(row.inputs, seed, row.params, outputs=self._want)
        try:
            with self._observer.submit(request, self._observer.config.stages) as run:
                async for event in run:
                    match event:
                        case TextDelta():
                            sample.on_text(event.stage)
                        case Chunk() | ItemDone() if event.stage in self._outputs:
                            sample.on_output()
                        case StageDone() | CallDone():
                            sample.on_stage_done(event.stage, event.output)
        except OmniError as error:
            sample.failure = Failure(_code(error), str(error))
            return
        done = {name: timing for name, timing in run.stats.items() if run.has_run(name)}
        sample.stages = msgspec.convert(done, dict[str, Times], from_attributes=True)


def _code(error: OmniError) -> str:
    """Name a failure as `Remote` would: StageError becomes stage_error."""
    if isinstance(error, InvalidRequest):  # This includes subclasses, such as PromptTooLong.
        return INVALID
    return re.sub(r"\B([A-Z])", r"_\1", type(error).__name__).lower()
