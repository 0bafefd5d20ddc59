"""Finds the stages that listen, write and speak, and the part of the graph that a turn runs."""

from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any, Literal

import numpy as np
from msgspec import structs

from ...stages.options.common import ModelOptions, StageOptions, check_names
from ...stages.options.edges import Edge
from ...stages.options.schemas import UNREAD
from ...transport.errors import ConfigError, InvalidRequest
from ...transport.values.audio import Audio
from ..config.arguments import check_shape
from ..config.graph import Graph
from ..config.references import REQUEST
from ..config.schema import Config
from ..config.subgraph import subgraph
from ..results import Params
from ..routes.targets import ReadyOf, Target, find_targets, modes_of

# What a request is for: all the config's outputs, a transcript, the answer's text or its sound, or
# only the language model's reading of the history.
Scope = Literal["outputs", "transcript", "text", "speech", "prefix"]
FILES = {"image": ("image", "images"), "audio": ("audio",), "video": ("video",)}
# The arguments through which a language model gets a conversation.
MESSAGE_ARGUMENTS = {"prompt", "text", "messages", "history", "image", "images", "audio", "video"}


class Roles:
    """The targets of the routes for transcriptions, chat and speech. A pipeline may lack any."""

    def __init__(self, config: Config, ready: ReadyOf) -> None:
        self.config, self.ready = config, ready
        targets = find_targets(config, ready)
        self.listener, self._writer = targets.get("transcriptions"), targets.get("chat")
        self.voice = self._writer and targets.get("speech")
        self._speaking = self._with_live_voice(self.voice) if self.voice else config.stages
        if self.voice and not _follows(Graph(self._speaking), self.voice, self.writer):
            self.voice = None
        # These stages must not start before a turn's end is confirmed.
        self.with_side_effects = frozenset(s for s in config.stages if not self._is_speculative(s))
        self.subgraph = cache(self._subgraph)

    @property
    def can_write(self) -> bool:
        return self._writer is not None

    @property
    def writer(self) -> Target:
        self.check_can_write()
        assert self._writer is not None
        return self._writer

    def check_can_write(self) -> None:
        if self._writer is None:
            raise InvalidRequest(
                "this pipeline has no language model to answer with; `serve.routes.chat` can name "
                "another stage"
            )

    def check_params(self, params: Params) -> None:
        """Refuse bad parameters when they are set, and not at some later turn."""
        check_shape(self.config, params)
        for stage, given in params.items():
            options, signature = self.config.stages[stage], self.ready(stage).signature
            try:
                check_names(given, signature)
                options.check_values({**options.defaults, **given}, signature)
            except InvalidRequest as error:
                raise InvalidRequest(f"stage {stage!r}: {error}", stage=stage) from None

    @property
    def listener_feeds_writer(self) -> bool:
        listener, writer = self.listener, self._writer
        if not (listener and writer) or listener.stage == writer.stage:
            return False
        return _follows(self.config.graph, writer, listener)

    @property
    def needs_audio(self) -> bool:
        """Whether the language model's prompt can come only from a transcript."""
        is_needed = self.listener and self.listener.stage not in self.config.graph.skippable
        return bool(is_needed) and self.listener_feeds_writer

    def as_if_heard(self, text: str) -> tuple[Audio, dict[str, Any]]:
        """Return a silent clip for the listener, and an output for it with `text` as transcript.

        Typed text then passes through the same stages as speech."""
        assert self.listener is not None
        source = self.listener.output
        options = self.config.stages[source.origin]
        fields: Any = text
        for key in reversed(source.path):
            fields = {key: fields}
        if "value" in options.output_type.__struct_fields__:
            fields.setdefault("value", {"text": text})
        return Audio(np.zeros(1600), 16_000), {source.origin: options.output(fields)}

    def writer_reads(self, kind: str) -> bool:
        """Return whether the language model itself takes pictures, sounds or videos."""
        if self._writer is None:
            return False
        ready = self.ready(self._writer.stage)
        return any(
            n in ready.signature.names and ready.schemas.get(n) != UNREAD for n in FILES[kind]
        )

    @property
    def reads_pictures(self) -> bool:
        inputs = self.config.graph.named_inputs
        return self.writer_reads("image") or not inputs.isdisjoint(FILES["image"])

    @property
    def keeps_prefixes(self) -> bool:
        """Whether the language model reuses any prefix that a prompt shares with an earlier one."""
        if self._writer is None or (stage := self._writer.stage) in self.with_side_effects:
            return False
        reuses = getattr(self.config.stages[stage], "prefix_reuse", False)
        return reuses and self.ready(stage).mode == "packed"

    def _is_speculative(self, stage: str) -> bool:
        options = self.config.stages[stage]
        if options.speculative is not None:
            return options.speculative
        converts = any(target and target.stage == stage for target in (self.listener, self.voice))
        return bool(options.retries) and (converts or isinstance(options, ModelOptions))

    def _subgraph(self, scope: Scope, direct: bool) -> Config:
        """Return the stages that a request needs.

        With `direct`, the language model gets its messages as a parameter and not by its edges."""
        config = self.config
        if scope == "transcript":
            assert self.listener is not None
            return subgraph(config, [self.listener.output.origin], None)
        stage, answer = self.writer.stage, self.writer.output.origin
        stages = dict(self._speaking if scope == "speech" else config.stages)
        if direct:
            required = self.ready(stage).signature.required
            edges = stages[stage].edges
            if stages[stage].inputs is None:
                edges = {name: Edge(f"{REQUEST}.{name}") for name in required}
            inputs: Any = {k: edge for k, edge in edges.items() if k not in MESSAGE_ARGUMENTS}
            stages[stage] = structs.replace(stages[stage], inputs=inputs)
        if scope == "prefix":  # The language model runs alone.
            inputs = {name: edge for name, edge in inputs.items() if _is_from_request(edge)}
            stages = {stage: structs.replace(stages[stage], inputs=inputs, when=None, unless=None)}
            answer = stage
        graph = Graph(stages, config.graph.keys)
        config = replace(config, stages=stages, graph=graph)
        if scope == "outputs":
            outputs = [s for s in config.outputs if not direct or stage in graph.needed_for([s])]
            config = subgraph(config, [*outputs, answer], None) if direct else config
            return replace(config, outputs=[*dict.fromkeys([*outputs, answer])])
        last = self.voice.output.origin if scope == "speech" and self.voice else answer
        # The sound is no output, so that each clip is forgotten once it has been read.
        return replace(subgraph(config, [answer, last], None), outputs=[answer])

    def _with_live_voice(self, voice: Target) -> dict[str, StageOptions]:
        """Return the stages, with the voice reading each clause as it is written, if it can."""
        config, ready, answer = self.config, self.ready(voice.stage), self.writer.output
        options, argument = config.stages[voice.stage], ready.signature.text_argument
        if not argument or options.makes_media or modes_of(ready):
            return config.stages
        source = ".".join((answer.origin, *answer.path))
        edge = options.edges.get(argument)
        if not _follows(config.graph, voice, self.writer):
            edge = Edge(source)
        if edge is None or edge.transform or edge.size:
            return config.stages
        by_sentence = edge.stream == "sentence" and edge.each
        whole = not (edge.stream or edge.each) and voice.output.origin == voice.stage
        by_clause = structs.replace(edge, stream="clause", each=True)
        for each in (by_clause, edge) if by_sentence or whole else (edge,):
            inputs: Any = options.edges | {argument: each}
            stages = config.stages | {voice.stage: structs.replace(options, inputs=inputs)}
            with suppress(ConfigError):  # The source may exist only at its stage's end.
                Graph(stages)
                return stages
        return config.stages


def _follows(graph: Graph, later: Target, earlier: Target) -> bool:
    return earlier.stage in graph.needed_for([later.stage])


def _is_from_request(edge: Edge) -> bool:
    return all(source.partition(".")[0] == REQUEST for source in edge.sources)
