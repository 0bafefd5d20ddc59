"""Checks a pipeline's description, with no model loaded."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from ...stages.options.common import Count, Placement, StageOptions, check_names
from ...stages.options.convert import convert
from ...stages.options.serving import Route, ServeOptions
from ...stages.options.sites import Site
from ...stages.types import STAGE_TYPES, stage_type
from ...stages.types.text import TextRequest
from ...transport.errors import ConfigError, InvalidRequest, a_stage, unknown
from ...transport.messages import Signature
from .graph import Graph
from .loading import ConfigLike, Source, read_source
from .references import REQUEST, parse


class _Document(Struct):
    stages: dict[str, Any]
    """The stages by name, in any acyclic graph. A name has up to 40 letters, digits, `_` and
    `-`."""
    outputs: list[str] | None = None
    """The stages in a result. The others still run, unless a request
    [names its own](pipelines.md#wanted-outputs). Default: every stage."""
    max_requests: Count = 65_536
    """Requests in the pipeline at once. One more gets `Overloaded`, or 429 over HTTP. While some
    tenants hold more than their [share](pipelines.md#fair-shares), others may exceed it by a
    quarter."""
    max_active: Count | None = None
    """Requests inside the graph at once; the others wait. The default doubles for a request that
    outranks one inside. Default: twice the sum of every replica's `max_batch_size`."""
    drain_timeout: Annotated[float, Meta(ge=0, le=1e8)] = 5
    """Seconds that requests get to finish on closing."""
    serve: ServeOptions | None = None
    """The HTTP server's routes, limits and permissions."""
    launcher: Literal["process", "ray"] | None = None
    """`ray` has [Ray](deployment.md#ray) place every stage that is not inline or attached.
    Default: `process`."""


@dataclass(frozen=True)
class Config:
    origin: str
    stages: dict[str, StageOptions]
    graph: Graph
    outputs: list[str]
    max_requests: int
    max_active: int | None
    drain_timeout: float
    serve: ServeOptions

    def check_signature(self, name: str, signature: Signature) -> None:
        """Checks what the config passes to a stage against what the stage takes."""
        options = self.stages[name]
        for key, given in (("inputs", options.inputs or {}), ("defaults", options.defaults)):
            try:
                check_names(given, signature)
                if key == "defaults":
                    options.check_values(given, signature)
            except InvalidRequest as error:
                message = f"{self.origin}: stages.{name}.{key}: {error}"
                raise ConfigError(message, stage=name) from None


def load_config(config: ConfigLike) -> Config:
    source = read_source(config)
    try:
        document = _document(source)
        stages = {
            name: _resolved(name, _stage(name, data, source.folder, document.launcher), source)
            for name, data in document.stages.items()
        }
        graph = Graph(stages)
        outputs = list(stages) if document.outputs is None else document.outputs
        for name in outputs:
            if name not in stages:
                raise ConfigError(f"outputs: {unknown('stage', name, stages)}")
        serve = _serve(document.serve or ServeOptions(), stages, source.folder)
    except ConfigError as error:
        raise ConfigError(f"{source.origin}: {error}") from error.__cause__
    limits = document.max_requests, document.max_active, document.drain_timeout
    checked = Config(source.origin, stages, graph, outputs, *limits, serve)
    for name, options in stages.items():
        checked.check_signature(name, options.signature() or Signature(frozenset(), takes_any=True))
    return checked


def load_stage(config: ConfigLike, name: str) -> tuple[StageOptions, StageOptions]:
    """One stage, to run on this machine: as it is written, and resolved. The others' files need
    not be here."""
    source = read_source(config)
    try:
        stages = _document(source).stages
        if name not in stages:
            raise ConfigError(unknown("stage", name, stages))
        written = _stage(name, stages[name], source.folder, None, here=True)
        if written.run_site.launcher == "ray" or written.inline:
            option = f"stages.{name}.{'inline' if written.inline else 'launcher'}"
            raise ConfigError(f"{option}: `omnistage stage` starts a process on this machine")
        unset = dict.fromkeys(filter(written.is_ours, Site.__struct_fields__))
        return written, _resolved(name, structs.replace(written, **unset), source)
    except ConfigError as error:
        raise ConfigError(f"{source.origin}: {error}") from error.__cause__


def _document(source: Source) -> _Document:
    if not isinstance(source.data, Mapping):
        raise ConfigError("expected a mapping with the key `stages`")
    for key, value in source.data.items():
        if key not in _Document.__struct_fields__ and (home := _home(key, value)):
            raise ConfigError(f"{key}: {home}")
    document = convert(source.data, _Document, ConfigError)
    if not document.stages:
        raise ConfigError("stages: there are none")
    return document


def _stage(
    name: str, data: Any, folder: Path, launcher: str | None, *, here: bool = False
) -> StageOptions:
    if name == REQUEST or not re.fullmatch(r"\w[\w-]{0,39}", name):
        raise ConfigError(
            f"stages: {name!r} cannot name a stage: use up to 40 letters, digits, _ and -, "
            f"and not {REQUEST!r}"
        )
    if not isinstance(data, Mapping):
        hint = f"; `{name}` {_home(name, data)}" if _home(name, data) else ""
        raise ConfigError(f"stages.{name}: expected a mapping of options{hint}")
    if "type" not in data:
        raise ConfigError(f"stages.{name}: missing `type`: one of {', '.join(STAGE_TYPES)}")
    try:
        kind = stage_type(str(data["type"]), folder)
    except ConfigError as error:
        problem = str(error).removeprefix("type: ")
        raise ConfigError(f"stages.{name}.type: {problem}") from error.__cause__
    # A key with nothing after it, as when its entries are commented out, is an absent key.
    fields = kind.__struct_fields__
    given = {k: v for k, v in data.items() if k != "type" and (v is not None or k not in fields)}
    if isinstance(each := given.get("per_replica"), list) and each:
        given.setdefault("replicas", len(each))
    address = given.get("address") if kind.is_ours("address") else None
    if isinstance(address, list) and address:
        given.setdefault("replicas", len(address))
    if address is not None and not here:  # what it runs is for its own config to say
        given = {f.name: "" for f in structs.fields(kind) if f.required and f.type is str} | given
    if launcher and kind.is_ours("launcher") and address is None and not given.get("inline"):
        given.setdefault("launcher", launcher)
    with _in_stage(name):
        for key in given:
            if key not in fields and (home := _home(key, None)):
                raise ConfigError(f"{key}: not an option of {a_stage(data['type'])}; it {home}")
        if isinstance(given.get("replicas"), list):
            raise ConfigError("replicas: is a number; a list of their options is `per_replica`")
        for number, own in enumerate(each if isinstance(each, list) else ()):
            for key in own if isinstance(own, Mapping) else ():
                if key not in (valid := Placement.__struct_fields__):
                    raise ConfigError(f"per_replica[{number}].{key}: {unknown('key', key, valid)}")
        return convert(given, kind, ConfigError)


def _resolved(name: str, options: StageOptions, source: Source) -> StageOptions:
    with _in_stage(name):
        if options.run_site.address:  # its model is checked where it runs
            return StageOptions.resolved(options, source.folder)
        return options.resolved(source.folder)


@contextmanager
def _in_stage(name: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        joint = "." if re.match(r"[\w.\[\]-]+: ", str(error)) else ": "
        raise ConfigError(f"stages.{name}{joint}{error}") from None


def _serve(serve: ServeOptions, stages: Mapping[str, StageOptions], folder: Path) -> ServeOptions:
    def check(place: str, target: str, others: tuple[str, ...] = ()) -> None:
        stage, _, name = target.partition(".")
        if stage not in (*stages, *others):
            raise ConfigError(f"{place}: {unknown('stage', stage, (*stages, *others))}")
        if not name.isidentifier():
            raise ConfigError(f"{place}: {target!r} is not STAGE.NAME")

    try:
        for name, route in structs.asdict(serve.routes).items():
            if not isinstance(route, Route):
                continue
            if route.stage is not None and route.stage not in stages:
                raise ConfigError(f"routes.{name}.stage: {unknown('stage', route.stage, stages)}")
            if route.revised_prompt is not None and name not in ("images", "videos"):
                raise ConfigError(f"routes.{name}.revised_prompt: only images and videos have one")
            for key in ("output", "revised_prompt"):
                try:
                    source = getattr(route, key)
                    if source is not None and parse(source, stages).origin == REQUEST:
                        raise ConfigError("expected a stage's output")
                except ConfigError as error:
                    raise ConfigError(f"routes.{name}.{key}: {error}") from None
            for field, target in route.fields.items():
                check(f"routes.{name}.fields.{field}", target, (REQUEST,))
        for target in serve.allow_paths_in:
            check("allow_paths_in", target)
        return serve.resolved(folder)
    except ConfigError as error:
        raise ConfigError(f"serve.{error}") from None


def _home(key: Any, value: Any) -> str | None:
    """Where a misplaced key belongs."""
    painting = ("n", "num_inference_steps", "guidance_scale", "height", "width", "negative_prompt")
    if key in _Document.__struct_fields__:
        return "belongs at the top level"
    if key in ServeOptions.__struct_fields__ and key != "model":
        return "belongs under `serve`"
    if key in TextRequest.__struct_fields__ or key in painting:
        return "belongs under a stage's `defaults`"
    if types := [name for name, kind in STAGE_TYPES.items() if key in kind.__struct_fields__]:
        return f"belongs in a stage of type {' or '.join(types)}"
    if isinstance(value, Mapping) and "type" in value:
        return "looks like a stage, which belongs under `stages`"
    return None
