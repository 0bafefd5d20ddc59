"""/v1/generate, which runs any graph, and the routes that describe the graph and its load."""

import hashlib
from collections.abc import AsyncGenerator, Collection
from typing import Any

from msgspec import Struct, structs

from ...orchestrator.config.arguments import named_inputs, wanted_outputs
from ...orchestrator.config.graph import Graph
from ...orchestrator.config.references import REQUEST, Reference
from ...orchestrator.config.schema import Config
from ...orchestrator.observe.timings import ObservedRequest
from ...orchestrator.observer import Observer
from ...orchestrator.results import CallDone, ItemDone, Result, StageBegan, StageEnded
from ...stages.options.schemas import AUDIO, IMAGE, Schema, is_settable
from ...stages.types.text import Usage
from ...transport.errors import unknown
from ...transport.messages import Chunk, Preview, Progress, TextDelta
from ..call import Call
from ..endpoint import EVENTS, JSON, Router, Stream, named_event
from ..errors import invalid
from ..request.bodies import RequestBody
from ..response.rendering import as_json
from ..service import Service

router = Router()
_USUAL_INPUTS = {"prompt": {"type": "string"}, "image": IMAGE, "mask_image": IMAGE, "audio": AUDIO}
# The names of the events that every stage sends, and of those that only an output stage sends.
_EVENTS = {StageBegan: "stage_began", TextDelta: "text", Progress: "progress", Preview: "preview"}
_OUTPUT_EVENTS = _EVENTS | {Chunk: "chunk", ItemDone: "item"}


class Generation(RequestBody, forbid_unknown_fields=True):
    """A request to the whole graph, with the arguments of `Orchestrator.generate`.

    The stages in `watch` send the events of an output stage. Unlike `outputs`, it does not change
    which stages run.
    """

    model: str | None = None
    inputs: str | dict[str, Any] = {}
    outputs: list[str] | None = None
    stream: bool = False
    watch: list[str] = []


@router.add("POST", "/v1/generate", gives=(JSON, EVENTS))
async def generate(call: Call, body: Generation) -> Any:
    """Run the graph on any inputs and parameters."""
    inputs, config = named_inputs(body.inputs), call.observer.config
    _check_watched(body, config)
    await call.decode(inputs, *body.params.values())
    request = body.request(inputs, outputs=body.outputs)
    run = await call.start(request, streamed=config.stages if body.stream else ())
    if body.stream:
        return Stream(_events(call, run, {*(body.outputs or config.outputs), *body.watch}))
    result = await run.result()
    return _summary(call, run, result) | {"outputs": await as_json(result.outputs)}


def _check_watched(body: Generation, config: Config) -> None:
    graph = config.graph
    for stage in body.watch:
        if not body.stream:
            raise invalid("watch", "has no effect without `stream: true`")
        if stage not in graph.listed:
            raise invalid("watch", unknown("stage", stage, graph.listed))
        wanted = body.outputs and wanted_outputs(config, body.outputs)
        if wanted and stage not in graph.with_callees(graph.needed_for(wanted)):
            raise invalid("watch", f"stage {stage!r} does not run, since `outputs` do not need it")


def _summary(call: Call, run: ObservedRequest, result: Result) -> dict[str, Any]:
    fields = {name: getattr(result, name) for name in ("seed", "warnings", "skipped")}
    return {"id": call.id, **fields, "stats": run.stats, "seconds": run.seconds}


async def _events(
    call: Call, run: ObservedRequest, outputs: Collection[str]
) -> AsyncGenerator[bytes, None]:
    def timed(name: str, fields: dict[str, Any]) -> bytes:
        return named_event(name, {"t": run.seconds, **fields})

    async def shown(stage: str, output: Any) -> Any:
        return await as_json(output) if stage in outputs else _texts(output)

    yield timed("accepted", {"id": call.id, "seed": run.seed})
    async for event in run:
        if isinstance(event, Result):
            yield timed("result", _summary(call, run, event))
        elif isinstance(event, StageEnded):
            stage = event.stage
            fields = {"stage": stage, "outcome": event.outcome, "stats": run.stats.get(stage)}
            if (output := run.outputs.get(stage)) is not None:
                fields["output"] = await shown(stage, output)
            yield timed("stage_ended", fields)
        elif isinstance(event, CallDone):
            fields = {name: getattr(event, name) for name in ("stage", "call", "caller")}
            output = await shown(event.stage, event.output)
            yield timed("call", fields | {"stats": run.stats[event.stage], "output": output})
        elif name := (_OUTPUT_EVENTS if event.stage in outputs else _EVENTS).get(type(event)):
            fields = structs.asdict(event)
            unset = [key for key in ("reasoning", "logprobs", "call") if fields.get(key) is None]
            yield timed(name, await as_json({k: v for k, v in fields.items() if k not in unset}))


def _texts(output: Any) -> Any:
    """Keep only the text and usage of a stage that is not among the outputs."""
    if not isinstance(output, Struct):
        return output and [_texts(item) for item in output]
    return {k: v for k, v in structs.asdict(output).items() if isinstance(v, str | Usage) and v}


def parameter_schemas(observer: Observer, stage: str) -> dict[str, Schema]:
    """Describe the arguments of a stage that JSON can hold and that no edge fills."""
    options, ready, found = observer.config.stages[stage], observer.ready(stage), {}
    for name in sorted(ready.signature.names.difference(options.edges)):
        if is_settable(schema := ready.schemas.get(name, {})):
            found[name] = schema = dict(schema)
            if isinstance(options.defaults.get(name), int | float):
                schema["default"] = options.defaults[name]
            elif name in options.defaults:  # The config's text may be a path or a secret.
                schema.pop("default", None)
    return found


def input_schemas(observer: Observer) -> dict[str, Schema]:
    """Describe the inputs that edges read, and the usual ones of a stage without `inputs`."""
    found: dict[str, Schema] = {}
    for stage, wiring in observer.config.graph.wiring.items():
        known, signature = observer.ready(stage).schemas, observer.ready(stage).signature
        if wiring is None:
            settable = parameter_schemas(observer, stage) if signature.names else ["prompt"]
            usual = _USUAL_INPUTS.keys() & settable
            needed = signature.required.difference(observer.config.stages[stage].defaults)
            names = sorted(usual | (needed - {"text"} if "prompt" in usual else needed))
            found |= {name: _USUAL_INPUTS.get(name) or known.get(name, {}) for name in names}
        for name, (references, edge) in (wiring or {}).items():
            for input, *deeper in (each.path for each in references if each.origin == REQUEST):
                is_direct = not (deeper or edge.transform or edge.each)
                own = _USUAL_INPUTS.get(input) or _USUAL_INPUTS.get(name) or known.get(name, {})
                found[input] = found.get(input) or (own if is_direct else {})
    return {name: {} for name in sorted(observer.config.graph.named_inputs)} | found


def _replacements(graph: Graph) -> dict[str, list[str]]:
    """Return, for each input that edges read only as a fallback, the inputs that go before it."""

    def inputs_behind(source: Reference) -> set[str]:
        if source.origin == REQUEST:
            return {source.path[0]}
        wirings = (graph.wiring[stage] or {} for stage in graph.needed_for([source.origin]))
        sources = (each for wiring in wirings for w in wiring.values() for each in w.references)
        return {each.path[0] for each in sources if each.origin == REQUEST}

    found: dict[str, set[str]] = {}
    for wiring in graph.wiring.values():
        if wiring is None:  # This stage reads every input.
            return {}
        for sources, _ in wiring.values():
            for index, source in enumerate(sources):
                if source.origin == REQUEST:
                    earlier = set[str]().union(*map(inputs_behind, sources[:index]))
                    found[source.path[0]] = found.get(source.path[0], earlier) & earlier
    return {name: sorted(earlier) for name, earlier in found.items() if earlier}


def _chat(service: Service) -> dict[str, Any] | None:
    """Describe how to hold a conversation, or return None if the pipeline holds none.

    A language model that writes a picture's prompt, or that runs on each item of a list, can answer
    the chat route, but the pipeline is not there to talk to.
    """
    observer, graph = service.observer, service.observer.config.graph
    if not (target := service.targets.get("chat")) or target.stage in graph.mapped:
        return None
    painters = {service.targets[r].stage for r in ("images", "videos") if r in service.targets}
    if target.stage in graph.needed_for(painters - {target.stage}):
        return None
    if "history" in graph.named_inputs:
        owner = REQUEST
    elif "history" in parameter_schemas(observer, target.stage):
        owner = target.stage
    else:
        return None
    ready = observer.ready(target.stage)
    media = sorted(ready.signature.names & {"image", "audio", "video"})
    return {
        "stage": target.stage,
        "history": target.fields.get("history") or f"{owner}.history",
        "media": [kind for kind in media if is_settable(ready.schemas.get(kind, {}))],
    }


def _fingerprint(service: Service) -> str:
    """Return a digest that changes with the config, or with the arguments that its stages take.

    The digest is short, so that it tells nothing useful of a secret in the config.
    """
    config, ready = service.observer.config, service.observer.ready
    names = {stage: sorted(ready(stage).signature.names) for stage in config.stages}
    schemas = [ready(stage).schemas.get(name) for stage in names for name in names[stage]]
    parts = service.model, config.stages, config.outputs, config.serve, names, schemas
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:8]


@router.add("GET", "/v1/pipeline")
async def pipeline(call: Call) -> Any:
    """Describe the graph, its inputs and its parameters."""
    service, config = call.service, call.observer.config
    stages = [
        {
            "name": name,
            "type": config.stages[name].type,
            "after": sorted(config.graph.before[name]),
            "output": name in config.outputs,
            "each": name in config.graph.mapped,
            "calls": config.stages[name].callees,
            "only_called": name in config.graph.only_called,
            "parameters": parameter_schemas(call.observer, name),
        }
        for name in config.graph.listed
    ]
    targets = service.targets
    return {
        "model": service.model,
        "fingerprint": _fingerprint(service),
        "routes": service.routes,
        "answers": {route: [t.output.origin, *t.output.path] for route, t in targets.items()},
        "chat": _chat(service),
        "inputs": input_schemas(call.observer),
        "replaced_by": _replacements(config.graph),
        "stages": stages,
    }


@router.add("GET", "/v1/pipeline/load")
async def load(call: Call) -> Any:
    """Get each stage's current queue and batch."""
    return structs.asdict(call.observer.load()) | {"fingerprint": _fingerprint(call.service)}
