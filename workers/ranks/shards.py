"""Tracks weights of which a rank holds only a shard: DTensors, and plain tensors that we sliced."""

import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# The attribute in which a layer keeps the full shape and the slicer of each weight that we sliced.
_SLICED = "_omnistage_sliced"


class WeightRef(NamedTuple):
    """Refers to a parameter or buffer by its layer and attribute.

    The reference stays valid when the tensor is replaced, or an adapter wraps the layer."""

    layer: nn.Module
    attribute: str

    @property
    def tensor(self) -> Any:
        return getattr(self.layer, self.attribute)

    @property
    def full_shape(self) -> torch.Size:
        """The shape of the weight before it was sharded."""
        sliced = vars(self.layer).get(_SLICED, {}).get(self.attribute)
        return torch.Size(sliced[0] if sliced else self.tensor.shape)

    def put(self, tensor: Tensor) -> None:
        """Replace the parameter. A `Parameter` is used as it is, so tied weights stay tied."""
        if not isinstance(tensor, nn.Parameter):
            tensor = nn.Parameter(tensor, requires_grad=False)
        self.layer._parameters[self.attribute] = tensor

    def shard(self, slicer: Callable[[Tensor], Tensor]) -> None:
        """Keep only `slicer(weight)`, and remember `slicer` for later values of the weight."""
        vars(self.layer).setdefault(_SLICED, {})[self.attribute] = self.tensor.shape, slicer
        self.put(self.shard_of(self.tensor))

    def shard_of(self, full: Tensor) -> Any:
        """Return a copy of this rank's shard of `full`, or `full` itself if it is not sharded."""
        if sliced := vars(self.layer).get(_SLICED, {}).get(self.attribute):
            return sliced[1](full.data).clone(memory_format=torch.contiguous_format)
        if is_distributed(self.tensor) and not is_distributed(full):
            from torch.distributed.tensor import distribute_tensor

            mesh, placements = self.tensor.device_mesh, self.tensor.placements
            return distribute_tensor(full.data, mesh, placements, src_data_rank=None).clone()
        return full


def is_distributed(tensor: Any) -> bool:
    """Whether `tensor` is a DTensor. The name is compared, as the import takes a second."""
    return type(tensor).__name__ == "DTensor"


def local(tensor: Any) -> Tensor:
    """Return the plain tensor that this rank holds: a DTensor's shard, or `tensor` itself."""
    shard: Tensor = tensor._local_tensor if is_distributed(tensor) else tensor
    return shard


def from_local(shard: Tensor, like: Any) -> Tensor:
    """Reverse `local`: wrap `shard` in a DTensor with the layout of `like`, if that is one."""
    if is_distributed(like):
        layout = {"shape": like.shape, "stride": like.stride()}
        shard = type(like).from_local(shard, like.device_mesh, like.placements, **layout)
    return shard


def refresh_fsdp(layers: Iterable[nn.Module]) -> None:
    """Tell FSDP that weights were replaced. It renews its own references after an `_apply`."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    for layer in layers:
        if fsdp and isinstance(layer, fsdp.FSDPModule):
            layer._apply(lambda tensor: tensor, recurse=False)
