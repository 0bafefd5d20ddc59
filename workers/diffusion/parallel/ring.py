"""Ring attention: keys and values travel round the ranks, and each attends to the block it holds.

The kernels that also return the log-sum-exp are private to torch. Only this file uses them."""

import torch
import torch.distributed as dist
from torch import Tensor

from ...ranks.process_group import ProcessGroup

_MASKED = -1e30  # A block may be all padding, for which -inf would give NaN.


def ring_attention(
    group: ProcessGroup,
    qkv: list[Tensor],
    *,
    mask: Tensor | None,
    scale: float | None,
    lengths: list[int],
) -> Tensor:
    """Attend from this rank's queries to all ranks' keys.

    Query, key and value are [batch, tokens, heads, dim]. `mask` covers the keys of all ranks, and
    `lengths` has the number of keys on each."""
    query, block = qkv[0].transpose(1, 2), [x.transpose(1, 2).contiguous() for x in qkv[1:]]
    biases = [None] * group.size if mask is None else _bias(mask, query.dtype).split(lengths, -1)
    after, before = (group.members[(group.rank + way) % group.size] for way in (1, -1))
    for turn in range(group.size):
        owner = (group.rank - turn) % group.size
        incoming, transfers = [], []
        if turn + 1 < group.size:  # The next block arrives while this one is used.
            incoming = [x.new_empty(*x.shape[:2], lengths[owner - 1], x.shape[3]) for x in block]
            sends = [dist.P2POp(dist.isend, x, after, group.group) for x in block]
            receives = [dist.P2POp(dist.irecv, x, before, group.group) for x in incoming]
            transfers = dist.batch_isend_irecv(sends + receives)
        output, lse = _attention(query, block, biases[owner], scale)
        if turn == 0:
            total, total_lse = output.float(), lse
        else:  # Each block's output counts by its share of the softmax's denominator.
            total = total.lerp(output.float(), torch.sigmoid(lse - total_lse))
            total_lse = torch.logaddexp(total_lse, lse)
        for transfer in transfers:
            transfer.wait()
        block = incoming
    return total.to(query.dtype).transpose(1, 2)


def _bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn a boolean or additive mask into a finite additive one."""
    lowest = max(_MASKED, torch.finfo(dtype).min / 2)
    bias = torch.where(mask, 0, lowest) if mask.dtype == torch.bool else mask.float().clamp(lowest)
    return bias.to(dtype)


def _attention(
    query: Tensor, block: list[Tensor], bias: Tensor | None, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Return the attention over one block of keys and values, and its log-sum-exp."""
    aten, (key, value) = torch.ops.aten, block
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    if query.device.type == "cpu":
        output, lse = aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, attn_mask=bias, scale=scale
        )
    else:
        if isinstance(bias, Tensor):  # The kernel needs the bias's rows aligned to 16.
            keys = bias.shape[-1]
            bias = torch.nn.functional.pad(bias, (0, -keys % 16)).contiguous()[..., :keys]
            bias = bias.expand(*query.shape[:3], keys)
        output, lse, *_ = aten._scaled_dot_product_efficient_attention(
            query, key, value, bias, True, scale=scale
        )
    return output, lse[..., : query.shape[2], None].float()
