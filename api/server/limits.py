"""What a request over HTTP may give a stage: values of the right kind, within the limits, and no
name of anything on the server or beyond it."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image

from ..orchestrator.config.references import REQUEST
from ..orchestrator.config.schema import Config
from ..orchestrator.observe.observer import Observer
from ..stages.options.schemas import Schema, choices
from ..stages.options.serving import ServeOptions
from ..stages.types.diffusion import DiffusionOptions
from ..stages.types.openai import OpenAIOptions
from ..stages.types.task import TaskOptions
from ..stages.types.text import TextOptions
from ..transport.values.audio import Audio
from .errors import Refusal, invalid

MIN_SIDE = 16  # less leaves a model no latents
MAX_SCALE = 1000  # far more overflows
_OPEN_NOTHING = (TextOptions, OpenAIOptions, TaskOptions)  # their engines see to that
_PLACE_NAME = re.compile(
    r"(path|file|filename|dir|directory|folder|url|uri)s?(_|\d|$)"
    r"|(^|_)(link|module|import|checkpoint|ckpt|repo|image|mask|video|audio)s?(_|\d|$)"
)
_OPENED_NAME = re.compile(
    r"(^|_)((file)?path|file(name)?|dir(ectory)?|folder|ur[li]|image|mask|video|audio)s?$"
)
_TEXT_NAME = re.compile(
    r"(^|_)(prompt|text|input|message|history|caption|lyric|instruction|question|query|story"
    r"|sentence|label|stop)s?(_|\d|$)"
)
_PLACE = re.compile(r"[/\\]|^[~.]|\w\.[A-Za-z_]|[A-Za-z_]:\S")
_SLICE = 2**16
# Arguments that multiply a model's batch. A transformers pipeline also takes them in a mapping.
_MULTIPLIERS = (
    "num_beams", "num_beam_groups", "num_return_sequences", "best_of", "ensemble_size",
    "_per_prompt",
)  # fmt: skip
_TYPES: dict[str, tuple[type, ...]] = {
    "null": (type(None),),
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
    "string": (str,),
    "array": (list,),
    "object": (dict,),
    "$image": (Image.Image,),
    "$audio": (Audio,),
    "$bytes": (bytes,),
    "$array": (np.ndarray,),
}


def check(
    omni: Observer, config: Config, inputs: dict[str, Any], params: Mapping[str, Mapping[str, Any]]
) -> None:
    """`config` is the part of the pipeline that will run."""
    serve = config.serve
    for stage, options in config.stages.items():
        ready, wiring = omni.ready(stage), config.graph.wiring[stage] or {}
        given = {**params.get(stage, {}), **config.graph.inputs(stage, {REQUEST: inputs})}
        known = ready.schemas
        for name, value in given.items():
            edge = wiring[name].edge if name in wiring else None
            if not edge or not (edge.transform or isinstance(edge.each, str)):
                for item in value if edge and edge.each and isinstance(value, list) else [value]:
                    _check_kind(name, item, known.get(name, {}))
            if name in ("messages", "history"):
                _check_parts(name, value)
            if f"{stage}.{name}" in serve.allow_paths_in or (name == "lora" and ready.takes_lora):
                continue
            typed = any(each.get("format") == "path" for each in choices(known.get(name, {})))
            if isinstance(options, _OPEN_NOTHING):
                named = isinstance(options, OpenAIOptions) and name == "extra_body" and value
            elif isinstance(options, DiffusionOptions) or not edge:
                named = _names_a_place("path" if typed else name, value)
            else:  # the config gives this input to the function, so it may be any text
                opens = not edge.transform and (typed or _OPENED_NAME.search(name.lower()))
                named = opens and _is_text(value)
            if named:
                problem = "it may name a path, a URL or an import; the operator can allow that by"
                raise invalid(name, f"{problem} adding {stage}.{name} to `serve.allow_paths_in`")
        if given:
            _check_limits(serve, given, options.defaults, isinstance(options, DiffusionOptions))


def _check_kind(name: str, value: Any, schema: Schema) -> None:
    if not _fits(value, schema):
        kinds = [_described(each) for each in choices(schema) if each.get("type") != "null"]
        problem = f"expected {' or '.join(filter(None, kinds))}" if any(kinds) else None
        raise invalid(name, problem or "the stage takes no value for it that JSON can hold")


def _fits(value: Any, schema: Schema) -> bool:
    if "anyOf" in schema:
        return any(_fits(value, each) for each in schema["anyOf"])
    if "type" not in schema:
        return value in schema["enum"] if "enum" in schema else "not" not in schema
    kind = schema.get("required", [schema["type"]])[0]
    if not isinstance(value, _TYPES[kind]) or (isinstance(value, bool) and kind != "boolean"):
        return False
    items = value if isinstance(value, list) and schema.get("items") else ()
    return all(_fits(item, schema["items"]) for item in items)


def _described(schema: Schema) -> str:
    if "enum" in schema:
        return " or ".join(map(repr, schema["enum"]))
    if "required" in schema:
        return f'{{"{schema["required"][0]}": URL}}'
    if schema.get("items"):
        inner = " or ".join(filter(None, map(_described, choices(schema["items"]))))
        return inner and f"array of {inner}"
    return str(schema.get("type", ""))


def _check_parts(name: str, messages: Any) -> None:
    """A part of another kind could carry a URL to a model's processor or to a remote server."""
    for message in messages if isinstance(messages, list) else ():
        parts = message.get("content") if isinstance(message, dict) else None
        for part in parts if isinstance(parts, list) else ():
            kind = part.get("type") if isinstance(part, dict) else None
            known = kind in ("text", "image", "audio") and part.keys() <= {"type", kind}
            if known and (kind == "text" or not isinstance(part.get(kind), str | dict | list)):
                continue
            shapes = '{"type": "text", "text": …} or {"type": "image", "image": {"$image": URL}}'
            raise invalid(name, f"a part is {shapes}, or the same for audio")


def _names_a_place(name: str, value: Any, in_text: bool = False) -> bool:
    if not isinstance(value, (str, list, dict)):
        return False
    in_text = in_text or _has(_TEXT_NAME, name.lower())
    return _holds_a_place(value, _has(_PLACE_NAME, name.lower()), in_text)


def _holds_a_place(value: Any, named: bool, in_text: bool) -> bool:
    if isinstance(value, str):
        return named or (not in_text and _has(_PLACE, value))
    if isinstance(value, dict):
        return any(_names_a_place(key, part, in_text) for key, part in value.items())
    return isinstance(value, list) and any(_holds_a_place(part, named, in_text) for part in value)


def _is_text(value: Any) -> bool:
    return any(map(_is_text, value)) if isinstance(value, list) else isinstance(value, str)


def _has(pattern: re.Pattern[str], text: str) -> bool:
    """Search in overlapping slices, since one search holds the GIL until it ends."""
    return any(pattern.search(text, at, at + _SLICE + 32) for at in range(0, len(text), _SLICE))


def _check_limits(
    serve: ServeOptions, given: Mapping[str, Any], defaults: Mapping[str, Any], paints: bool
) -> None:
    """Of what the request sets. The config's own defaults may be higher."""

    def most(name: str) -> float:
        return max(_numbers(given.get(name, defaults.get(name))), default=0)

    def check(name: str, amount: float, option: str) -> None:
        if amount > (limit := getattr(serve, option)):
            message = f"{name}: {amount} is over {option}, which is {limit}"
            raise Refusal(400, "over_limit", message, name)

    if "width" in given or "height" in given:
        width, height = most("width"), most("height")
        check("size", (width or height) * (height or width), "max_pixels")
    for name, value in given.items():
        if name.endswith("steps") or name == "sigmas":
            listed = name in ("timesteps", "sigmas") and isinstance(value, list | np.ndarray)
            count = len(value) if isinstance(value, list) else getattr(value, "size", 0)
            check(name, count if listed else most(name), "max_steps")
        elif name in ("num_frames", "video_length"):
            check(name, most(name), "max_frames")
        elif name.startswith("audio_") and name.endswith(("_in_s", "_duration")):
            check(name, most(name), "max_audio_seconds")
        elif name.endswith("resolution"):
            check(name, most(name) * most(name), "max_pixels")
        elif name.endswith(_MULTIPLIERS) or (paints and name == "n"):
            check(name, most(name), "max_n")
        elif name.endswith(("_kwargs", "_params", "_config")) and isinstance(value, dict):
            _check_limits(serve, value, {}, paints=False)
        elif paints and name in ("width", "height") and 0 < most(name) < MIN_SIDE:
            raise invalid(name, f"expected at least {MIN_SIDE}")
        elif paints and name.endswith(("scale", "strength")) and most(name) > MAX_SCALE:
            raise invalid(name, f"expected a number from {-MAX_SCALE} to {MAX_SCALE}")
        elif paints and name == "image":  # an edit takes its size from the picture
            for image in value if isinstance(value, list) else [value]:
                if isinstance(image, Image.Image):
                    check(name, image.width * image.height, "max_pixels")


def _numbers(value: Any) -> Iterator[float]:
    if isinstance(value, list):
        for part in value:
            yield from _numbers(part)
    elif isinstance(value, int | float):
        yield abs(value)
    elif isinstance(value, np.ndarray) and value.size and value.dtype.kind in "iuf":
        yield float(np.nan_to_num(np.abs(value.astype(float)), nan=np.inf).max())
