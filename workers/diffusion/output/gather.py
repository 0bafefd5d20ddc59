"""Gathers a request's output from its finished runs."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from ....stages.types.diffusion import DEFAULT_FPS, Wishes
from ....transport.codec import Codec
from ....transport.errors import StageError
from .. import truncation
from ..arguments import SIDES
from ..pipeline import extras, media
from ..run import Run
from .tracing import TracedRun

_VERDICTS = ("nsfw_content_detected", "nsfw_detected")


def gather(
    runs: list[Run], wishes: Wishes, given: Mapping[str, Any], warnings: list[str]
) -> dict[str, Any]:
    output: dict[str, Any] = {"images": [], "seeds": []}
    for run in runs:
        parts, rest = media(run.result), extras(run.result)
        if not parts and not rest:
            raise StageError(f"the pipeline's {type(run.result).__name__} has no named outputs")
        parts["seeds"] = [run.seed] * len(next(iter(parts.values()), [None]))
        for name in _VERDICTS:
            if name in rest:
                parts["nsfw_content_detected"] = [bool(flag) for flag in rest.pop(name)]
        if isinstance(run, TracedRun):
            if wishes.return_latents:
                parts["latents"] = run.latents()
            if wishes.return_trajectory_latents or wishes.return_trajectory_decoded:
                parts["trajectories"] = run.trajectories()
        for name, items in parts.items():
            output.setdefault(name, []).extend(items)
        for name, value in rest.items():
            if Codec().measure(value, 0)[0]:
                output.setdefault("extra", {}).setdefault(name, []).append(value)
            else:
                kind = type(value).__name__
                run.warnings.append(f"the output {name!r} was left out: this {kind} cannot be sent")
        warnings += [
            text for text in dict.fromkeys(truncation.warnings_of(run)) if text not in warnings
        ]

    if isinstance(prompt := given.get("prompt"), str):
        output["prompt"] = prompt
    pipeline = runs[0].pipeline
    settled = pipeline.defaults | dict(given)
    if settled.get("output_type") != "latent":
        if "video" in output:
            output["fps"] = settled.get("fps") or settled.get("frame_rate") or DEFAULT_FPS
        if "audio" in output:
            output["sample_rate"] = pipeline.sample_rate
        warnings += _size_changes(output, given)
    return output


def _size_changes(output: dict[str, Any], given: Mapping[str, Any]) -> Iterator[str]:
    """Pipelines round sizes and lengths to what their models take."""
    size = _size(output)
    made = dict(zip(SIDES, size, strict=False))
    if size and output.get("video"):
        made["num_frames"] = len(output["video"][0])
    for name, value in made.items():
        if given.get(name) not in (None, value):
            yield f"{name} {given[name]} became {value}"
    image = given.get("image")
    if size and isinstance(image, Image.Image) and not any(map(given.get, SIDES)):
        factor = size[0] // image.width  # an upscaler's is no surprise
        if size != (image.width * factor, image.height * factor):
            yield f"an image of {image.width}x{image.height} gave one of {size[0]}x{size[1]}"


def _size(output: dict[str, Any]) -> tuple[int, ...]:
    picture = output["video"][0][0] if output.get("video") else next(iter(output["images"]), None)
    if isinstance(picture, Image.Image):
        return picture.size
    if isinstance(picture, np.ndarray | torch.Tensor) and picture.ndim == 3:
        return (picture.shape[:2] if isinstance(picture, np.ndarray) else picture.shape[1:])[::-1]
    return ()
