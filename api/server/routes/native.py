"""The route for any graph, and what a client needs to know of the graph."""

from collections.abc import AsyncGenerator, Collection
from typing import Any

from msgspec import Struct, structs

from ...orchestrator.config.arguments import named_inputs
from ...orchestrator.config.references import REQUEST
from ...orchestrator.observe.observer import Happening, Run, StageBegan, StageEnded
from ...orchestrator.results import ItemDone, Request, Result
from ...stages.options.schemas import AUDIO, IMAGE, Schema, choices
from ...stages.types.text import TextOptions, Usage
from ...transport.messages import Chunk, Preview, Progress, TextDelta
from ..endpoint import EVENTS, Endpoint, Stream, event
from ..request.bodies import Salt
from ..response.rendering import as_json
from ..service import Call, Service

_INPUTS = {"prompt": {"type": "string"}, "image": IMAGE, "mask_image": IMAGE, "audio": AUDIO}
_TYPES = {
    StageBegan: "stage_began",
    TextDelta: "text",
    Progress: "progress",
    Preview: "preview",
    Chunk: "chunk",
    ItemDone: "item",
}


class Generation(Struct, forbid_unknown_fields=True):
    inputs: str | dict[str, Any] = {}
    params: dict[str, dict[str, Any]] = {}
    seed: int | None = None
    outputs: list[str] | None = None
    timeout: float | None = None
    priority: int | None = None
    cache_salt: Salt | None = None
    stream: bool = False


async def generate(call: Call, body: Generation) -> Any:
    inputs = named_inputs(body.inputs)
    await call.decode(inputs, body.params)
    request = Request(
        inputs,
        body.seed,
        body.params,
        timeout=body.timeout,
        priority=body.priority,
        outputs=body.outputs,
        cache_salt=body.cache_salt,
    )
    config = call.omni.config
    run = await call.start(request, streamed=config.stages if body.stream else ())
    if body.stream:
        return Stream(_events(call, run, body.outputs or config.outputs))
    result = await run.result()
    return _summary(call, run, result) | {"outputs": await as_json(result.outputs)}


def _summary(call: Call, run: Run, result: Result) -> dict[str, Any]:
    return {
        "id": call.id,
        "seed": result.seed,
        "stats": run.stats,
        "warnings": result.warnings,
        "skipped": result.skipped,
        "seconds": run.seconds,
    }


async def _events(call: Call, run: Run, outputs: Collection[str]) -> AsyncGenerator[bytes, None]:
    def told(kind: str, fields: dict[str, Any]) -> bytes:
        return event({"type": kind, "t": run.seconds, **fields}, kind)

    yield told("accepted", {"id": call.id, "seed": run.flight.seed})
    async for happening in run:
        if isinstance(happening, Result):
            yield told("result", _summary(call, run, happening))
        elif isinstance(happening, StageEnded):
            yield told("stage_ended", await _ended(run, happening, happening.stage in outputs))
        elif _is_shown(happening, outputs):
            yield told(_TYPES[type(happening)], await as_json(structs.asdict(happening)))


def _is_shown(happening: Happening, outputs: Collection[str]) -> bool:
    if isinstance(happening, Chunk | ItemDone):
        return happening.stage in outputs
    return type(happening) in _TYPES


async def _ended(run: Run, end: StageEnded, whole: bool) -> dict[str, Any]:
    fields = {"stage": end.stage, "outcome": end.outcome, "stats": run.stats.get(end.stage)}
    if end.stage not in run.outputs:
        return fields
    output = run.outputs[end.stage]
    return fields | {"output": await as_json(output) if whole else _texts(output)}


def _texts(output: Any) -> Any:
    if not isinstance(output, Struct):
        return output and [_texts(item) for item in output]
    return {k: v for k, v in structs.asdict(output).items() if isinstance(v, str | Usage) and v}


def parameters(service: Service, stage: str) -> dict[str, Schema]:
    """Those that JSON can hold and no edge fills."""
    options, known = service.omni.config.stages[stage], service.omni.ready(stage).schemas
    found = {}
    names = service.omni.ready(stage).signature.names.difference(options.edges)
    if isinstance(options, TextOptions) and not known.get("image"):  # it reads only text
        names -= {"image", "images"} - options.template_fields
    for name in sorted(names):
        schema, default = known.get(name, {}), options.defaults.get(name)
        if any(each.get("type") != "null" and "not" not in each for each in choices(schema)):
            # A default that is text stays with the operator: it may be a path or a secret.
            shown = {
                k: v for k, v in schema.items() if k != "default" or name not in options.defaults
            }
            found[name] = (
                shown | {"default": default} if isinstance(default, int | float) else shown
            )
    return found


def inputs(service: Service) -> dict[str, Schema]:
    """Those that an edge reads, and the usual ones of a stage that takes all."""
    omni, found = service.omni, dict[str, Schema]()
    for stage, wiring in omni.config.graph.wiring.items():
        known, signature = omni.ready(stage).schemas, omni.ready(stage).signature
        if wiring is None:
            usual = {*_INPUTS} & {*parameters(service, stage)} if signature.names else {"prompt"}
            needed = signature.required.difference(omni.config.stages[stage].defaults)
            names = usual | (needed - {"text"} if "prompt" in usual else needed)
            found |= {name: _INPUTS.get(name) or known.get(name, {}) for name in sorted(names)}
        for name, (references, edge) in (wiring or {}).items():
            for reference in references:
                input, *deeper = reference.path
                plain = not (deeper or edge.transform or edge.each)
                own = _INPUTS.get(input) or _INPUTS.get(name) or known.get(name, {})
                if reference.origin == REQUEST:
                    found[input] = found.get(input) or (own if plain else {})
    return {name: {} for name in sorted(omni.config.graph.named_inputs)} | found


async def pipeline(call: Call) -> Any:
    service, config = call.service, call.omni.config
    stages = [
        {
            "name": name,
            "type": config.stages[name].type,
            "after": sorted(config.graph.before[name]),
            "output": name in config.outputs,
            "each": name in config.graph.mapped,
            "parameters": parameters(service, name),
        }
        for name in config.graph.order
    ]
    routes = list(service.targets)
    return {"model": service.model, "routes": routes, "inputs": inputs(service), "stages": stages}


async def load(call: Call) -> Any:
    return call.omni.load()


ENDPOINTS = [
    Endpoint(
        "POST", "/v1/generate", "Run the graph on any inputs and parameters", generate, Generation,
        gives=("application/json", EVENTS),
    ),
    Endpoint("GET", "/v1/pipeline", "The graph, its inputs and its parameters", pipeline),
    Endpoint("GET", "/v1/pipeline/load", "Each stage's queue and batch now", load),
]  # fmt: skip
