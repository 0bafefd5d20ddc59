"""Reads what a stock pipeline is made of, what it takes and what it returns."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any

import numpy as np
import torch
from diffusers import DiffusionPipeline
from diffusers.configuration_utils import FrozenDict

from ...stages.options.schemas import NOTHING, Schema, arguments_of, choices, schema_of
from ...stages.types.diffusion import Wishes
from ...transport.messages import Signature
from ..model.copies import private_copies
from ..model.engine import global_generators
from .arguments import SIDES, as_annotated, as_pictures, kinds_of, resized
from .calls import subclass
from .merge import TIME_ARGUMENTS

_COUNTS = (
    "num_images_per_prompt",
    "num_videos_per_prompt",
    "num_waveforms_per_prompt",
    "batch_size",
)
_MEDIA = {
    "images": "images",
    "frames": "video",
    "videos": "video",
    "audios": "audio",
    "audio": "audio",
}
_OF_VIDEO = {"num_frames", "video", "video_length", "frames"}
_RATES = ("output_sampling_rate", "sampling_rate", "sample_rate")


class Pipeline:
    def __init__(self, pipe: Any, device: torch.device) -> None:
        self.device = device
        self.components: dict[str, Any] = {
            name: c for name, c in pipe.components.items() if isinstance(c, torch.nn.Module)
        }
        self.modules = list(self.components.values())
        self.denoisers = denoisers_of(pipe)
        self.text_encoders = {n: m for n, m in self.components.items() if "text_encoder" in n}
        self.has_decoder = any(hasattr(module, "decode") for module in self.modules)
        self.sample_rate = _sample_rate(self.components)
        vae = getattr(self.components.get("vae"), "config", None)
        self._takes_alpha = 4 in (getattr(vae, n, 3) for n in ("in_channels", "input_channels"))
        self.global_generators = global_generators(device)

        # How its runs take their forwards.
        self.parks = True
        self.scopes: list[Callable[[list[Any]], AbstractContextManager[None]]] = []
        self.step_key: Callable[[int], Hashable] = lambda step: None
        self.activate: Callable[[Any], None] = lambda lora: None
        self.default_lora: Any = ()
        self.adapts: Callable[[Any], bool] = has_adapters
        self.adopt(pipe)

    def adopt(self, pipe: Any) -> None:
        """Runs call this from now on. It has no models but the first one's."""
        self.pipe = pipe
        self.settle()
        # Named parameters only: **kwargs would swallow any misspelling.
        named = {
            name: p
            for name, p in inspect.signature(pipe.__call__).parameters.items()
            if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
        }
        self.takes_generator = "generator" in named
        self.makes_video = bool(_OF_VIDEO & named.keys())
        self.count_argument = next((name for name in _COUNTS if name in named), None)
        self._parameters = {
            name: p
            for name, p in named.items()
            if name not in ("generator", "return_dict", self.count_argument)
            and not name.startswith("callback")
        }
        self._own = {"seed", "n"} | Wishes.__struct_fields__ - self._parameters.keys()
        if not self.makes_video:
            self._own.discard("fps")
        # Without these arguments, the output has the size of the input picture.
        self._sides = {*SIDES} if "image" in named and not named.keys() & SIDES else set()
        self.takes_lora = "lora" in self._own
        given = self._parameters.items()
        self.defaults = {n: p.default for n, p in given if isinstance(p.default, int | float | str)}
        self.signature = Signature(
            frozenset({*self._own, *self._sides, *self._parameters}),
            required=frozenset(name for name, p in given if p.default is p.empty),
            numbers=frozenset(name for name, p in given if kinds_of(p.annotation) <= {int, float}),
        )

    @property
    def makes(self) -> str:
        return "video" if self.makes_video else "audio" if self.sample_rate else "image"

    @property
    def has_usual_step(self) -> bool:
        step = getattr(self.scheduler, "step", None)
        takes = inspect.signature(step).parameters if step else {}
        return {"model_output", "timestep", "sample"}.issubset(takes)

    @property
    def schemas(self) -> dict[str, Schema]:
        """What a server lets a request give it."""
        ours = {name: each for name, each in arguments_of(Wishes).items() if name in self._own}
        if "preview_every" in ours and (self.makes == "audio" or not self.has_usual_step):
            ours["preview_every"] = NOTHING
        theirs = arguments_of(self.pipe.__call__)
        for name, schema in theirs.items():
            if "prompt" in name and {"type": "string"} in choices(schema):  # a list is a batch
                theirs[name] = schema_of(str | None)
            elif name == "output_type":
                theirs[name] = {"enum": ["pil", "np", "pt", "latent"]}
        return theirs | ours | dict.fromkeys(self._sides, schema_of(int | None))

    def settle(self) -> None:
        """Takes the shared model as it is now for the state that every call must leave it in."""
        pipe = self.pipe
        self.scheduler: Any = getattr(pipe, "scheduler", None)
        self._dtypes = [(m, m.dtype) for m in self.modules if hasattr(m, "dtype")]
        self._first_dtypes = [(m, w.dtype) for m in self.modules for w in islice(m.parameters(), 1)]
        layers = [layer for module in self.modules for layer in module.modules()]
        self._processors = [(x, x.processor) for x in layers if hasattr(x, "set_processor")]
        # Both of these walk every module of every component, at every call.
        members = {"_execution_device": pipe._execution_device}
        hooks = (x._diffusers_hook.hooks.values() for x in layers if hasattr(x, "_diffusers_hook"))
        self.has_stateful_hooks = any(hook._is_stateful for each in hooks for hook in each)
        if not self.has_stateful_hooks and not getattr(pipe, "_all_hooks", None):
            members["maybe_free_model_hooks"] = lambda _: None
        self._class = subclass(type(pipe), **members)

    def wishes(self, given: dict[str, Any]) -> Wishes:
        return Wishes(**{name: value for name, value in given.items() if name in self._own})

    def arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        """For `__call__`. Tensors arrive on the CPU."""
        arguments = {}
        for name, value in given.items():
            if name in self._own or name in self._sides:
                continue
            value = as_pictures(name, value, keeps_alpha=self._takes_alpha)
            value = as_annotated(name, value, self._parameters[name].annotation)
            if name.endswith(("kv_cache", "hidden_states")):
                value = self._placed(value, cast=True)
            elif "embeds" in name or "latents" in name or name.endswith("attention_mask"):
                value = self._placed(value, cast=name.endswith("embeds"))
            arguments[name] = value
        if any(map(given.get, self._sides)):
            return resized(arguments, given.get("width"), given.get("height"))
        return arguments

    def _placed(self, value: Any, cast: bool) -> Any:
        if isinstance(value, list):
            return [self._placed(each, cast) for each in value]
        if isinstance(value, dict):
            return {name: self._placed(each, cast) for name, each in value.items()}
        if not isinstance(value, torch.Tensor):
            return value
        cast = cast and value.is_floating_point()
        dtypes = (getattr(each, "dtype", None) for each in self.denoisers.values())
        return value.to(self.device, next(dtypes, None) if cast else None)

    def with_few_steps(self, arguments: dict[str, Any], steps: int) -> dict[str, Any]:
        if "num_inference_steps" not in self._parameters:
            return arguments
        # An image-to-image pipeline takes only this fraction of its steps.
        strength = arguments.get("strength", self.defaults.get("strength"))
        fraction = strength if isinstance(strength, int | float) and strength > 0 else 1
        return arguments | {"num_inference_steps": math.ceil(steps / fraction)}

    def private_copy(self, progress_bar: Callable[..., Any]) -> Any:
        """A pipeline for one call, which shares only the weights."""
        pipe, *inside = private_copies(self.pipe, FrozenDict)
        for each in [pipe, *(each for each in inside if isinstance(each, DiffusionPipeline))]:
            vars(each)["progress_bar"] = progress_bar
        object.__setattr__(pipe, "__class__", self._class)
        return pipe

    def is_changed(self) -> bool:
        """Whether a call has swapped the shared model's attention processors, as PAG does."""
        return any(layer.processor is not own for layer, own in self._processors)

    def is_borrowed(self) -> bool:
        """Whether a call may have changed an encoder or a decoder for a while. SDXL upcasts its VAE
        to decode, and `encode_prompt` scales a text encoder's LoRA layers."""
        recast = any(next(m.parameters()).dtype != dtype for m, dtype in self._first_dtypes)
        return recast or any(map(self.adapts, self.text_encoders.values()))

    def restore(self) -> None:
        """Undoes what a call that ended early may have left on the shared model."""
        for layer, own in self._processors:
            if layer.processor is not own:
                layer.set_processor(own)
        self.restore_dtypes()

    def restore_dtypes(self) -> None:
        for module, dtype in self._dtypes:
            if module.dtype != dtype:
                module.to(dtype)


def denoisers_of(pipe: Any) -> dict[str, Any]:
    return {
        name: module
        for name, module in pipe.components.items()
        if isinstance(module, torch.nn.Module)
        and inspect.signature(module.forward).parameters.keys() & TIME_ARGUMENTS
    }


def is_guidance(name: str) -> bool:
    return name.endswith(("guidance_scale", "cfg_scale"))


def has_adapters(module: Any) -> bool:
    return bool(getattr(module, "peft_config", None))


def _sample_rate(components: dict[str, Any]) -> int | None:
    """A vocoder has the last word on it."""
    order = sorted(components, key=lambda name: (name != "vocoder", "vae" not in name))
    configs = [getattr(components[name], "config", None) for name in order]
    return next((int(rate) for c in configs for n in _RATES if (rate := getattr(c, n, None))), None)


def media(result: Any) -> dict[str, list[Any]]:
    """A pipeline's output, as lists of images, videos and audio clips."""
    named = _named(result)
    return {
        ours: list(_pictures(named[theirs]) if ours == "images" else named[theirs])
        for theirs, ours in _MEDIA.items()
        if theirs in named
    }


def extras(result: Any) -> dict[str, Any]:
    return {name: value for name, value in _named(result).items() if name not in _MEDIA}


def _named(result: Any) -> dict[str, Any]:
    if hasattr(result, "_asdict"):
        result = result._asdict()
    parts = dict(result) if isinstance(result, Mapping) else {}
    fields = dataclasses.fields(result) if dataclasses.is_dataclass(result) else ()
    names = [*_MEDIA, *(field.name for field in fields)]
    parts |= {name: getattr(result, name) for name in names if hasattr(result, name)}
    return {k: v for k, v in parts.items() if v is not None}


def _pictures(batch: Any) -> Iterator[Any]:
    for item in batch:
        nested = isinstance(item, list | tuple) or (isinstance(item, np.ndarray) and item.ndim > 3)
        yield from _pictures(item) if nested else [item]
