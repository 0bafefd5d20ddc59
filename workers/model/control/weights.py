"""Updates a model's own weights, and moves or discards them while the stage sleeps."""

import tempfile
from collections.abc import Callable, Mapping
from itertools import chain
from pathlib import Path
from typing import IO, Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from ....transport.calls import SpoolFiles
from ....transport.errors import InvalidRequest, listed, unknown
from ...ranks.shards import WeightRef, from_local, is_distributed, local, refresh_fsdp
from .parameters import Modules, weight_refs

Spec = tuple[list[int], bool]  # A tensor's shape, and whether it is floating-point.


class Weights:
    """The weights of a stage's models, without those of adapters.

    An update has two phases. `check` and `spool` validate the new values and write them to files,
    and leave the model as it is. `load` then copies those files into the model.

    Sleep moves the weights to the CPU, and at level 2 discards them. `bring_back` then takes each
    from the newest source that has it: an extension's edits, an update's file, or the checkpoint.
    """

    def __init__(self, modules: Modules) -> None:
        self.version: int | str = 0
        self.edited = False  # Set once an extension may have changed weights, which no file has.
        self._modules = modules
        self._refs = weight_refs(modules)
        first: dict[int, str] = {}  # Tied weights go by the first of their names.
        self._canonical = {n: first.setdefault(id(ref.tensor), n) for n, ref in self._refs.items()}
        self._quantized = {name for name, ref in self._refs.items() if _is_quantized(ref.tensor)}
        self._files: dict[str, Path] = {}  # The latest update of each weight.
        self._devices: dict[nn.Module, torch.device] = {}  # Where each moved layer belongs.
        # These three are set only while the weights are discarded.
        self._checksums: dict[str, Tensor] | None = None
        self._edits: IO[bytes] | None = None
        self._edited_names: set[str] = set()

    # Updates.

    def check(self, specs: Mapping[str, Spec], component: str | None) -> dict[str, str]:
        """Map each given name to the model's name for it. Raise unless all of the weights fit."""
        if not specs:
            raise InvalidRequest("there are no weights to load")
        prefix = self._missing_prefix(specs, component)
        problems: list[str] = []
        for given, (shape, floating) in specs.items():
            name = prefix + given
            if (ref := self._refs.get(name)) is None:
                # Searching for the nearest name is slow, and one suggestion is enough.
                problems.append(_unknown_weight(name, {} if problems else self._refs))
            elif name in self._quantized:
                problems.append(f"{name} is quantized, and cannot be updated")
            elif list(shape) != list(ref.full_shape):
                problems.append(f"{name} has the shape {list(ref.full_shape)}, not {list(shape)}")
            elif floating != ref.tensor.is_floating_point():
                problems.append(f"{name} holds {ref.tensor.dtype}, and other numbers were given")
        if problems:
            raise InvalidRequest(f"nothing was loaded: {listed(problems, '; ')}")
        return {given: prefix + given for given in specs}

    def _missing_prefix(self, specs: Mapping[str, Spec], component: str | None) -> str:
        """Find the start of the names that a component's own file, or a base model's, omits."""
        if component is not None:
            if component not in self._modules:
                raise InvalidRequest(unknown("component", component, filter(None, self._modules)))
            return f"{component}."
        roots = (name or getattr(m, "base_model_prefix", "") for name, m in self._modules.items())
        prefixes = ["", *(f"{root}." for root in roots if root)]
        hits = {prefix: sum(prefix + name in self._refs for name in specs) for prefix in prefixes}
        best = [prefix for prefix, count in hits.items() if count == max(hits.values())]
        if len(best) > 1 and best[0]:
            names = " and ".join(prefix.rstrip(".") for prefix in best)
            raise InvalidRequest(f"these weights' names fit {names}; say which with `component`")
        return best[0]

    def spool(self, tensors: Mapping[str, Tensor], folder: Path) -> dict[str, Path]:
        """Write each checked tensor to a file of its own, which a later update can supersede."""
        files = {}
        for name, given in tensors.items():
            canonical = self._canonical[name]
            tensor = torch.as_tensor(given).to(self._refs[name].tensor.dtype).contiguous()
            file = files[canonical] = folder / f"{canonical}.safetensors"
            if not file.exists():
                save_file({canonical: tensor}, file)
            elif not load_file(file)[canonical].equal(tensor):
                raise InvalidRequest(
                    f"nothing was loaded: {name} is given twice or is tied to another weight, "
                    "and the values differ"
                )
        return files

    def spool_files(self, call: SpoolFiles) -> tuple[list[str], dict[str, Path]]:
        """Check and spool safetensors files. Return the weights' names and their spooled files."""
        specs = {name: spec for source in call.sources for name, spec in _specs(source)}
        names = self.check(specs, call.component)
        files: dict[str, Path] = {}
        for source in call.sources:
            with safe_open(source, "pt") as file:
                for given in file.offset_keys():
                    files |= self.spool({names[given]: file.get_tensor(given)}, call.folder)
        return list(names.values()), files

    def load(self, files: Mapping[str, Path], version: int | str) -> None:
        """Copy spooled files into the model. Discarded weights get theirs in `bring_back`."""
        for name, file in files.items():
            ref = self._refs[name]
            if not local(ref.tensor).is_meta:
                local(ref.tensor).copy_(local(ref.shard_of(load_file(file)[name])))
        self._files.update(files)
        self._edited_names.difference_update(files)
        self.version = version

    # Sleep and wake-up.

    def move_to_cpu(self) -> None:
        """Move the weights layer by layer, as a model may span devices or refuse `to`."""
        for layer in self._layers():
            tensors = chain(layer.parameters(recurse=False), layer.buffers(recurse=False))
            if devices := [t.device for t in tensors if t.device.type not in ("cpu", "meta")]:
                self._devices.setdefault(layer, devices[0])
        for layer in self._devices:
            _move(layer, torch.device("cpu"))
        refresh_fsdp(self._layers())

    def keep_edits(self) -> None:
        """Save weights that an extension may have edited. Call this before `discard`.

        The file is anonymous, so it ends with this process, as the edits do."""
        if not self.edited or self._checksums is not None:
            return
        names = {self._canonical[name] for name in self._parameters()} - self._quantized
        try:
            self._edits = tempfile.TemporaryFile()  # noqa: SIM115
            torch.save({name: local(self._refs[name].tensor).data for name in names}, self._edits)
        except (OSError, RuntimeError) as error:
            self._edits = None
            where = tempfile.gettempdir()
            raise InvalidRequest(f"its edited weights cannot be kept in {where}: {error}") from None
        self._edited_names = names

    def discard(self) -> None:
        """Replace each parameter with a meta tensor of its shape. Buffers and adapters stay."""
        if self._checksums is None:
            self._checksums = {}
            for name, ref in self._parameters().items():
                if ref.tensor.device.type != "cpu":
                    self._devices.setdefault(ref.layer, ref.tensor.device)
                # Some kernels repack a quantized weight on first use, so it has no checksum.
                if name not in self._quantized:
                    self._checksums[name] = _checksum(ref.tensor)
        for ref in self._parameters().values():
            if is_distributed(ref.tensor):
                ref.put(torch.empty_like(ref.tensor, device="meta"))
            else:
                ref.put(torch.empty(ref.tensor.shape, dtype=ref.tensor.dtype, device="meta"))
        refresh_fsdp(self._layers())

    def bring_back(self, load_again: Callable[[], Modules]) -> None:
        """Undo `discard` and `move_to_cpu`. `load_again` loads a second model from the checkpoint.

        After a failed reload the weights stay discarded, so the call can be repeated."""
        if self._checksums is not None:
            try:
                self._reload(load_again, self._checksums)
            except BaseException:
                self.discard()
                raise
            if self._edits:
                self._edits.close()
            self._checksums, self._edits, self._edited_names = None, None, set()
        for layer, device in self._devices.items():
            _move(layer, device)
        self._devices.clear()
        refresh_fsdp(self._layers())

    def _reload(self, load_again: Callable[[], Modules], checksums: dict[str, Tensor]) -> None:
        refs, edits = self._parameters(), {}
        if self._edits and self._edited_names:
            self._edits.seek(0)
            edits = torch.load(self._edits, map_location="cpu", weights_only=True)
        replaced = self._files.keys() | self._edited_names
        original = [name for name in refs if self._canonical[name] not in replaced]
        fresh = weight_refs(load_again()) if original else {}
        shards = {n: _same_shard(refs[n], fresh.get(n), checksums.get(n)) for n in original}
        del fresh  # The rest of the second model must not take memory beside the updates.
        if changed := [name for name, shard in shards.items() if shard is None]:
            raise InvalidRequest(
                "the checkpoint no longer has the weights that the stage had; put it back, give "
                f"them to update_weights, or restart the stage. These differ: {listed(changed)}"
            )
        for name, ref in refs.items():
            device = self._devices.get(ref.layer, "cpu")
            if self._canonical[name] != name:
                ref.put(refs[self._canonical[name]].tensor)
            elif name in self._edited_names:
                ref.put(from_local(edits[name].to(device), like=ref.tensor))
            elif name in self._files:
                ref.put(ref.shard_of(load_file(self._files[name])[name]).to(device, copy=True))
            else:
                ref.put(shards[name])

    def _parameters(self) -> dict[str, WeightRef]:
        return {n: ref for n, ref in self._refs.items() if ref.attribute in ref.layer._parameters}

    def _layers(self) -> list[nn.Module]:
        return [layer for module in self._modules.values() for layer in module.modules()]


def _same_shard(ref: WeightRef, fresh: WeightRef | None, checksum: Tensor | None) -> Any:
    """Return this rank's shard of a reloaded weight, or None if it is not the discarded one."""
    if fresh is None or (checksum is not None and fresh.tensor.shape != ref.full_shape):
        return None
    shard = ref.shard_of(fresh.tensor)
    return shard if checksum is None or _checksum(shard).equal(checksum) else None


def _checksum(tensor: Tensor) -> Tensor:
    """Sum every value times its position, on the tensor's own device."""
    flat = local(tensor).flatten()
    words = flat.view({1: torch.int8, 2: torch.int16}.get(flat.element_size(), torch.int32))
    positions = torch.arange(1, min(len(words), 2**20) + 1, device=words.device)
    return torch.stack([(run * positions[: len(run)]).sum() for run in words.split(2**20)]).cpu()


def _move(layer: nn.Module, device: torch.device) -> None:
    nn.Module._apply(layer, lambda t: t if t.is_meta else t.to(device), recurse=False)


def _is_quantized(tensor: Tensor) -> bool:
    packed = isinstance(tensor, nn.Parameter) and tensor.dtype.itemsize == 1
    # An embedding may be tied to a head that was quantized, which an update would not reach.
    packed |= hasattr(tensor, "has_quantized_copy")
    return packed or type(local(tensor)) not in (nn.Parameter, Tensor)


def _unknown_weight(name: str, known: Mapping[str, WeightRef]) -> str:
    """Word the refusal as `unknown` does, with one example in place of all the valid names."""
    message, no_match, _ = unknown("weight", name, known).partition("; valid: ")
    return f"{message} (one is {next(iter(known))!r})" if no_match and known else message


def _specs(source: Path) -> list[tuple[str, Spec]]:
    """Read the names and specs of a file's tensors, without their values."""
    try:
        with safe_open(source, "pt") as file:
            slices = [(name, file.get_slice(name)) for name in file.offset_keys()]
            return [(n, (s.get_shape(), s.get_dtype().startswith(("F", "BF")))) for n, s in slices]
    except (SafetensorError, OSError) as error:
        raise InvalidRequest(f"{source} cannot be read as safetensors: {error}") from None
