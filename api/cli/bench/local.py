"""A pipeline in this process, as the target of a load."""

import re
import time
from collections import Counter
from typing import Any

import msgspec

from ...orchestrator.config.arguments import wanted_outputs
from ...orchestrator.config.loading import Source
from ...orchestrator.observe.observer import Observer
from ...orchestrator.results import ItemDone, Request, StageDone
from ...transport.errors import OmniError
from ...transport.messages import Chunk, TextDelta
from ..run import input_files
from ..run.rows import Row
from .figures import Failure, Node, Sample, Steps, Times


class Local:
    def __init__(self, source: Source, want: list[str] | None) -> None:
        self._omni = Observer(source)
        config = self._omni.config
        graph, self._want = config.graph, want
        self._outputs = wanted_outputs(config, want) if want else config.outputs
        needed = graph.needed_for(self._outputs) if want else graph.order
        self.nodes = [
            Node(name, sorted(graph.before[name]), name in graph.mapped)
            for name in graph.order
            if name in needed
        ]

    def read(self, files: input_files.Pictures) -> dict[str, Any]:
        return input_files.load(files)

    async def open(self) -> None:
        await self._omni.start()

    async def close(self) -> None:
        await self._omni.close()

    async def steps(self) -> dict[str, Steps]:
        return msgspec.convert(self._omni.load().stages, dict[str, Steps], from_attributes=True)

    async def send(self, row: Row, seed: int, sample: Sample) -> None:
        request = Request(row.inputs, seed, row.params, outputs=self._want)
        deltas, counted = Counter[str](), {}
        try:
            with self._omni.watch(request, self._omni.config.stages) as run:
                async for event in run:
                    match event:
                        case TextDelta():
                            sample.first = sample.first or time.perf_counter()
                            deltas[event.stage] += 1
                        case Chunk() | ItemDone() if event.stage in self._outputs:
                            sample.first = sample.first or time.perf_counter()
                        case StageDone(stage, output):
                            made = output if isinstance(output, list) else [output]
                            usages: list[Any] = [getattr(each, "usage", None) for each in made]
                            if all(usages):
                                counted[stage] = sum(usage.completion_tokens for usage in usages)
        except OmniError as error:
            sample.failure = Failure(_code(error), str(error))
            return
        done = {name: run.stats[name] for name, end in run.ends.items() if end.outcome == "done"}
        sample.stages = msgspec.convert(done, dict[str, Times], from_attributes=True)
        sample.tokens = {**deltas, **counted}


def _code(error: OmniError) -> str:
    return re.sub(r"\B([A-Z])", r"_\1", type(error).__name__).lower()
