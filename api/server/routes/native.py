"""/v1/generate, which runs any graph, and the routes that describe the graph and its load."""

from collections.abc import AsyncGenerator, Collection
from typing import Any

from msgspec import Struct, structs

from ...orchestrator.config.arguments import named_inputs
from ...orchestrator.config.references import REQUEST
from ...orchestrator.observe.observer import Observer
from ...orchestrator.observe.timings import ObservedRequest
from ...orchestrator.results import ItemDone, Result, StageBegan, StageEnded
from ...stages.options.schemas import AUDIO, IMAGE, Schema, is_settable
from ...stages.types.text import Usage
from ...transport.messages import Chunk, Preview, Progress, TextDelta
from ..call import Call
from ..endpoint import EVENTS, JSON, Router, Stream, named_event
from ..request.bodies import RequestBody
from ..response.rendering import as_json

router = Router()
_USUAL_INPUTS = {"prompt": {"type": "string"}, "image": IMAGE, "mask_image": IMAGE, "audio": AUDIO}
# The names of the events that every stage sends, and of those that only an output stage sends.
_EVENTS = {StageBegan: "stage_began", TextDelta: "text", Progress: "progress", Preview: "preview"}
_OUTPUT_EVENTS = _EVENTS | {Chunk: "chunk", ItemDone: "item"}


class Generation(RequestBody, forbid_unknown_fields=True):
    """A request to the whole graph, with the arguments of `Orchestrator.generate`."""

    inputs: str | dict[str, Any] = {}
    outputs: list[str] | None = None
    stream: bool = False


@router.add("POST", "/v1/generate", gives=(JSON, EVENTS))
async def generate(call: Call, body: Generation) -> Any:
    """Run the graph on any inputs and parameters."""
    inputs, config = named_inputs(body.inputs), call.observer.config
    await call.decode(inputs, *body.params.values())
    request = body.request(inputs, outputs=body.outputs)
    run = await call.start(request, streamed=config.stages if body.stream else ())
    if body.stream:
        return Stream(_events(call, run, body.outputs or config.outputs))
    result = await run.result()
    return _summary(call, run, result) | {"outputs": await as_json(result.outputs)}


def _summary(call: Call, run: ObservedRequest, result: Result) -> dict[str, Any]:
    fields = {name: getattr(result, name) for name in ("seed", "warnings", "skipped")}
    return {"id": call.id, **fields, "stats": run.stats, "seconds": run.seconds}


async def _events(
    call: Call, run: ObservedRequest, outputs: Collection[str]
) -> AsyncGenerator[bytes, None]:
    def timed(name: str, fields: dict[str, Any]) -> bytes:
        return named_event(name, {"t": run.seconds, **fields})

    yield timed("accepted", {"id": call.id, "seed": run.seed})
    async for event in run:
        if isinstance(event, Result):
            yield timed("result", _summary(call, run, event))
        elif isinstance(event, StageEnded):
            stage = event.stage
            fields = {"stage": stage, "outcome": event.outcome, "stats": run.stats.get(stage)}
            if (output := run.outputs.get(stage)) is not None:
                fields["output"] = await as_json(output) if stage in outputs else _texts(output)
            yield timed("stage_ended", fields)
        elif name := (_OUTPUT_EVENTS if event.stage in outputs else _EVENTS).get(type(event)):
            fields = structs.asdict(event)
            unset = [key for key in ("reasoning", "logprobs") if fields.get(key) is None]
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
            "parameters": parameter_schemas(call.observer, name),
        }
        for name in config.graph.order
    ]
    routes, inputs = list(service.targets), input_schemas(call.observer)
    return {"model": service.model, "routes": routes, "inputs": inputs, "stages": stages}


@router.add("GET", "/v1/pipeline/load")
async def load(call: Call) -> Any:
    """Get each stage's current queue and batch."""
    return call.observer.load()
