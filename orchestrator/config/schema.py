"""Checks a pipeline's description and turns it into a `Config`, without loading any model.

Each error message starts with the file and the key at fault, as in
`pipeline.yaml: stages.writer.dtype: ...`.
"""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import structs

from ...stages.options.common import StageOptions, check_names, size_in_bytes
from ...stages.options.convert import convert
from ...stages.options.launch import Site
from ...stages.options.serving import Route, ServeOptions
from ...stages.options.sessions import SessionOptions
from ...stages.pickles import Pickle
from ...stages.types import STAGE_TYPES, stage_type
from ...stages.types.text import TextRequest
from ...transport.errors import ConfigError, InvalidRequest, a_stage, unknown
from ...transport.messages import Signature
from .calls import not_run
from .document import PipelineConfig
from .graph import Graph
from .loading import ConfigLike, Source, read_source
from .references import REQUEST, parse


@dataclass(frozen=True)
class Config:
    """A checked pipeline, with its paths resolved. `origin` names its source in error messages."""

    origin: str
    stages: dict[str, StageOptions]
    graph: Graph
    outputs: list[str]
    max_requests: int
    max_active: int | None
    drain_timeout: float
    serve: ServeOptions
    sessions: SessionOptions
    result_cache: Path | None
    result_cache_size: int
    pickles: list[Pickle]  # The options only name these, which must live as long.

    def check_signature(self, name: str, signature: Signature) -> None:
        """Check what the config passes to a stage against what the stage takes."""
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
    """Read and check a pipeline's description. Raises ConfigError."""
    source = read_source(config)
    with _prefixed(f"{source.origin}: "):
        document, stages = _document(source), {}
        for name, data in document.stages.items():
            written = _stage(name, data, source.folder, document.launcher)
            stages[name] = _resolved(name, written, source.folder)
        graph = Graph(stages)
        for name in document.outputs or ():
            _check_stage("outputs", name, stages)
            if name in graph.only_called:
                raise ConfigError(f"outputs: {not_run(name)}")
        with _prefixed("sessions."):
            sessions = (document.sessions or SessionOptions()).resolved()
        cache_size = document.result_cache_size or "10GiB"
        checked = Config(
            origin=source.origin,
            stages=stages,
            graph=graph,
            outputs=list(graph.stages) if document.outputs is None else document.outputs,
            max_requests=document.max_requests,
            max_active=document.max_active,
            drain_timeout=document.drain_timeout,
            serve=_serve(document.serve or ServeOptions(), stages, source.folder),
            sessions=sessions,
            pickles=source.pickles,
            result_cache=_cache_folder(document, source.folder),
            result_cache_size=size_in_bytes("result_cache_size", cache_size),
        )
    for name, options in stages.items():
        checked.check_signature(name, options.signature() or Signature(frozenset(), takes_any=True))
    return checked


def load_stage(config: ConfigLike, name: str) -> tuple[StageOptions, StageOptions]:
    """Return one stage's options as they are written, and as resolved to run on this machine.

    The other stages are not checked, so their files need not be on this machine."""
    source = read_source(config)
    with _prefixed(f"{source.origin}: "):
        stages = _document(source).stages
        if name not in stages:
            raise ConfigError(unknown("stage", name, stages))
        written = _stage(name, stages[name], source.folder, None, runs_here=True)
        if written.run_site.launcher == "ray" or written.inline:
            option = f"stages.{name}.{'inline' if written.inline else 'launcher'}"
            raise ConfigError(f"{option}: `omnistage stage` starts a process on this machine")
        unset = dict.fromkeys(filter(written.is_ours, Site.__struct_fields__))
        return written, _resolved(name, structs.replace(written, **unset), source.folder)


@contextmanager
def _prefixed(prefix: str, *, is_parent_key: bool = False) -> Iterator[None]:
    """Put `prefix` before the message of a ConfigError.

    A parent key is joined with a dot to a message that starts with a key of its own."""
    try:
        yield
    except ConfigError as error:
        if is_parent_key:
            prefix += "." if re.match(r"[\w.\[\]-]+: ", str(error)) else ": "
        raise ConfigError(f"{prefix}{error}") from error.__cause__


def _document(source: Source) -> PipelineConfig:
    if not isinstance(source.data, Mapping):
        raise ConfigError("expected a mapping with the key `stages`")
    for key, value in source.data.items():
        if key not in PipelineConfig.__struct_fields__ and (hint := _where_it_belongs(key, value)):
            raise ConfigError(f"{key}: {hint}")
    document = convert(source.data, PipelineConfig, ConfigError)
    if not document.stages:
        raise ConfigError("stages: there are none; a pipeline needs at least one")
    return document


def _stage(
    name: str, data: Any, folder: Path, launcher: str | None, *, runs_here: bool = False
) -> StageOptions:
    """Convert a stage's mapping to its type's options. `launcher` is the top-level one."""
    if name == REQUEST or not re.fullmatch(r"\w[\w-]{0,39}", name):
        raise ConfigError(
            f"stages: {name!r} cannot name a stage: use up to 40 letters, digits, _ and -, "
            f"and not {REQUEST!r}"
        )
    with _prefixed(f"stages.{name}", is_parent_key=True):
        if not isinstance(data, Mapping):
            hint = _where_it_belongs(name, data)
            raise ConfigError(
                "expected a mapping of options" + (f"; `{name}` {hint}" if hint else "")
            )
        if "type" not in data:
            raise ConfigError(f"missing `type`: one of {', '.join(STAGE_TYPES)}")
        try:
            kind = stage_type(str(data["type"]), folder)
        except ConfigError as error:
            raise ConfigError(f"type: {str(error).removeprefix('type: ')}") from error.__cause__
        # A key with nothing after it, as when its entries are commented out, counts as absent.
        fields = kind.__struct_fields__
        given = {
            k: v for k, v in data.items() if k != "type" and (v is not None or k not in fields)
        }
        address = given.get("address") if kind.is_ours("address") else None
        for one_per_replica in (given.get("per_replica"), address):
            if isinstance(one_per_replica, list) and one_per_replica:
                given.setdefault("replicas", len(one_per_replica))
        if address is not None and not runs_here:  # The config on its machine says what it runs.
            required = (f.name for f in structs.fields(kind) if f.required and f.type is str)
            given = dict.fromkeys(required, "") | given
        if launcher and kind.is_ours("launcher") and address is None and not given.get("inline"):
            given.setdefault("launcher", launcher)
        for key in given:
            if key not in fields and (hint := _where_it_belongs(key, None)):
                raise ConfigError(f"{key}: not an option of {a_stage(data['type'])}; it {hint}")
        if isinstance(given.get("replicas"), list):
            raise ConfigError("replicas: is a number; a list of their options is `per_replica`")
        return convert(given, kind, ConfigError)


def _resolved(name: str, options: StageOptions, folder: Path) -> StageOptions:
    with _prefixed(f"stages.{name}", is_parent_key=True):
        if options.run_site.address:  # An attached stage's model is checked where it runs.
            return StageOptions.resolved(options, folder)
        return options.resolved(folder)


def _cache_folder(document: PipelineConfig, folder: Path) -> Path | None:
    if document.result_cache is None:
        if document.result_cache_size is not None:
            raise ConfigError("result_cache_size: has no effect without `result_cache`")
        return None
    if not str(document.result_cache).strip():
        raise ConfigError("result_cache: expected a folder")
    return folder / os.path.expanduser(document.result_cache)


@_prefixed("serve.")
def _serve(serve: ServeOptions, stages: Mapping[str, StageOptions], folder: Path) -> ServeOptions:
    """Check that the `serve` section names only stages and outputs that exist."""
    for name, route in structs.asdict(serve.routes).items():
        if not isinstance(route, Route):
            continue
        if route.stage is not None:
            _check_stage(f"routes.{name}.stage", route.stage, stages)
        if route.revised_prompt is not None and name not in ("images", "videos"):
            raise ConfigError(f"routes.{name}.revised_prompt: only images and videos have one")
        for key, source in (("output", route.output), ("revised_prompt", route.revised_prompt)):
            with _prefixed(f"routes.{name}.{key}: "):
                if source is not None and parse(source, stages).origin == REQUEST:
                    raise ConfigError("expected a stage's output")
        for field, target in route.fields.items():
            _check_argument(f"routes.{name}.fields.{field}", target, [*stages, REQUEST])
    for target in serve.allow_paths_in:
        _check_argument("allow_paths_in", target, stages)
    return serve.resolved(folder)


def _check_stage(key: str, stage: str, stages: Collection[str]) -> None:
    if stage not in stages:
        raise ConfigError(f"{key}: {unknown('stage', stage, stages)}")


def _check_argument(key: str, target: str, stages: Collection[str]) -> None:
    stage, _, name = target.partition(".")
    _check_stage(key, stage, stages)
    if not name.isidentifier():
        raise ConfigError(f"{key}: {target!r} is not STAGE.NAME")


def _where_it_belongs(key: Any, value: Any) -> str | None:
    """Return a hint for a key that is valid somewhere else in a config."""
    diffusion = ("n", "num_inference_steps", "guidance_scale", "height", "width", "negative_prompt")
    if key in PipelineConfig.__struct_fields__:
        return "belongs at the top level"
    if key in ServeOptions.__struct_fields__ and key != "model":
        return "belongs under `serve`"
    if key in SessionOptions.__struct_fields__:
        return "belongs under `sessions`"
    if key in TextRequest.__struct_fields__ or key in diffusion:
        return "belongs under a stage's `defaults`"
    if types := [name for name, kind in STAGE_TYPES.items() if key in kind.__struct_fields__]:
        return f"belongs in a stage of type {' or '.join(types)}"
    if isinstance(value, Mapping) and "type" in value:
        return "looks like a stage, which belongs under `stages`"
    return None
