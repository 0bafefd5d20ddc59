"""Gives a `ModularPipeline` the kind of `__call__` that other diffusers pipelines have.

A modular pipeline's own takes any keyword and returns all of its intermediate state. Its blocks
declare the inputs and the outputs, so the signature and the result are built from those."""

import inspect
import re
from typing import Any

from diffusers import ModularPipeline
from PIL.Image import Image

from ..model.wrapping import Function

# Blocks often declare no type, or only one item's where they also take a list. These are the types
# that arguments with such names have in other pipelines.
_USUAL_TYPES = {
    r"height|width": int,
    r"(negative_)?prompt(_\d)?": str,
    r"(\w+_)?image|video": Image | list[Image],
    r"control_guidance_(start|end)|controlnet_conditioning_scale": float | list[float],
}


def declared_call(pipe: ModularPipeline) -> Function:
    """Return a `__call__` whose parameters are the blocks' inputs, and which returns their outputs.

    No parameter is required, because the blocks that a request selects decide what it needs."""
    blocks, stock = pipe.blocks, type(pipe).__call__
    outputs = [each.name for each in blocks.outputs if each.name]

    def call(self: ModularPipeline, **arguments: Any) -> Any:
        return stock(self, output=outputs, **arguments)

    own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    inputs = {each.name: _parameter(each) for each in blocks.inputs if each.name}
    vars(call).update(__signature__=inspect.Signature([own, *inputs.values()]), outputs=outputs)
    return call


def _parameter(declared: Any) -> inspect.Parameter:
    name, default = declared.name, declared.default
    annotation = declared.type_hint or inspect.Parameter.empty
    if not declared.type_hint and type(default) in (bool, int, float, str):
        annotation = type(default)
    if annotation in (inspect.Parameter.empty, Image, float):
        usual = (kind for pattern, kind in _USUAL_TYPES.items() if re.fullmatch(pattern, name))
        annotation = next(usual, annotation)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )
