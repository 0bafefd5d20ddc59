"""What text and diffusion stages share: a model's device, dtype, revision and size."""

import logging
import threading
from collections.abc import Iterable
from typing import Any

import torch

from ...stages.options.common import ModelOptions
from ...transport.errors import ConfigError
from ..checkpoints import pins
from ..checkpoints.fingerprint import PREFIX
from ..ranks.shards import local
from ..runtime.engine import Engine, State

log = logging.getLogger(__name__)

# While they load, transformers and accelerate patch torch for all threads. Two inline stages that
# did so at once would leave it patched.
LOADING = threading.RLock()
_ALIGNMENT = 64  # bytes


class ModelEngine(Engine[State]):
    def __init__(self, options: ModelOptions, threads: int) -> None:
        torch.set_grad_enabled(False)  # for good: greenlets would trample a scoped setting
        torch.set_num_threads(threads)
        self.device = _device(options.device)
        name = options.dtype or ("float32" if self.device.type == "cpu" else None)
        self.dtype: torch.dtype | None = getattr(torch, name) if name else None  # the checkpoint's
        # Every file comes from the one commit that is reported.
        self.load_kwargs = pins.pinned(options.model, pins.model_kwargs(options))
        # Left unset, transformers would ask on the terminal.
        self.load_kwargs.setdefault("trust_remote_code", bool(options.trust_remote_code))
        self.revision = pins.revision_of(options)

    def on_loaded(self) -> None:
        self._copy_mapped_weights()
        modules = self._torch_modules()
        weights = {weight for module in modules for weight in module.parameters()}
        wide = sum(map(_stored_bytes, (each for each in weights if each.dtype == torch.float32)))
        if self.device.type != "cpu" and wide > weight_bytes(modules) / 2:
            log.warning(
                "%.1f GiB of weights run in float32 on %s; `dtype: bfloat16` would halve that, "
                "and is faster on most GPUs",
                wide / 2**30,
                self.device,
            )

    def _torch_modules(self) -> list[torch.nn.Module]:
        parts = getattr(self.model, "components", {"": self.model}).values()
        return [part for part in parts if isinstance(part, torch.nn.Module)]

    def _copy_mapped_weights(self) -> None:
        """Loaders leave weights on the CPU mapped from their files, so saving a checkpoint over
        those would change the running model. The hub's cache never writes a file again."""
        if PREFIX not in self.revision:
            return
        copies: dict[object, torch.Tensor] = {}  # tied weights stay tied
        for module in self._torch_modules():
            for own in map(local, (*module.parameters(), *module.buffers())):
                plain = type(own) in (torch.Tensor, torch.nn.Parameter) and not own.is_sparse
                if plain and own.is_cpu and not own.untyped_storage().resizable():
                    place = own.data_ptr(), own.dtype, own.shape, own.stride()
                    if place not in copies:
                        copies[place] = _copy_at_same_alignment(own.data)
                    own.data = copies[place]

    @property
    def hub_kwargs(self) -> dict[str, Any]:
        """Those of `load_kwargs` that say where the model's other files are."""
        where = ("revision", "cache_dir", "token", "subfolder", "local_files_only")
        return {key: value for key, value in self.load_kwargs.items() if key in where}

    def device_peak_mb(self) -> float | None:
        if self.device.type in ("cuda", "xpu"):
            return torch.accelerator.max_memory_allocated(self.device) / 2**20
        return None


def _copy_at_same_alignment(tensor: torch.Tensor) -> torch.Tensor:
    """CPU kernels sum in an order that depends on the address, so a plain clone would round
    differently from the stock model."""
    if not tensor.is_contiguous():
        return tensor.clone()
    room = tensor.new_empty(tensor.numel() + _ALIGNMENT)
    start = (tensor.data_ptr() - room.data_ptr()) % _ALIGNMENT // tensor.itemsize
    return room[start : start + tensor.numel()].view_as(tensor).copy_(tensor)


def global_generators(device: torch.device) -> list[torch.Generator]:
    """What code that is given no generator draws from: the CPU's, then the device's own."""
    if device.type == "mps":  # it has one generator, and no public name for it
        return [torch.default_generator, torch.mps._get_default_mps_generator()]
    devices = getattr(torch.get_device_module(device), "default_generators", None)
    return [torch.default_generator, *([devices[device.index or 0]] if devices else [])]


def tensors_of(value: Any) -> list[torch.Tensor]:
    """At any depth of a forward's arguments or output."""
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return [tensor for part in parts for tensor in tensors_of(part)]
    return [value] if isinstance(value, torch.Tensor) else []


def weight_bytes(modules: Iterable[torch.nn.Module]) -> int:
    weights = {weight for module in modules for weight in module.parameters()}
    return sum(map(_stored_bytes, weights))


def _stored_bytes(weight: Any) -> int:
    if hasattr(weight, "__tensor_flatten__"):  # torchao's report the size that they stand for
        return sum(_stored_bytes(getattr(weight, name)) for name in weight.__tensor_flatten__()[0])
    state = getattr(weight, "quant_state", None)  # bitsandbytes keeps its scales on the side
    scales = state.as_dict().values() if state else [getattr(weight, "SCB", None)]
    return sum(part.nbytes for part in (weight, *scales) if isinstance(part, torch.Tensor))


def _device(asked: str | int | None) -> torch.device:
    present = torch.accelerator.current_accelerator(check_available=True)
    if asked is None:
        return present or torch.device("cpu")
    kind, _, index = str(asked).partition(":") if isinstance(asked, str) else ("", "", str(asked))
    if kind == "cpu":
        return torch.device("cpu")
    count = torch.accelerator.device_count() if present and kind in ("", present.type) else 0
    if present is None or int(index or 0) >= count:
        raise ConfigError(f"device: {asked!r} was asked for, and {count} such devices are visible")
    if count > 1:
        torch.accelerator.set_device_index(int(index or 0))
    return torch.device(present.type, int(index or 0))
