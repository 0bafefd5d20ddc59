"""Shards the weights of every block over the ranks, for `tensor` and `hsdp`."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from diffusers.hooks.tensor_parallel import resolve_tp_shard_specs
from torch import Tensor, nn

from ....transport.errors import ConfigError
from ...ranks.process_group import ProcessGroup
from ...ranks.shards import WeightRef


def apply_tensor_parallel(model: Any, group: ProcessGroup) -> None:
    """Slice the linear layers as diffusers' `_tp_plan` says.

    diffusers' own way to apply the plan refuses CPUs. Its DTensors also do not record how a fused
    layer was sliced, which weight updates need."""
    try:
        specs = resolve_tp_shard_specs(model, model._tp_plan, group.size)
    except ValueError as error:
        raise ConfigError(f"parallel.tensor: {error}") from error
    for name, (dim, fused) in specs.items():
        path, _, attribute = name.rpartition(".")
        weight = WeightRef(model.get_submodule(path), attribute)
        if dim is None:  # The ranks' outputs are summed, so only rank 0 adds this bias.
            weight.shard(torch.zeros_like if group.rank else torch.clone)
        else:
            weight.shard(partial(_slice, group, fused, dim))
        if dim == 1:
            weight.layer.forward = partial(_row_parallel_linear, weight.layer, group, fused)


def _slice(group: ProcessGroup, fused: list[int], dim: int, full: Tensor) -> Tensor:
    """Take this rank's slice of each of the projections, of these sizes, that are fused in one."""
    return torch.cat([x.chunk(group.size, dim)[group.rank] for x in full.split(fused, dim)], dim)


def _row_parallel_linear(layer: Any, group: ProcessGroup, fused: list[int], x: Tensor) -> Tensor:
    if x.shape[-1] == layer.in_features:  # No column-parallel layer has sliced the input.
        x = _slice(group, fused, -1, x)
    output = nn.functional.linear(x, layer.weight, layer.bias)
    dist.all_reduce(output, group=group.group)
    return output


def apply_fsdp(models: Iterable[Any], shard: int, device: torch.device) -> None:
    """Shard with FSDP2, which gathers each block's weights for its forward and then drops them."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    shape = dist.get_world_size() // shard, shard
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("replicate", "shard"))
    for model in models:
        model.requires_grad_(False)
        # FSDP takes neither scalars nor mixed dtypes, so every rank keeps those whole.
        whole = {w for w in model.parameters() if w.dtype != model.dtype or not w.ndim}
        lists = (child for child in model.children() if isinstance(child, nn.ModuleList))
        for module in (*(block for each in lists for block in each), model):
            if not isinstance(module, nn.ModuleList | nn.ModuleDict):
                fully_shard(module, mesh=mesh, reshard_after_forward=True, ignored_params=whole)


def resetting_fsdp(model: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run `forward`, and reset FSDP if it fails. Otherwise blocks would stay gathered."""
    try:
        return forward(*args, **kwargs)
    except BaseException:
        model.reset_iter_state()
        raise
