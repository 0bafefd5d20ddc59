"""Finds the stage behind each OpenAI route, from the config and what the stages declare."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from msgspec import structs

from ...stages.options.serving import Route
from ...transport.errors import ConfigError, unknown
from ...transport.messages import Ready
from ..config.calls import not_run
from ..config.references import Reference, parse
from ..config.schema import Config

ReadyOf = Callable[[str], Ready]  # Returns what the stage of this name has declared.
# The output field that a route answers with, if it is not `text`.
_OUTPUT_FIELDS = {
    "images": "images",
    "videos": "video",
    "speech": "audio",
    "embeddings": "embedding",
    "rerank": "scores",
}


class Target(NamedTuple):
    """Where a route's fields go, and where its answer comes from. See `Route` for the fields."""

    stage: str
    output: Reference
    revised_prompt: Reference | None
    fields: Mapping[str, str]


def find_targets(config: Config, ready: ReadyOf) -> dict[str, Target]:
    """Return a target for each route that the pipeline can serve. Its stages must have loaded.

    That includes the routes which `serve.routes` turns off, since a session may need them."""
    candidates, found = _candidates(config, ready), {}
    for name in candidates:
        route = getattr(config.serve.routes, name)
        given = route if isinstance(route, Route) else Route()
        origin = given.output and parse(given.output, config.stages).origin
        upstream = config.graph.needed_for([origin]) if origin else config.stages
        stage = given.stage or next((s for s in candidates[name] if s in upstream), origin)
        try:
            if stage:
                found[name] = _target(config, ready, name, structs.replace(given, stage=stage))
            elif isinstance(route, Route):
                raise ConfigError("stage: no stage declares that it can serve this route; name one")
        except ConfigError as error:
            raise ConfigError(f"{config.origin}: serve.routes.{name}.{error}") from None
    return found


def modes_of(ready: Ready) -> list[str]:
    """Return what a model that answers in several ways can make: text, audio or an image."""
    return [*ready.schemas.get("generation_mode", {}).get("enum", ())]


def _candidates(config: Config, ready: ReadyOf) -> dict[str, list[str]]:
    """List the stages that could serve each route, best first."""
    stages, order = config.stages, config.graph.order

    def making(kind: str) -> list[str]:
        found = [name for name in order if ready(name).makes == kind]
        return found or [name for name in order if kind in modes_of(ready(name))]

    voices = [name for name in making("audio") if ready(name).signature.text_argument]
    # A stage that declares no schemas, such as an omni model's last, is judged by its output.
    with_audio = [name for name in order if "audio" in stages[name].output_type.__struct_fields__]
    return {
        "chat": [name for name in order if stages[name].makes_text] + making("text"),
        "images": making("image")[::-1],
        "videos": making("video")[::-1],
        "speech": voices or [name for name in with_audio[::-1] if not ready(name).schemas],
        "transcriptions": making("transcript"),
        "embeddings": making("embedding"),
        "rerank": making("scores"),
    }


def _target(config: Config, ready: ReadyOf, route: str, given: Route) -> Target:
    options = config.stages[stage := str(given.stage)]
    last = _last_text_stage(config, stage) if route == "chat" else stage
    fields = config.stages[last].output_type.__struct_fields__
    field = usual if (usual := _OUTPUT_FIELDS.get(route, "text")) in fields else fields[0]
    output = parse(given.output or f"{last}.{field}", config.stages)
    if output.origin in config.graph.only_called:
        raise ConfigError(f"output: {not_run(output.origin)}")
    if stage not in config.graph.with_callees(config.graph.needed_for([output.origin])):
        raise ConfigError(f"output: {output.origin!r} does not read from {stage!r}")
    has_output = stage not in config.graph.only_called
    has_prompt = (
        has_output and options.makes_media and "prompt" in options.output_type.__struct_fields__
    )
    revised = given.revised_prompt or (f"{stage}.prompt" if has_prompt else None)
    for name, destination in given.fields.items():
        owner, _, parameter = destination.partition(".")
        signature = ready(owner).signature if owner in config.stages else None
        if signature and not signature.takes_any and parameter not in signature.names:
            raise ConfigError(f"fields.{name}: {unknown('argument', parameter, signature.names)}")
    return Target(stage, output, parse(revised, config.stages) if revised else None, given.fields)


def _last_text_stage(config: Config, first: str) -> str:
    """Return the last output that is a language model and follows from `first` in every request.

    A model that comes after a media generator does not count, or every chat would generate media.
    """
    for name in reversed(config.graph.order):
        needed = config.graph.needed_for([name])
        follows = name in config.outputs and name not in config.graph.skippable and first in needed
        after_media = any(config.stages[each].makes_media for each in needed)
        if follows and config.stages[name].makes_text and not after_media:
            return name
    return first
