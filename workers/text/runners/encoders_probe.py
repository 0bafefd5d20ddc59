"""Finds out at load which kinds of media a model takes, and how its encoders can run apart."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from ....transport.values.audio import Audio
from ...model.tolerance import Mismatch, verified
from ...nested import leaves
from ...runtime.device.memory import is_out_of_memory
from ..input.processor import MediaProcessor
from ..messages import ARGUMENTS
from ..sequence import Sequence
from .encoders import encode, intercept, take_features
from .runner import FEATURES, to_model

Examples = dict[str, Sequence | Exception]  # For each kind: a prompt, or why there is none.


class _Reached(BaseException):
    """Stops a forward, and carries the tensors that its decoder was about to get."""


@torch.inference_mode()
def probe_media(model: Any, processor: MediaProcessor) -> Examples:
    """Set the processor's `encodes_alone`, and return examples for the runners' probes."""
    examples: Examples = {}
    for kind in processor.kinds:
        try:
            examples[kind] = _probe(model, processor, kind)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            if kind == "image":  # A processor may want more of a prompt than an example has.
                examples[kind] = error
            else:  # For example, the checkpoint has no such tower.
                processor.disable(kind, f"an example raised {error!r}")
    return examples


def _probe(model: Any, processor: MediaProcessor, kind: str) -> Sequence:
    """Try to encode two unlike items apart, then one, and else leave that to the prompt's read."""
    for count in (2, 1) if intercept(model, kind) else ():
        processor.encodes_alone[kind] = count > 1
        with suppress(Mismatch):
            return _verified_example(model, partial(_example, processor, kind, count), count)
        del processor.encodes_alone[kind]
    example = _example(processor, kind, 1)
    if kind != "image":
        model.generate(**to_model(example.inputs, model), max_new_tokens=1)
    processor.failures.append(f"its encoder's outputs for {ARGUMENTS[kind]} are not cached")
    return example


def _verified_example(model: Any, make: Callable[[], Sequence], count: int) -> Sequence:
    """Return an encoded example, whose features give the decoder what stock gives it."""
    try:
        example = make()
        stock = partial(_decoder_inputs, model, replace(example))
        expected = stock()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise Mismatch from error
    if len(example.unencoded) != count:
        raise Mismatch

    def encoded_apart() -> Any:
        take_features(example, [encode(model, item) for item in example.unencoded])
        return _decoder_inputs(model, example)

    verified(encoded_apart, expected, stock)
    return example


def _decoder_inputs(model: Any, sequence: Sequence) -> Any:
    def stop(decoder: Any, args: Any, kwargs: Any) -> None:
        raise _Reached(leaves((args, kwargs), torch.Tensor))

    decoder, token = model.get_decoder(), FEATURES.set(sequence.features)
    try:
        with decoder.register_forward_pre_hook(stop, with_kwargs=True):
            # A decoder that holds the encoders gets the raw inputs, which would show nothing.
            if decoder not in (model, model.base_model):
                model(**to_model(sequence.inputs, model))
    except _Reached as reached:
        return reached.args[0]
    finally:
        FEATURES.reset(token)
    raise RuntimeError("the model has no separate decoder")


def _example(processor: MediaProcessor, kind: str, count: int) -> Sequence:
    """Return a prompt with small items that differ in size. Flat pictures make few tiles."""
    gradients = Image.radial_gradient("L"), Image.linear_gradient("L")
    pictures = [
        gradient.resize(size).convert("RGB")
        for gradient, size in zip(gradients, [(256, 64), (64, 288)], strict=True)
    ]
    items: dict[str, list[Any]] = {
        "image": pictures,
        "audio": [Audio(np.sin(np.arange(n) ** 2 / n) / 2, 16_000) for n in (8000, 15_000)],
        "video": [[picture, picture.rotate(180)] * 2 for picture in pictures],
    }
    media = processor.decoded({kind: items[kind][:count]}, video_fps=2)
    return processor.sequence(processor.bare_prompt(kind, count), media)
