"""The base class of engines that hold a torch model, and functions that inspect such a model."""

import logging
import threading
from collections.abc import Iterable
from typing import Any

import torch

from ...stages.options.common import ModelOptions
from ...stages.queue import spare_slots
from ...transport.errors import ConfigError
from ...transport.messages import Ready, Signature
from ..checkpoints import pins
from ..checkpoints.fingerprint import PREFIX
from ..ranks.shards import local
from ..runtime.engine import Engine, State

log = logging.getLogger(__name__)

# Hold this lock while loading. transformers and accelerate patch torch for all threads during a
# load, so two inline stages that loaded at once would leave torch patched.
LOADING = threading.RLock()
_ALIGNMENT = 64  # In bytes.


class ModelEngine(Engine[State]):
    """An engine that has resolved its model's `device`, `dtype`, `revision` and `load_kwargs`.

    A `dtype` of None means the checkpoint's own. The subclass loads `model`."""

    downloads_only_at_load = False  # If true, a restart does not wait for the hub's answers.

    def __init__(self, options: ModelOptions, threads: int) -> None:
        torch.set_grad_enabled(False)  # Not scoped: greenlets would restore each other's setting.
        torch.set_num_threads(threads)
        self.device = _device(options.device)
        name = options.dtype or ("float32" if self.device.type == "cpu" else None)
        self.dtype: torch.dtype | None = getattr(torch, name) if name else None
        cached = pins.from_cache() if self.downloads_only_at_load else {}
        # Pinning makes every file come from the commit that `revision` reports.
        self.load_kwargs = pins.pinned(options.model, pins.model_kwargs(options) | cached)
        # transformers would prompt on the terminal if this were left unset.
        self.load_kwargs.setdefault("trust_remote_code", bool(options.trust_remote_code))
        self.revision = pins.revision_of(options)

    def _set_batch_size(self, size: int) -> None:
        """Admit `size` requests at once, plus a few for tenants that would be shut out."""
        self.limits.max_batch_size, self.limits.spare = size, spare_slots(size)

    def _set_ready(self, signature: Signature, mode: str, reason: str = "", **fields: Any) -> None:
        """Set `ready`, filling in the fields that follow from `model` and `device`."""
        fields.setdefault("weight_bytes", weight_bytes(self._torch_modules()))
        on_cpu = self.device.type == "cpu"
        self.ready = Ready(signature, mode, reason, self.revision, shares_threads=on_cpu, **fields)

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
        """Copy the CPU weights that are memory-mapped from a local checkpoint.

        Otherwise, saving over the checkpoint would change the running model. A hub model needs no
        copy, because the hub's cache never rewrites a file."""
        if PREFIX not in self.revision:
            return
        copies: dict[object, torch.Tensor] = {}  # Keyed by address, so tied weights stay tied.
        for module in self._torch_modules():
            for own in map(local, (*module.parameters(), *module.buffers())):
                plain = type(own) in (torch.Tensor, torch.nn.Parameter) and not own.is_sparse
                if plain and own.is_cpu and not own.untyped_storage().resizable():
                    address = own.data_ptr(), own.dtype, own.shape, own.stride()
                    if address not in copies:
                        copies[address] = _copy_at_same_alignment(own.data)
                    own.data = copies[address]

    @property
    def hub_kwargs(self) -> dict[str, Any]:
        """The subset of `load_kwargs` that locates the model's other files."""
        where = ("revision", "cache_dir", "token", "subfolder", "local_files_only")
        return {key: value for key, value in self.load_kwargs.items() if key in where}

    def device_peak_mb(self) -> float | None:
        if self.device.type in ("cuda", "xpu"):
            return torch.accelerator.max_memory_allocated(self.device) / 2**20
        return None


def _copy_at_same_alignment(tensor: torch.Tensor) -> torch.Tensor:
    """Copy a tensor to an address with the same alignment.

    CPU kernels sum in an order that depends on the address, so a plain clone would round
    differently from the stock model."""
    if not tensor.is_contiguous():
        return tensor.clone()
    buffer = tensor.new_empty(tensor.numel() + _ALIGNMENT)
    start = (tensor.data_ptr() - buffer.data_ptr()) % _ALIGNMENT // tensor.itemsize
    return buffer[start : start + tensor.numel()].view_as(tensor).copy_(tensor)


def global_generators(device: torch.device) -> list[torch.Generator]:
    """Return torch's default generators: the CPU's, then the device's if it has one."""
    if device.type == "mps":  # MPS has one generator, and no public name for it.
        return [torch.default_generator, torch.mps._get_default_mps_generator()]
    devices = getattr(torch.get_device_module(device), "default_generators", None)
    return [torch.default_generator, *([devices[device.index or 0]] if devices else [])]


def weight_bytes(modules: Iterable[torch.nn.Module]) -> int:
    """Return the bytes that the modules' weights take as stored. Tied weights count once."""
    weights = {weight for module in modules for weight in module.parameters()}
    return sum(map(_stored_bytes, weights))


def _stored_bytes(weight: Any) -> int:
    if hasattr(weight, "__tensor_flatten__"):  # torchao reports the unquantized size.
        return sum(_stored_bytes(getattr(weight, name)) for name in weight.__tensor_flatten__()[0])
    state = getattr(weight, "quant_state", None)  # bitsandbytes keeps its scales separately.
    scales = state.as_dict().values() if state else [getattr(weight, "SCB", None)]
    return sum(part.nbytes for part in (weight, *scales) if isinstance(part, torch.Tensor))


def _device(asked: str | int | None) -> torch.device:
    """Resolve the `device` option, and make that accelerator the current one."""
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
