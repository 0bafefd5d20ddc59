"""Applies the `offload` option, which keeps weights in CPU memory until they are needed.

diffusers' own model offload assumes that calls never overlap: it moves components in one fixed
order, and hooks them again after each call. Here, the component that is called evicts the others.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from accelerate.utils import send_to_device
from diffusers.hooks import apply_group_offloading
from torch import Tensor

from ....transport.errors import ConfigError
from ..pipeline import Pipeline
from . import pinning

_GROUP_HOOKS = ("group_offloading", "layer_execution_tracker", "lazy_prefetch_group_offloading")


class Offload:
    """Brings each component to the device whole, or with `layerwise` a denoiser block by block.

    The hooks keep references to the layers and weights that they found, so those may change only
    between `suspend` and `resume`."""

    def __init__(self, pipeline: Pipeline, *, layerwise: bool, pin: bool) -> None:
        self.device, self.pin = pipeline.device, pin
        self._layerwise = pipeline.denoisers if layerwise else {}
        self._hooks: dict[str, _ComponentHook] = {}
        self._modules = pipeline.modules
        for name, module in pipeline.components.items():
            if any(type(w).__module__.startswith("bitsandbytes") for w in module.parameters()):
                raise ConfigError(
                    f"offload: cannot move the scales that bitsandbytes has given {name}; "
                    "quantize it with torchao instead, as `int8` does"
                )
            make_room = partial(self._make_room, name)
            if name in self._layerwise:
                module.register_forward_pre_hook(make_room)
            else:
                self._hooks[name] = _ComponentHook(module, self.device, pin, make_room)
                add_hook_to_module(module, self._hooks[name])
        self.resume()

    def suspend(self) -> None:
        """Move everything to the CPU, and remove the layer-wise hooks."""
        for hook in self._hooks.values():
            hook.offload()
        for module in self._layerwise.values():
            for name in _GROUP_HOOKS:
                module._diffusers_hook.remove_hook(name, recurse=True)
            torch.nn.Module.to(module, "cpu")
        self._suspended = True

    def resume(self) -> None:
        """Pin the present weights, and put the layer-wise hooks on the denoisers' layers."""
        if self.pin:  # Pinning a weight again, as the hooks do, then takes no more memory.
            pinning.pin(weight for module in self._modules for weight in module.parameters())
        for model in self._layerwise.values():
            # With a stream, diffusers pins the weights and fetches a block during the one before.
            apply_group_offloading(model, self.device, num_blocks_per_group=1, use_stream=self.pin)
        self._suspended = False

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Suspend for the duration of the block, unless the stage has done so already."""
        with ExitStack() as stack:
            if not self._suspended:
                self.suspend()
                stack.callback(self.resume)
            yield

    def _make_room(self, name: str, *_: Any) -> None:
        """Evict the other components. A ControlNet and its denoiser alternate, so both stay."""
        for other, hook in self._hooks.items():
            kinds = {name.split("_")[0], other.split("_")[0]}
            alternate = "controlnet" in kinds and kinds <= {"controlnet", "unet", "transformer"}
            if other != name and not alternate:
                hook.offload()


@dataclass(eq=False)
class _ComponentHook(ModelHook):  # type: ignore[misc]
    """Moves a component to the device when it is called. Its CPU copy stays, for eviction."""

    module: Any
    execution_device: torch.device  # diffusers reads this, to know where to send the inputs.
    pin: bool
    make_room: Callable[[], None]
    _cpu_copies: list[Tensor | None] | None = None  # Set while the component is on the device.

    def pre_forward(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        self.make_room()
        if self._cpu_copies is None:
            self.onload()
        return send_to_device((args, kwargs), self.execution_device)

    def onload(self) -> None:
        """Copy the weights to the device, and keep the CPU's copies."""
        copies = self._cpu_copies = []

        def to_device(weight: Tensor) -> Tensor:
            if weight.device.type != "cpu":  # It is tied to a weight that has moved already.
                copies.append(None)
                return weight
            copy = weight.detach().pin_memory() if self.pin else weight.detach()
            copies.append(copy)
            return copy.to(self.execution_device, non_blocking=self.pin)

        try:
            self.module._apply(to_device)
        except BaseException:  # Memory ran out with only some of the weights on the device.
            self.offload()
            raise

    def offload(self) -> None:
        """Put the CPU's copies back, which needs no transfer from the device."""
        if self._cpu_copies is not None:
            copies, self._cpu_copies = iter(self._cpu_copies), None

            def to_cpu(weight: Tensor) -> Tensor:
                copy = next(copies, None)
                # SDXL changes its VAE's dtype for a decode, which makes the copy stale.
                return weight.cpu() if copy is None or copy.dtype != weight.dtype else copy

            self.module._apply(to_cpu)
