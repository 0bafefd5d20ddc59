"""Derives requests from the warm-up example that differ from it as real requests would."""

import math
from typing import Any

import torch
from PIL import Image, ImageOps

from ...nested import leaves, map_leaves
from ..pipeline import Pipeline, is_guidance

_OTHER_PROMPT = "noon desert sky"


def variants(pipeline: Pipeline, example: dict[str, Any]) -> list[tuple[dict[str, Any], bool]]:
    """Return changes to the example, from the most unlike it to none at all.

    Each comes with whether it changes the example's prompt, pictures and embeddings."""
    numbers = {
        name: value + 1 if is_guidance(name) else math.ceil(value * 4 / 3)
        for name, value in (pipeline.defaults | example).items()
        if isinstance(value, int | float)
        and ((is_guidance(name) and value > 1) or name.endswith("num_inference_steps"))
    }
    inputs = reworded(example)
    for name, value in example.items():
        if "mask" not in name and any(map(_can_mirror, leaves(value))):
            inputs[name] = map_leaves(value, lambda v: _mirrored(v) if _can_mirror(v) else v)
    varied = [inputs | {"prompt": _OTHER_PROMPT} | numbers] if "prompt" in inputs else []
    varied += [inputs | numbers, inputs] if inputs and numbers else [inputs] * bool(inputs)
    plain = [numbers, {}] if numbers else [{}]
    return [(changes, True) for changes in varied] + [(changes, not inputs) for changes in plain]


def reworded(example: dict[str, Any]) -> dict[str, Any]:
    """Return another prompt of the same length, if the example has a prompt."""
    prompt = example.get("prompt")
    return {"prompt": " ".join(reversed(prompt.split()))} if isinstance(prompt, str) else {}


def _can_mirror(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_floating_point() and value.ndim > 1
    return isinstance(value, Image.Image)


def _mirrored(value: Any) -> Any:
    """Return another picture or embedding of the same size."""
    return value.flip(-1) if isinstance(value, torch.Tensor) else ImageOps.mirror(value)
