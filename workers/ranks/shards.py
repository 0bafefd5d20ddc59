"""Weights of which a rank holds a part: torch's DTensors, and plain ones that we have cut."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

_CUTS = "_omnistage_cuts"


def cut(layer: nn.Module, attribute: str, part: Callable[[Tensor], Tensor]) -> None:
    """Keeps a copy of that part alone, and how to take it from a later value."""
    whole = getattr(layer, attribute)
    vars(layer).setdefault(_CUTS, {})[attribute] = whole.shape, part
    own = share_of(whole, layer, attribute)
    layer._parameters[attribute] = nn.Parameter(own, requires_grad=False)


def whole_shape(layer: nn.Module, attribute: str) -> torch.Size:
    cuts = vars(layer).get(_CUTS, {})
    shape: torch.Size = cuts[attribute][0] if attribute in cuts else getattr(layer, attribute).shape
    return shape


def share_of(whole: Tensor, layer: nn.Module, attribute: str) -> Tensor:
    """What this rank would hold of it, in memory of its own if that is a part."""
    own = getattr(layer, attribute)
    if attribute in vars(layer).get(_CUTS, ()):
        part: Tensor = vars(layer)[_CUTS][attribute][1](whole.data)
        return part.clone(memory_format=torch.contiguous_format)
    if is_distributed(own) and not is_distributed(whole):
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(
            whole.data, own.device_mesh, own.placements, src_data_rank=None
        ).clone()
    return whole


def laid_out_like(like: Any, own: Tensor) -> Tensor:
    """The reverse of `local`."""
    if is_distributed(like):
        layout = {"shape": like.shape, "stride": like.stride()}
        own = type(like).from_local(own, like.device_mesh, like.placements, **layout)
    return own


def is_distributed(tensor: Any) -> bool:
    return type(tensor).__name__ == "DTensor"  # importing the class takes a second


def local(tensor: Any) -> Tensor:
    own: Tensor = tensor._local_tensor if is_distributed(tensor) else tensor
    return own


def note_replacements(modules: Iterable[nn.Module]) -> None:
    """FSDP keeps references of its own to the weights, and looks again after an `_apply`."""
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for layer in (layer for module in modules for layer in module.modules()):
            if isinstance(layer, fsdp.FSDPModule):
                layer._apply(lambda tensor: tensor, recurse=False)
