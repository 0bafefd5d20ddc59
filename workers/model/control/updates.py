"""Checks new weights against a model, and writes them to the spool. The model stays as it is."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from ....transport.errors import InvalidRequest, listed, unknown
from ...ranks.shards import local
from .parameters import Modules, Place, places

Spec = tuple[list[int], bool]  # a shape, and whether the values are floating-point


class Updates:
    def __init__(self, modules: Modules) -> None:
        self._modules = modules
        self._places = places(modules)
        first: dict[int, str] = {}  # tied weights go by the first of their names
        self._first = {n: first.setdefault(id(p.tensor), n) for n, p in self._places.items()}
        self._quantized = {name for name, p in self._places.items() if _is_quantized(p.tensor)}
        self._prefixes = [
            each for name, module in modules.items() for each in _prefixes(name, module)
        ]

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
