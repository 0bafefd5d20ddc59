"""A model's own weights: loading new ones, moving them away, and letting them go."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import IO

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from ....transport.errors import InvalidRequest, listed
from ...ranks.shards import is_distributed, laid_out_like, local, note_replacements
from .parameters import ADAPTER_PREFIX, Modules, Place, places
from .updates import Spec, Updates

__all__ = ["ADAPTER_PREFIX", "Modules", "Place", "Spec", "Weights", "places"]


class Weights(Updates):
    def __init__(self, modules: Modules) -> None:
        super().__init__(modules)
        self.version: int | str = 0
        self._files: dict[str, Path] = {}  # of every weight that was updated
        self._homes: dict[nn.Module, torch.device] = {}  # of the layers that were moved away
        self._checksums: dict[str, Tensor] | None = None  # of the weights, while they are discarded
        self.edited = False  # by an extension, so no file is known to have their values
        self._kept: IO[bytes] | None = None  # those values, while they are discarded
        self._kept_names: set[str] = set()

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
        if not self.edited or self._checksums is not None:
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
        if self._checksums is None:
            self._checksums = {}
            for name, place in self._parameters():
                if place.tensor.device.type != "cpu":
                    self._homes.setdefault(place.layer, place.tensor.device)
                if name not in self._quantized:
                    self._checksums[name] = _checksum(place.tensor)
        for _, place in self._parameters():
            if is_distributed(own := place.tensor):
                _put(place, _parameter(torch.empty_like(own, device="meta")))
            else:
                _put(place, _parameter(torch.empty(own.shape, dtype=own.dtype, device="meta")))
        note_replacements(self._modules.values())

    def bring_back(self, load_again: Callable[[], Modules]) -> None:
        if self._checksums is not None:
            try:
                self._reload(load_again, self._checksums)
            except BaseException:
                self.discard()
                raise
            if self._kept:
                self._kept.close()
            self._checksums, self._kept, self._kept_names = None, None, set()
        for layer, device in self._homes.items():
            _move(layer, device)
        self._homes.clear()
        note_replacements(self._modules.values())

    def _reload(self, load_again: Callable[[], Modules], checksums: dict[str, Tensor]) -> None:
        own = dict(self._parameters())
        kept = {}
        if self._kept and self._kept_names:
            self._kept.seek(0)
            kept = torch.load(self._kept, map_location="cpu", weights_only=True)
        elsewhere = self._files.keys() | self._kept_names
        stock = [name for name in own if self._first[name] not in elsewhere]
        shares = self._shares(stock, places(load_again()), checksums) if stock else {}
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
            else:
                _put(place, shares[name])

    def _shares(
        self, names: list[str], fresh: dict[str, Place], checksums: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        """This rank's parts of a second model's weights, if they are those that it discarded.

        Quantized ones have no checksum, as some kernels lay them out anew at their first use."""
        shares, changed = {}, []
        for name in names:
            place, checksum = self._places[name], checksums.get(name)
            whole = fresh[name].tensor if name in fresh else None
            if whole is None or (checksum is not None and whole.shape != place.shape):
                changed.append(name)
                continue
            share = place.share_of(whole)
            if checksum is not None and not _checksum(share).equal(checksum):
                changed.append(name)
            elif self._first[name] == name:
                shares[name] = whole if share is whole else _parameter(share)
        if changed:
            raise InvalidRequest(
                "the checkpoint no longer has the weights that the stage had; put it back, give "
                f"them to update_weights, or restart the stage. These differ: {listed(changed)}"
            )
        return shares

    def _parameters(self) -> Iterator[tuple[str, Place]]:
        return ((n, p) for n, p in self._places.items() if p.attribute in p.layer._parameters)


def _checksum(tensor: Tensor) -> Tensor:
    """A checksum of every value and its position, computed on the tensor's own device."""
    flat = local(tensor).flatten()
    words = flat.view({1: torch.int8, 2: torch.int16}.get(flat.element_size(), torch.int32))
    positions = torch.arange(1, min(len(words), 2**20) + 1, device=words.device)
    return torch.stack([(part * positions[: len(part)]).sum() for part in words.split(2**20)]).cpu()


def _parameter(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def _put(place: Place, tensor: Tensor) -> None:
    place.layer._parameters[place.attribute] = tensor  # type: ignore[assignment]


def _move(layer: nn.Module, device: torch.device) -> None:
    nn.Module._apply(layer, lambda t: t if t.is_meta else t.to(device), recurse=False)
