"""Finds a model's own weights by name, whatever adapters are loaded."""

from collections.abc import Mapping
from itertools import chain

from torch import nn

from ...ranks.shards import WeightRef

Modules = Mapping[str, nn.Module]  # A stage's models, by the prefix of their weights' names.
ADAPTER_PREFIX = "omniadapter"  # Starts every adapter's id, which peft puts in its weights' names.
_PEFT_WRAPPERS = ("base_layer", "original_module")  # Where peft keeps a layer that it has wrapped.


def weight_refs(modules: Modules) -> dict[str, WeightRef]:
    """Return the weights under the names that `state_dict` gives when no adapter is loaded."""
    refs = {}
    for prefix, module in modules.items():
        for path, layer in module.named_modules(prefix=prefix, remove_duplicate=False):
            segments = [each for each in path.split(".") if each and each not in _PEFT_WRAPPERS]
            for attribute, tensor in chain(layer._parameters.items(), layer._buffers.items()):
                name = ".".join([*segments, attribute])
                saved = attribute not in layer._non_persistent_buffers_set
                if tensor is not None and saved and ADAPTER_PREFIX not in name:
                    refs[name] = WeightRef(layer, attribute)
    return refs
