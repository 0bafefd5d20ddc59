"""A model's own weights by name: updating them, moving them, and letting them go."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import IO, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from ..transport.errors import InvalidRequest, listed, unknown
from .ranks.shards import (
    is_distributed,
    laid_out_like,
    local,
    note_replacements,
    share_of,
    whole_shape,
)

Modules = Mapping[str, nn.Module]  # by the prefix of their weights' names
Spec = tuple[list[int], bool]  # a shape, and whether the values are floating-point
ADAPTER_PREFIX = "omniadapter"  # of our names for adapters, which are part of their weights' names
_WRAPPERS = ("base_layer", "original_module")  # peft's, around a stock layer


class Place(NamedTuple):
    """Outlasts the tensor that it holds, and any adapter that is wrapped around its layer."""

    layer: nn.Module
    attribute: str

    @property
    def tensor(self) -> Tensor:
        tensor: Tensor = getattr(self.layer, self.attribute)
        return tensor

    @property
    def shape(self) -> torch.Size:
        """Of all ranks' parts together."""
        return whole_shape(*self)

    def share_of(self, whole: Tensor) -> Tensor:
        return share_of(whole, *self)


def places(modules: Modules) -> dict[str, Place]:
    """Under the names that `state_dict` would give them if no adapter were loaded."""
    found = {}
    for prefix, module in modules.items():
        for path, layer in module.named_modules(prefix=prefix, remove_duplicate=False):
            parts = [part for part in path.split(".") if part and part not in _WRAPPERS]
            for attribute, tensor in chain(layer._parameters.items(), layer._buffers.items()):
                name = ".".join([*parts, attribute])
                saved = attribute not in layer._non_persistent_buffers_set
                if tensor is not None and saved and ADAPTER_PREFIX not in name:
                    found[name] = Place(layer, attribute)
    return found


class Weights:
    def __init__(self, modules: Modules) -> None:
        self.version: int | str = 0
        self._modules = modules
        self._places = places(modules)
        first: dict[int, str] = {}
        self._first = {n: first.setdefault(id(p.tensor), n) for n, p in self._places.items()}
        self._quantized = {name for name, p in self._places.items() if _is_quantized(p.tensor)}
        self._prefixes = [
            each for name, module in modules.items() for each in _prefixes(name, module)
        ]
        self._files: dict[str, Path] = {}  # of every weight that was updated
        self._homes: dict[nn.Module, torch.device] = {}  # of the layers that were moved away
        self._samples: dict[str, Tensor] | None = None  # of the weights, while they are discarded
        self.edited = False  # by an extension, so no file is known to have their values
        self._kept: IO[bytes] | None = None  # those values, while they are discarded
        self._kept_names: set[str] = set()

    def check(self, specs: Mapping[str, Spec], component: str | None) -> dict[str, str]:
        """The model's name for each of these, if all fit."""
        if not specs:
            raise InvalidRequest("there are no weights to load")
        prefix = self._prefix(specs, component)
        problems: list[str] = []
        for given, (shape, floating) in specs.items():
            if (name := prefix + given) not in self._places:
                # Looking for the nearest name is slow, and the first says enough.
                near = self._places if not problems else None
                problems.append(_unknown(name, near))
                continue
            own = self._places[name].tensor
            if name in self._quantized:
                problems.append(f"{name} is quantized, and cannot be updated")
            elif list(shape) != (whole := list(self._places[name].shape)):
                problems.append(f"{name} has the shape {whole}, not {list(shape)}")
            elif floating != own.is_floating_point():
                problems.append(f"{name} holds {own.dtype}, and other numbers were given")
        if problems:
            raise InvalidRequest(f"nothing was loaded: {listed(problems, '; ')}")
        return {given: prefix + given for given in specs}

    def _prefix(self, specs: Mapping[str, Spec], component: str | None) -> str:
        """A component's own file, or a base model's, leaves out the start of its names."""
        if component is not None:
            if component not in self._modules:
                raise InvalidRequest(unknown("component", component, filter(None, self._modules)))
            return f"{component}."
        known = {p: sum(p + name in self._places for name in specs) for p in ("", *self._prefixes)}
        best = [prefix for prefix, count in known.items() if count == max(known.values())]
        if len(best) > 1 and best[0]:
            names = " and ".join(prefix.rstrip(".") for prefix in best)
            raise InvalidRequest(f"these weights' names fit {names}; say which with `component`")
        return best[0]

    def spool(self, tensors: Mapping[str, Tensor], folder: Path) -> dict[str, Path]:
        """Writes checked tensors a file each, so that a later update can replace any of them."""
        files = {}
        for name, given in tensors.items():
            first = self._first[name]
            tensor = torch.as_tensor(given).to(self._places[name].tensor.dtype).contiguous()
            file = files[first] = folder / f"{first}.safetensors"
            if not file.exists():
                save_file({first: tensor}, file)
            elif not load_file(file)[first].equal(tensor):
                raise InvalidRequest(
                    f"nothing was loaded: {name} is given twice or is tied to another weight, "
                    "and the values differ"
                )
        return files

    def spool_files(
        self, sources: list[Path], component: str | None, folder: Path
    ) -> tuple[list[str], dict[str, Path]]:
        """Also returns the names that they hold."""
        names = self.check({n: spec for each in sources for n, spec in _specs(each)}, component)
        files: dict[str, Path] = {}
        for source in sources:
            with safe_open(source, "pt") as file:
                for given in file.offset_keys():
                    files |= self.spool({names[given]: file.get_tensor(given)}, folder)
        return list(names.values()), files

    def load(self, files: Mapping[str, Path], version: int | str) -> None:
        """Weights that are discarded get theirs when they come back."""
        for name, file in files.items():
            place = self._places[name]
            if not (own := local(place.tensor)).is_meta:
                own.copy_(local(place.share_of(load_file(file)[name])))
        self._files.update(files)
        self._kept_names.difference_update(files)
        self.version = version

    def move_to_cpu(self) -> None:
        """Layer by layer, since a model may be spread over devices, or refuse `to`."""
        layers = [layer for module in self._modules.values() for layer in module.modules()]
        for layer in layers:
            own = chain(layer.parameters(recurse=False), layer.buffers(recurse=False))
            if away := [t.device for t in own if t.device.type not in ("cpu", "meta")]:
                self._homes.setdefault(layer, away[0])
        for layer in self._homes:
            _move(layer, torch.device("cpu"))
        note_replacements(self._modules.values())

    def keep_edits(self) -> None:
        """Before `discard`. The file has no name, so it ends with this process, as the edits do."""
        if not self.edited or self._samples is not None:
            return
        own = {n: local(p.tensor).data for n, p in self._parameters() if self._first[n] == n}
        own = {name: tensor for name, tensor in own.items() if name not in self._quantized}
        try:
            self._kept = tempfile.TemporaryFile()  # noqa: SIM115
            torch.save(own, self._kept)
        except (OSError, RuntimeError) as error:
            self._kept = None
            where = tempfile.gettempdir()
            raise InvalidRequest(f"its edited weights cannot be kept in {where}: {error}") from None
        self._kept_names = set(own)

    def discard(self) -> None:
        """Leaves each parameter's shape and dtype. Buffers and adapters stay."""
        if self._samples is None:
            self._samples = {}
            for name, place in self._parameters():
                if place.tensor.device.type != "cpu":
                    self._homes.setdefault(place.layer, place.tensor.device)
                if name not in self._quantized:
                    self._samples[name] = _sample(place.tensor)
        for _, place in self._parameters():
            if is_distributed(own := place.tensor):
                _put(place, _parameter(torch.empty_like(own, device="meta")))
            else:
                _put(place, _parameter(torch.empty(own.shape, dtype=own.dtype, device="meta")))
        note_replacements(self._modules.values())

    def bring_back(self, load_again: Callable[[], Modules]) -> None:
        if self._samples is not None:
            try:
                self._reload(load_again, self._samples)
            except BaseException:
                self.discard()
                raise
            if self._kept:
                self._kept.close()
            self._samples, self._kept, self._kept_names = None, None, set()
        for layer, device in self._homes.items():
            _move(layer, device)
        self._homes.clear()
        note_replacements(self._modules.values())

    def _reload(self, load_again: Callable[[], Modules], samples: dict[str, Tensor]) -> None:
        own = dict(self._parameters())
        kept = {}
        if self._kept and self._kept_names:
            self._kept.seek(0)
            kept = torch.load(self._kept, map_location="cpu", weights_only=True)
        elsewhere = self._files.keys() | self._kept_names
        stock = [name for name in own if self._first[name] not in elsewhere]
        fresh = places(load_again()) if stock else {}
        changed = [
            name
            for name in stock
            if name not in fresh
            or (name in samples and not _is_same(fresh[name].tensor, own[name], samples[name]))
        ]
        if changed:
            raise InvalidRequest(
                "the checkpoint no longer has the weights that the stage had; put it back, give "
                f"them to update_weights, or restart the stage. These differ: {listed(changed)}"
            )
        for name, place in own.items():
            if (first := self._first[name]) != name:
                _put(place, own[first].tensor)
            elif name in self._kept_names:
                tensor = kept[name].to(self._homes.get(place.layer, "cpu"))
                _put(place, _parameter(laid_out_like(place.tensor, tensor)))
            elif name in self._files:
                device = self._homes.get(place.layer, "cpu")
                tensor = place.share_of(load_file(self._files[name])[name])
                _put(place, _parameter(tensor.to(device, copy=True)))
            elif (share := place.share_of(fresh[name].tensor)) is not fresh[name].tensor:
                _put(place, _parameter(share))
            else:
                _put(place, share)

    def _parameters(self) -> Iterator[tuple[str, Place]]:
        return ((n, p) for n, p in self._places.items() if p.attribute in p.layer._parameters)


def _prefixes(name: str, module: nn.Module) -> list[str]:
    inner = name or getattr(module, "base_model_prefix", "")
    return [f"{inner}."] if inner else []


def _unknown(name: str, known: Mapping[str, Place] | None) -> str:
    told = unknown("weight", name, known or ())
    if "; valid: " not in told:
        return told
    return f"unknown weight {name!r}" + (f" (one is {next(iter(known))!r})" if known else "")


def _specs(source: Path) -> list[tuple[str, Spec]]:
    try:
        with safe_open(source, "pt") as file:
            slices = [(name, file.get_slice(name)) for name in file.offset_keys()]
            return [(n, (s.get_shape(), s.get_dtype().startswith(("F", "BF")))) for n, s in slices]
    except (SafetensorError, OSError) as error:
        raise InvalidRequest(f"{source} cannot be read as safetensors: {error}") from None


def _is_quantized(tensor: Tensor) -> bool:
    packed = isinstance(tensor, nn.Parameter) and tensor.dtype.itemsize == 1
    return packed or type(local(tensor)) not in (nn.Parameter, Tensor)


def _sample(tensor: Tensor) -> Tensor:
    """Enough to tell another checkpoint by."""
    flat = local(tensor).flatten()
    return flat[:: max(1, len(flat) // 61)].to("cpu", torch.float64, copy=True).nan_to_num()


def _is_same(fresh: Tensor, place: Place, sample: Tensor) -> bool:
    """Not for quantized weights, which some kernels lay out anew at their first use."""
    return fresh.shape == place.shape and _sample(place.share_of(fresh)).equal(sample)


def _parameter(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def _put(place: Place, tensor: Tensor) -> None:
    place.layer._parameters[place.attribute] = tensor  # type: ignore[assignment]


def _move(layer: nn.Module, device: torch.device) -> None:
    nn.Module._apply(layer, lambda t: t if t.is_meta else t.to(device), recurse=False)
