"""Ring attention: keys and values go round the ranks, while each attends to the block that it has.

The kernels that also return log-sum-exp are private to torch, and only this file uses them."""

import torch
import torch.distributed as dist
from torch import Tensor

from ...ranks.process_group import ProcessGroup

_HIDDEN = -1e30  # not -inf: a block may be all padding


def ring_attention(
    team: ProcessGroup,
    query: Tensor,  # [batch, tokens, heads, dim]
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,  # over all ranks' keys
    scale: float | None,
    lengths: list[int],  # of each member's keys
) -> Tensor:
    query, block = query.transpose(1, 2), [x.transpose(1, 2).contiguous() for x in (key, value)]
    biases = [None] * team.size if mask is None else _bias(mask, query.dtype).split(lengths, -1)
    after, before = (team.members[(team.rank + way) % team.size] for way in (1, -1))
    total, weight = None, torch.empty(0)
    for turn in range(team.size):
        owner = (team.rank - turn) % team.size
        coming, transfers = [], []
        if turn + 1 < team.size:
            coming = [x.new_empty(*x.shape[:2], lengths[owner - 1], x.shape[3]) for x in block]
            sends = [dist.P2POp(dist.isend, x, after, team.group) for x in block]
            receives = [dist.P2POp(dist.irecv, x, before, team.group) for x in coming]
            transfers = dist.batch_isend_irecv(sends + receives)
        output, lse = _attention(query, block[0], block[1], biases[owner], scale)
        if total is None:
            total, weight = output.float(), lse
        else:
            total = total.lerp(output.float(), torch.sigmoid(lse - weight))
            weight = torch.logaddexp(weight, lse)
        for transfer in transfers:
            transfer.wait()
        block = coming
    assert total is not None
    return total.to(query.dtype).transpose(1, 2)


def _bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    lowest = max(_HIDDEN, torch.finfo(dtype).min / 2)
    bias = torch.where(mask, 0, lowest) if mask.dtype == torch.bool else mask.float().clamp(lowest)
    return bias.to(dtype)


def _attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float | None
) -> tuple[Tensor, Tensor]:
    aten, tokens = torch.ops.aten, query.shape[2]
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    if query.device.type == "cpu":
        output, lse = aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, attn_mask=bias, scale=scale
        )
    else:
        if isinstance(bias, Tensor):  # the kernel wants its rows aligned to 16
            keys = bias.shape[-1]
            bias = torch.nn.functional.pad(bias, (0, -keys % 16)).contiguous()[..., :keys]
            bias = bias.expand(*query.shape[:3], keys)
        output, lse, *_ = aten._scaled_dot_product_efficient_attention(
            query, key, value, bias, True, scale=scale
        )
    return output, lse[..., :tokens, None].float()
