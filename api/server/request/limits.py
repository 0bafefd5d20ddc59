"""Checks what a request over HTTP gives each stage.

A value must fit the argument's schema, stay within the limits under `serve`, and name no path, URL
or import that the stage might open.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from ...orchestrator.config.references import REQUEST
from ...orchestrator.config.schema import Config
from ...orchestrator.observer import Observer
from ...orchestrator.results import Request
from ...stages.options.common import StageOptions
from ...stages.options.edges import Edge
from ...stages.options.schemas import choices, describe, fits
from ...stages.options.serving import ServeOptions
from ..errors import APIError, invalid

MIN_SIDE = 16  # A smaller side leaves a model no latents.
MAX_SCALE = 1000  # A far larger scale overflows.
# An argument whose name suggests a location.
_LOCATION_NAME = re.compile(
    r"(path|file|filename|dir|directory|folder|url|uri)s?(_|\d|$)"
    r"|(^|_)(link|module|import|checkpoint|ckpt|repo|image|mask|video|audio)s?(_|\d|$)"
)
# The narrower rule for an argument that the config wires to a request input.
_OPENED_NAME = re.compile(
    r"(^|_)((file)?path|file(name)?|dir(ectory)?|folder|ur[li]|image|mask|video|audio)s?$"
)
# An argument for prose, which may well mention a path or a URL.
_TEXT_NAME = re.compile(
    r"(^|_)(prompt|text|input|message|history|caption|lyric|instruction|question|query|story"
    r"|sentence|label|stop)s?(_|\d|$)"
)
# A value that looks like a path, a URL or an import.
_LOCATION = re.compile(r"[/\\]|^[~.]|\w\.[A-Za-z_]|[A-Za-z_]:\S")
_SLICE = 2**16
_NOT_JSON = "the stage takes no value for it that JSON can hold"
_PART_SHAPES = '{"type": "text", "text": …} or {"type": "image", "image": {"$image": URL}}'
# Arguments that multiply a model's batch. A transformers pipeline also takes them in a mapping.
_MULTIPLIERS = ("num_beams", "num_beam_groups", "num_return_sequences", "best_of", "ensemble_size")


def check_request(observer: Observer, config: Config, request: Request) -> None:
    """Raise APIError for the first bad value. `config` is the subgraph that will run."""
    for stage, options in config.stages.items():
        if stage not in config.graph.reads_request and stage not in (request.params or ()):
            continue
        ready, wiring = observer.ready(stage), config.graph.wiring[stage] or {}
        inputs = config.graph.inputs(stage, {REQUEST: request.inputs})
        given = {**(request.params or {}).get(stage, {}), **inputs}
        for name, value in given.items():
            edge = wiring[name].edge if name in wiring else None
            schema = ready.schemas.get(name, {})
            # What a transform or an `each` function makes of the value is not known here.
            if not edge or not (edge.transform or isinstance(edge.each, str)):
                for item in _items(value) if edge and edge.each else [value]:
                    if not fits(item, schema):
                        kinds = describe(schema)
                        raise invalid(name, f"expected {kinds}" if kinds else _NOT_JSON)
            if name in ("messages", "history"):
                _check_parts(name, value)
            allowed = f"{stage}.{name}" in config.serve.allow_paths_in
            if allowed or (name == "lora" and ready.takes_lora):
                continue
            is_path = any(each.get("format") == "path" for each in choices(schema))
            if _may_open(options, name, value, edge=edge, is_path=is_path):
                problem = "it may name a path, a URL or an import; the operator can allow that by"
                raise invalid(name, f"{problem} adding {stage}.{name} to `serve.allow_paths_in`")
        if given:
            _check_limits(config.serve, given, options.defaults, options.makes_media)


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _check_parts(name: str, messages: Any) -> None:
    """Refuse other kinds of content parts, which could carry a URL to a processor or a server."""
    for message in messages if isinstance(messages, list) else ():
        parts = message.get("content") if isinstance(message, dict) else None
        for part in parts if isinstance(parts, list) else ():
            kind = part.get("type") if isinstance(part, dict) else None
            known = kind in ("text", "image", "audio", "video") and part.keys() <= {"type", kind}
            if not known or (kind != "text" and isinstance(part.get(kind), str | dict | list)):
                raise invalid(name, f"a part is {_PART_SHAPES}, or the same for audio or video")


def _may_open(
    options: StageOptions, name: str, value: Any, *, edge: Edge | None, is_path: bool
) -> bool:
    """Whether the stage might open something that the value names."""
    if name in options.forwarded_arguments:
        return bool(value)
    if not options.opens_paths:
        return False
    if options.makes_media or not edge:
        return _names_location("path" if is_path else name, value)
    # The config itself gives this input to the stage, so any text is fine unless it is opened.
    is_opened = is_path or bool(_OPENED_NAME.search(name.lower()))
    return is_opened and not edge.transform and _has_text(value)


def _names_location(name: str, value: Any, in_text: bool = False) -> bool:
    if not isinstance(value, (str, list, dict)):
        return False
    in_text = in_text or _search(_TEXT_NAME, name.lower())
    return _holds_location(value, _search(_LOCATION_NAME, name.lower()), in_text)


def _holds_location(value: Any, by_name: bool, in_text: bool) -> bool:
    if isinstance(value, str):
        return by_name or (not in_text and _search(_LOCATION, value))
    if isinstance(value, dict):
        return any(_names_location(key, item, in_text) for key, item in value.items())
    return isinstance(value, list) and any(_holds_location(v, by_name, in_text) for v in value)


def _has_text(value: Any) -> bool:
    return any(map(_has_text, value)) if isinstance(value, list) else isinstance(value, str)


def _search(pattern: re.Pattern[str], text: str) -> bool:
    """Search in overlapping slices, since one search holds the GIL until it ends."""
    return any(pattern.search(text, at, at + _SLICE + 32) for at in range(0, len(text), _SLICE))


def _check_limits(
    serve: ServeOptions, given: Mapping[str, Any], defaults: Mapping[str, Any], makes_media: bool
) -> None:
    """Check the values that the request sets. The config's own defaults may be higher."""

    def check(name: str, amount: float, option: str) -> None:
        if amount > (limit := getattr(serve, option)):
            message = f"{name}: {amount} is over {option}, which is {limit}"
            raise APIError(400, "over_limit", message, name)

    if "width" in given or "height" in given:
        width, height = (_largest(given.get(n, defaults.get(n))) for n in ("width", "height"))
        check("size", (width or height) * (height or width), "max_pixels")
    for name, value in given.items():
        if name in ("timesteps", "sigmas") and isinstance(value, list | np.ndarray):
            check(name, len(value) if isinstance(value, list) else value.size, "max_steps")
        elif name.endswith("steps") or name == "sigmas":
            check(name, _largest(value), "max_steps")
        elif name in ("num_frames", "video_length"):
            check(name, _largest(value), "max_frames")
        elif name.startswith("audio_") and name.endswith(("_in_s", "_duration")):
            check(name, _largest(value), "max_audio_seconds")
        elif name.endswith("resolution"):
            check(name, _largest(value) * _largest(value), "max_pixels")
        elif name.endswith((*_MULTIPLIERS, "_per_prompt")) or (makes_media and name == "n"):
            check(name, _largest(value), "max_n")
        elif name.endswith(("_kwargs", "_params", "_config")) and isinstance(value, dict):
            _check_limits(serve, value, {}, makes_media=False)
        elif makes_media and name in ("width", "height") and 0 < _largest(value) < MIN_SIDE:
            raise invalid(name, f"expected at least {MIN_SIDE}")
        elif makes_media and name.endswith(("scale", "strength")) and _largest(value) > MAX_SCALE:
            raise invalid(name, f"expected a number from {-MAX_SCALE} to {MAX_SCALE}")
        elif makes_media and name == "image":  # An edit takes its size from the picture.
            for image in _items(value):
                if isinstance(image, Image.Image):
                    check(name, image.width * image.height, "max_pixels")


def _largest(value: Any) -> float:
    """Return the largest magnitude in a number, a list or an array, or 0 if there is none."""
    if isinstance(value, list):
        return max(map(_largest, value), default=0)
    if isinstance(value, np.ndarray) and value.size and value.dtype.kind in "iuf":
        return float(np.nan_to_num(np.abs(value.astype(float)), nan=np.inf).max())
    return abs(value) if isinstance(value, int | float) else 0
