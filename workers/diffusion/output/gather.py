"""Builds a request's output from its finished runs."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from ....stages.types.diffusion import DEFAULT_FPS
from ....transport.codec import Codec
from ....transport.errors import StageError
from ..arguments import SIDES
from ..pipeline import extras, media
from ..run import Run
from ..truncation import warnings_of
from .tracing import TracedRun

_SAFETY_FLAGS = ("nsfw_content_detected", "nsfw_detected")  # Pipelines use either name.


def gather(runs: list[Run], given: Mapping[str, Any], warnings: list[str]) -> dict[str, Any]:
    """Return the fields of the stage's output, and add to the request's `warnings`.

    `given` has the request's inputs and parameters."""
    output: dict[str, Any] = {"images": [], "seeds": []}
    for run in runs:
        lists, others = media(run.result), extras(run.result)
        if not lists and not others:
            raise StageError(f"the pipeline's {type(run.result).__name__} has no named outputs")
        lists["seeds"] = [run.seed] * len(next(iter(lists.values()), [None]))
        for name in _SAFETY_FLAGS:
            if name in others:
                lists["nsfw_content_detected"] = [bool(flag) for flag in others.pop(name)]
        if isinstance(run, TracedRun):
            lists |= run.outputs()
        for name, items in lists.items():
            output.setdefault(name, []).extend(items)
        for name, value in others.items():
            if Codec().measure(value, 0)[0]:
                output.setdefault("extra", {}).setdefault(name, []).append(value)
            else:
                kind = type(value).__name__
                run.warnings.append(f"the output {name!r} was left out: this {kind} cannot be sent")
        warnings += [text for text in dict.fromkeys(warnings_of(run)) if text not in warnings]

    if isinstance(prompt := given.get("prompt"), str):
        output["prompt"] = prompt
    arguments = runs[0].pipeline.defaults | dict(given)
    if arguments.get("output_type") != "latent":
        if "video" in output:
            output["fps"] = arguments.get("fps") or arguments.get("frame_rate") or DEFAULT_FPS
        if "audio" in output:
            stated = extras(runs[0].result).get("sampling_rate")
            output["sample_rate"] = stated or runs[0].pipeline.sample_rate
        warnings += _size_warnings(output, given)
    return output


def _size_warnings(output: dict[str, Any], given: Mapping[str, Any]) -> Iterator[str]:
    """Report each size and length that the pipeline rounded to what its models take."""
    picture = output["video"][0][0] if output.get("video") else next(iter(output["images"]), None)
    if not (size := _width_and_height(picture)):
        return
    made = dict(zip(SIDES, size, strict=True))
    if output.get("video"):
        made["num_frames"] = len(output["video"][0])
    for name, value in made.items():
        if given.get(name) not in (None, value):
            yield f"{name} {given[name]} became {value}"
    if isinstance(image := given.get("image"), Image.Image) and not any(map(given.get, SIDES)):
        factor = size[0] // image.width  # An upscaler's whole factor needs no warning.
        if size != (image.width * factor, image.height * factor):
            yield f"an image of {image.width}x{image.height} gave one of {size[0]}x{size[1]}"


def _width_and_height(picture: Any) -> tuple[int, ...]:
    if isinstance(picture, np.ndarray | torch.Tensor) and picture.ndim == 3:
        return (picture.shape[:2] if isinstance(picture, np.ndarray) else picture.shape[1:])[::-1]
    return picture.size if isinstance(picture, Image.Image) else ()
