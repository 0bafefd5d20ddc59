"""`tensor` and `hsdp`: each rank holds a part of every block's weights."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from diffusers.hooks.tensor_parallel import resolve_tp_shard_specs
from torch import Tensor, nn

from ....transport.errors import ConfigError
from ...ranks.process_group import ProcessGroup
from ...ranks.shards import cut


def by_tensor(model: Any, team: ProcessGroup) -> None:
    """Cuts linear layers as diffusers plans it. Its own way to apply that refuses CPUs, and its
    DTensors do not say how a fused layer was cut, which new weights need."""
    try:
        specs = resolve_tp_shard_specs(model, model._tp_plan, team.size)
    except ValueError as error:
        raise ConfigError(f"parallel.tensor: {error}") from error
    for name, (dim, blocks) in specs.items():
        path, _, attribute = name.rpartition(".")
        layer = model.get_submodule(path)
        if dim is None:  # the bias of a layer whose outputs are summed counts once
            cut(layer, attribute, torch.zeros_like if team.rank else torch.clone)
            continue
        cut(layer, attribute, functools.partial(_own_part, team, blocks, dim))
        if dim == 1:
            layer.forward = functools.partial(_summed, layer, team, blocks)


def _own_part(team: ProcessGroup, blocks: list[int], dim: int, whole: Tensor) -> Tensor:
    return torch.cat([x.chunk(team.size, dim)[team.rank] for x in whole.split(blocks, dim)], dim)


def _summed(layer: nn.Linear, team: ProcessGroup, blocks: list[int], rows: Tensor) -> Tensor:
    if rows.shape[-1] == layer.in_features:  # no layer before it has split them
        rows = _own_part(team, blocks, -1, rows)
    output = nn.functional.linear(rows, layer.weight, layer.bias)
    dist.all_reduce(output, group=team.group)
    return output


def fully(models: Iterable[Any], shard: int, device: torch.device) -> None:
    """FSDP2 gathers each block's weights for its forward, and drops them after."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    shape = dist.get_world_size() // shard, shard
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("replicate", "shard"))
    for model in models:
        model.requires_grad_(False)
        whole = {w for w in model.parameters() if w.dtype != model.dtype or not w.ndim}
        lists = (child for child in model.children() if isinstance(child, nn.ModuleList))
        for module in (*(block for each in lists for block in each), model):
            if not isinstance(module, nn.ModuleList | nn.ModuleDict):
                fully_shard(module, mesh=mesh, reshard_after_forward=True, ignored_params=whole)


def resetting(model: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return forward(*args, **kwargs)
    except BaseException:
        model.reset_iter_state()  # or blocks would stay gathered
        raise
