"""Keeps weights in CPU memory until they are needed.

diffusers' own model offload assumes that calls never overlap: it moves components in one fixed
order, and hooks them anew after each call. Here, whichever is called displaces the others."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from accelerate.utils import send_to_device
from diffusers.hooks import apply_group_offloading
from torch import Tensor

_GROUP_HOOKS = ("group_offloading", "layer_execution_tracker", "lazy_prefetch_group_offloading")


def offload(
    components: dict[str, Any], layered: dict[str, Any], device: torch.device, pin: bool
) -> "Offload":
    """The `layered` ones come to the device a block at a time, and the others whole."""
    hooks: dict[str, _Visitor] = {}

    def make_room(name: str) -> None:
        for other, hook in hooks.items():
            if other != name and not _work_together(name, other):
                hook.leave()

    for name, module in components.items():
        if name in layered:
            module.register_forward_pre_hook(lambda *_, name=name: make_room(name))
        else:
            hooks[name] = _Visitor(module, device, pin, partial(make_room, name))
            add_hook_to_module(module, hooks[name])
    applied = Offload(list(hooks.values()), list(layered.values()), device, pin)
    applied.resume()
    return applied


@dataclass
class Offload:
    """Its hooks hold on to the layers and the weights that they found, so those can only change
    between `suspend` and `resume`."""

    visitors: list["_Visitor"]
    layered: list[Any]
    device: torch.device
    pin: bool
    suspended: bool = True

    def suspend(self) -> None:
        for visitor in self.visitors:
            visitor.leave()
        for module in self.layered:
            for name in _GROUP_HOOKS:
                module._diffusers_hook.remove_hook(name, recurse=True)
            torch.nn.Module.to(module, "cpu")
        self.suspended = True

    def resume(self) -> None:
        for module in self.layered:
            # With a stream, diffusers pins the weights and fetches a block during the one before.
            apply_group_offloading(module, self.device, num_blocks_per_group=1, use_stream=self.pin)
        self.suspended = False

    @contextmanager
    def pause(self) -> Iterator[None]:
        if self.suspended:
            yield
            return
        self.suspend()
        try:
            yield
        finally:
            self.resume()


def _work_together(*names: str) -> bool:
    """A ControlNet and its denoiser take turns at every step."""
    kinds = {name.split("_")[0] for name in names}
    return "controlnet" in kinds and kinds <= {"controlnet", "unet", "transformer"}


class _Visitor(ModelHook):  # type: ignore[misc]
    """The CPU copy stays, so leaving the device copies nothing."""

    def __init__(
        self, module: Any, device: torch.device, pin: bool, make_room: Callable[[], None]
    ) -> None:
        self.execution_device = device  # where diffusers sends its inputs
        self._module = module
        self._pin = pin
        self._make_room = make_room
        self._homes: list[Tensor | None] | None = None  # while it is on the device

    def pre_forward(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        self._make_room()
        if self._homes is None:
            self._arrive()
        device = self.execution_device
        return send_to_device(args, device), send_to_device(kwargs, device)

    def _arrive(self) -> None:
        homes: list[Tensor | None] = []

        def fetch(weight: Tensor) -> Tensor:
            if weight.device.type != "cpu":  # tied to one that has come already
                homes.append(None)
                return weight
            home = weight.detach().pin_memory() if self._pin else weight.detach()
            homes.append(home)
            return home.to(self.execution_device, non_blocking=self._pin)

        self._homes = homes
        try:
            self._module._apply(fetch)
        except BaseException:  # out of memory, with only some of it there
            self.leave()
            raise

    def leave(self) -> None:
        if self._homes is not None:
            homes, self._homes = iter(self._homes), None

            def send_back(weight: Tensor) -> Tensor:
                home = next(homes, None)
                # SDXL changes its VAE's dtype for a decode.
                return weight.cpu() if home is None or home.dtype != weight.dtype else home

            self._module._apply(send_back)
