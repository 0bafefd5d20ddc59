"""Where each of a model's own weights is, by its name, whatever adapters are loaded."""

from collections.abc import Mapping
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...ranks.shards import share_of, whole_shape

Modules = Mapping[str, nn.Module]  # by the prefix of their weights' names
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
