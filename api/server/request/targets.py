"""Which stage stands behind each of OpenAI's routes."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec import structs

from ...orchestrator.config.references import Reference, parse
from ...orchestrator.observe.observer import Observer
from ...stages.options.common import StageOptions
from ...stages.options.serving import Route
from ...stages.types.diffusion import DiffusionOptions
from ...transport.errors import ConfigError, unknown

_OUTPUTS = {
    "chat": "text",
    "images": "images",
    "videos": "video",
    "speech": "audio",
    "transcriptions": "text",
}


class Target(NamedTuple):
    stage: str  # that gets the route's fields
    output: Reference
    revised_prompt: Reference | None
    fields: Mapping[str, str]


def writes(options: StageOptions) -> bool:
    """Whether it is a language model, of whatever stage type."""
    return options.streams_text == "text" and "text" in options.output_type.__struct_fields__


def targets(omni: Observer) -> dict[str, Target]:
    """Of the routes that this pipeline has. Its stages have loaded."""
    config, found = omni.config, {}
    for name, route in structs.asdict(config.serve.routes).items():
        if route is False:
            continue
        given, suggested = Route() if route is True else route, _suggested(omni, name)
        origin = given.output and parse(given.output, config.stages).origin
        upstream = config.graph.needed_for([origin]) if origin else config.stages
        stage = given.stage or next((each for each in suggested if each in upstream), origin)
        try:
            if stage:
                found[name] = _target(omni, name, stage, given)
            elif route is not True:
                raise ConfigError("stage: the graph suggests none, so name one")
        except ConfigError as error:
            raise ConfigError(f"{config.origin}: serve.routes.{name}.{error}") from None
    return found


def _suggested(omni: Observer, route: str) -> list[str]:
    """The best first."""
    stages, order = omni.config.stages, omni.config.graph.order

    def making(kind: str) -> list[str]:
        return [name for name in order if omni.ready(name).makes == kind]

    match route:
        case "chat":
            return [name for name in order if writes(stages[name])]
        case "images" | "videos":
            return making(route.removesuffix("s"))[::-1]
        case "transcriptions":
            return making("transcript")
    voices = [name for name in making("audio") if omni.ready(name).signature.text_argument]
    return voices or [
        name
        for name in reversed(order)
        if not omni.ready(name).schemas and "audio" in stages[name].output_type.__struct_fields__
    ]


def _target(omni: Observer, route: str, stage: str, given: Route) -> Target:
    config = omni.config
    last = _last_writer(omni, stage) if route == "chat" else stage
    fields = config.stages[last].output_type.__struct_fields__
    field = _OUTPUTS[route] if _OUTPUTS[route] in fields else fields[0]
    output = parse(given.output or f"{last}.{field}", config.stages)
    needed = config.graph.needed_for([output.origin])
    if stage not in needed:
        raise ConfigError(f"output: {output.origin!r} does not read from {stage!r}")
    revised = None
    if given.revised_prompt:
        revised = parse(given.revised_prompt, config.stages)
    elif isinstance(config.stages[stage], DiffusionOptions):
        revised = parse(f"{stage}.prompt", config.stages)
    for name, place in given.fields.items():
        owner, _, parameter = place.partition(".")
        signature = omni.ready(owner).signature if owner in config.stages else None
        if signature and not signature.takes_any and parameter not in signature.names:
            raise ConfigError(f"fields.{name}: {unknown('argument', parameter, signature.names)}")
    return Target(stage, output, revised, given.fields)


def _last_writer(omni: Observer, first: str) -> str:
    """Of the outputs that go on from `first` whatever the request, the last that is text."""
    config, graph = omni.config, omni.config.graph
    later = [name for name in graph.order if name in config.outputs and name not in graph.skippable]
    for name in reversed(later):
        needed = graph.needed_for([name])
        paints = any(isinstance(config.stages[each], DiffusionOptions) for each in needed)
        if writes(config.stages[name]) and first in needed and not paints:
            return name
    return first
