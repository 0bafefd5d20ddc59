"""Inspects a stock diffusers pipeline: its models, the arguments it takes and what it returns.

Everything is read from signatures and conventional names, so no model family has code of its own.
"""

import dataclasses
import inspect
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import torch
from diffusers import ModularPipeline
from diffusers.configuration_utils import FrozenDict
from diffusers.guiders.guider_utils import BaseGuidance

from ...stages.options.schemas import NOTHING, Schema, arguments_of, choices, schema_of
from ...stages.types.diffusion import OwnParams
from ...transport.messages import Signature
from ..model.copies import private_copies
from ..model.engine import global_generators
from ..nested import map_leaves
from .arguments import SIDES, as_annotated, as_pictures, kinds_of, resized
from .calls import subclass, wrap_global
from .choices import Choices
from .components import denoisers_of, has_usual_step, models_of, sample_rate
from .ip_adapter import IpAdapters
from .merge import Call, SharedModel
from .modular import declared_call
from .progress import CountingCall, counting_bar
from .state import SharedState

# The arguments by which pipelines take the number of outputs, in order of preference.
_COUNTS = [*(f"num_{kind}_per_prompt" for kind in ("images", "videos", "waveforms")), "batch_size"]
# The fields of a pipeline's result that hold media, and our names for them.
_MEDIA = {
    "images": "images",
    "frames": "video",
    "videos": "video",
    "audios": "audio",
    "audio": "audio",
}
_VIDEO_ARGUMENTS = {"num_frames", "video", "video_length", "frames"}


class Pipeline:
    """A stock pipeline whose models all runs share, with what is known about it.

    `pipe` is the stock object. No run calls it directly; each calls a `private_copy`."""

    def __init__(self, pipe: Any, device: torch.device) -> None:
        self.device = device
        self.components = models_of(pipe)
        self.modules = list(self.components.values())
        self.denoisers = denoisers_of(self.components)
        self.text_encoders = {n: m for n, m in self.components.items() if "text_encoder" in n}
        self.has_decoder = any(hasattr(module, "decode") for module in self.modules)
        self.sample_rate = sample_rate(self.components)
        vae = getattr(self.components.get("vae"), "config", None)
        self._takes_alpha = 4 in (getattr(vae, n, 3) for n in ("in_channels", "input_channels"))
        self.global_generators = global_generators(device)
        self.shared: list[SharedModel] = []  # `intercept` adds one for each call that it routes.

        # The engine and the speed-ups set these, which say how runs take their forwards.
        self.parks = True
        # Each is entered around every denoiser forward, with the calls that share it.
        self.scopes: list[Callable[[list[Call]], AbstractContextManager[None]]] = []
        # Runs share a forward only if this is equal for their step numbers.
        self.step_key: Callable[[int], Hashable] = lambda step: None
        self.activate: Callable[[Any], None] = lambda lora: None
        self.default_lora: Any = ()
        self.adapts: Callable[[Any], bool] = lambda module: False  # Whether it has a LoRA layer.
        self.adopt(pipe)

    def adopt(self, pipe: Any) -> None:
        """Make runs call `pipe` from now on. Its models must be among the first pipeline's."""
        self.pipe = pipe
        modular = isinstance(pipe, ModularPipeline)
        self._members = {"__call__": declared_call(pipe)} if modular else {}
        self.settle()
        self._call = self._class.__call__.__get__(pipe)
        parts = private_copies(pipe, FrozenDict)
        wrap_global(parts, "tqdm", counting_bar)
        wrap_global(parts, "get_module_execution_device", _known_device)
        for model in self.shared:  # Another pipeline class may call the models differently.
            model.forget()
        # Only named parameters count, because **kwargs would swallow any misspelling.
        parameters = inspect.signature(self._call).parameters.values()
        named = {
            p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
        }
        self.takes_generator = "generator" in named
        self.makes = "audio" if self.sample_rate else "image"
        if _VIDEO_ARGUMENTS & named.keys() or "videos" in getattr(self._call, "outputs", ()):
            self.makes = "video"
        ours = ("generator", "return_dict", next((name for name in _COUNTS if name in named), None))
        given = [(n, p) for n, p in named.items() if n not in ours and not n.startswith("callback")]
        self._parameters = dict(given)
        self._choices = Choices(pipe, named)
        # The parameters that the engine acts on, which do not reach the pipeline.
        self._own = {"seed", "n"} | OwnParams.__struct_fields__ - self._parameters.keys()
        self._own = self._own - {"scheduler", "scheduler_config", "guider"} | self._choices.names
        if self.makes != "video":
            self._own.discard("fps")
        if not self.ip_adapters.processors:
            self._own.discard("ip_adapter_scale")
        # A pipeline that has no `width` or `height` takes its size from `image`, which we scale.
        self._sides = {*SIDES} if "image" in named and not named.keys() & SIDES else set()
        self.takes_lora = "lora" in self._own
        self.defaults = {n: p.default for n, p in given if isinstance(p.default, int | float | str)}
        self.signature = Signature(
            frozenset({*self._own, *self._sides, *self._parameters}),
            required=frozenset(name for name, p in given if p.default is p.empty),
            numbers=frozenset(name for name, p in given if kinds_of(p.annotation) <= {int, float})
            | self._own & {"guidance_scale"},
        )

    @property
    def schemas(self) -> dict[str, Schema]:
        """The JSON Schema of each argument that a server lets a request give."""
        ours = {name: each for name, each in arguments_of(OwnParams).items() if name in self._own}
        if "preview_every" in ours and (
            self.makes == "audio" or not has_usual_step(self.scheduler)
        ):
            ours["preview_every"] = NOTHING
        ours |= dict.fromkeys(self._choices.guiders, schema_of(dict[str, Any] | None))
        if "guidance_scale" in self._own:
            ours["guidance_scale"] = schema_of(float | None)
        theirs = arguments_of(self._call)
        for name, schema in theirs.items():
            if "prompt" in name and {"type": "string"} in choices(schema):
                theirs[name] = schema_of(str | None)  # A list of prompts would be a batch.
            elif name == "output_type":
                theirs[name] = {"enum": ["pil", "np", "pt", "latent"]}
        return theirs | ours | dict.fromkeys(self._sides, schema_of(int | None))

    def own_params(self, given: dict[str, Any]) -> OwnParams:
        """Return those of a request's values that the engine acts on."""
        names = self._own.intersection(OwnParams.__struct_fields__, given)
        return OwnParams(**{name: given[name] for name in names})

    def arguments(self, given: dict[str, Any]) -> Any:
        """Return a run's arguments for a request's inputs and parameters."""
        arguments = {}
        for name, value in given.items():
            if name in self._own or name in self._sides:
                continue
            value = as_pictures(name, value, keeps_alpha=self._takes_alpha)
            value = as_annotated(name, value, self._parameters[name].annotation)
            cast = name.endswith(("kv_cache", "hidden_states", "embeds"))
            if cast or "embeds" in name or "latents" in name or name.endswith("attention_mask"):
                value = map_leaves(value, partial(self._on_device, cast=cast), torch.Tensor)
            arguments[name] = value
        if any(map(given.get, self._sides)):
            arguments = resized(arguments, given.get("width"), given.get("height"))
        return arguments | self._choices.build(given) | self.ip_adapters.arguments(given)

    def _on_device(self, tensor: torch.Tensor, *, cast: bool) -> torch.Tensor:
        """Move a tensor, which arrived on the CPU. `cast` also gives it the denoiser's dtype."""
        dtype = next((getattr(each, "dtype", None) for each in self.denoisers.values()), None)
        return tensor.to(self.device, dtype if cast and tensor.is_floating_point() else None)

    def with_few_steps(self, arguments: dict[str, Any], steps: int) -> dict[str, Any]:
        """Return the arguments for a run of about `steps` steps, if the pipeline lets us choose."""
        if "num_inference_steps" not in self._parameters:
            return arguments
        # An image-to-image pipeline takes only this fraction of its steps.
        strength = arguments.get("strength", self.defaults.get("strength"))
        fraction = strength if isinstance(strength, int | float) and strength > 0 else 1
        return arguments | {"num_inference_steps": math.ceil(steps / fraction)}

    def private_copy(self, arguments: dict[str, Any]) -> tuple[Any, list[Any]]:
        """Return a stock pipeline for one call, which shares only the models, and its guiders.

        The copy has the components that the request chose, which are taken out of `arguments`."""
        pipe, *inside = private_copies(self.pipe, FrozenDict, swaps=self._choices.take(arguments))
        object.__setattr__(pipe, "__class__", self._class)
        return pipe, [each for each in inside if isinstance(each, BaseGuidance)]

    def settle(self) -> None:
        """Record the shared models' present state as the one that every call must leave."""
        pipe = self.pipe
        self.scheduler: Any = getattr(pipe, "scheduler", None)
        self.state = SharedState(self.modules)
        self.ip_adapters = IpAdapters(pipe, self.state.processors)
        self.execution_devices: dict[Any, torch.device] = {}
        # The stock versions of these two members walk every layer of every model at every call.
        members = {"_execution_device": pipe._execution_device}
        if not self.state.has_stateful_hooks and not getattr(pipe, "_all_hooks", None):
            members["maybe_free_model_hooks"] = lambda _: None
        self._class = subclass(type(pipe), **members, **self._members)

    def is_borrowed(self) -> bool:
        """Return whether a call may have changed an encoder or a decoder for a while.

        SDXL upcasts its VAE to decode, and `encode_prompt` scales a text encoder's LoRA layers."""
        return self.state.is_recast() or any(map(self.adapts, self.text_encoders.values()))


def _known_device(stock: Callable[[Any], torch.device], module: Any) -> torch.device:
    """Remember a model's device during runs, since diffusers walks its layers twice to find it."""
    run: Any = CountingCall.current()
    known: dict[Any, torch.device] = {} if run is None else run.pipeline.execution_devices
    if module not in known:
        known[module] = stock(module)
    return known[module]


def is_guidance(name: str) -> bool:
    """Return whether this argument is a guidance scale."""
    return name.endswith(("guidance_scale", "cfg_scale"))


def media(result: Any) -> dict[str, list[Any]]:
    """Return a pipeline's result as lists of images, videos and audio clips."""
    fields = _fields(result)
    found = {ours: fields[theirs] for theirs, ours in _MEDIA.items() if theirs in fields}
    return {name: list(_pictures(v) if name == "images" else v) for name, v in found.items()}


def extras(result: Any) -> dict[str, Any]:
    """Return the fields of a pipeline's result that are not `media`."""
    return {name: value for name, value in _fields(result).items() if name not in _MEDIA}


def _fields(result: Any) -> dict[str, Any]:
    """Return what is not None in a named tuple, a mapping, a dataclass or a plain object."""
    if hasattr(result, "_asdict"):
        result = result._asdict()
    found = dict(result) if isinstance(result, Mapping) else {}
    fields = dataclasses.fields(result) if dataclasses.is_dataclass(result) else ()
    names = [*_MEDIA, *(field.name for field in fields)]
    found |= {name: getattr(result, name) for name in names if hasattr(result, name)}
    return {name: value for name, value in found.items() if value is not None}


def _pictures(batch: Any) -> Iterator[Any]:
    """Flatten a batch in which an item may be several pictures, such as an image's layers."""
    for item in batch:
        nested = isinstance(item, list | tuple) or (isinstance(item, np.ndarray) and item.ndim > 3)
        yield from _pictures(item) if nested else [item]
