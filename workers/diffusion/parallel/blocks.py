"""Pipeline parallelism: each rank holds a range of a transformer's blocks, and passes tokens on.

Every rank runs the stock forward, in which the other ranks' blocks return NaN. So a model whose
blocks are not a plain sequence cannot give a plausible output, and the warm-up refuses it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ....transport.errors import ConfigError, StageError
from ...model.wrapping import Function
from ...nested import leaves, map_leaves
from ...ranks.process_group import ProcessGroup
from ...ranks.shards import WeightRef
from ..blocks import Streams, blocks_of
from ..calls import wrap_calls


class BlockRange:
    """Keeps this rank's blocks of one model, and connects them to the neighbouring ranks'."""

    def __init__(self, model: Any, group: ProcessGroup, device: torch.device) -> None:
        self.group, self._device, self._kind = group, device, type(model).__name__
        self._incoming: list[Tensor] = []
        self._outgoing: list[Tensor] = []
        blocks = blocks_of(model)
        if len(blocks) < group.size:
            raise ConfigError(
                f"parallel.pipeline: {self._kind} has a sequence of {len(blocks)} transformer "
                f"blocks, and there are {group.size} ranks; each needs at least one block"
            )
        start, end = _boundaries(blocks, group.size)[group.rank : group.rank + 2]
        for index, block in enumerate(blocks):
            streams = Streams(block, "parallel.pipeline")
            if not start <= index < end:
                for layer in block.modules():
                    for name, _ in list(layer.named_parameters(recurse=False)):
                        WeightRef(layer, name).shard(lambda full: full.new_empty(0))
                wrap_calls(block, partial(self._skipped, streams, index == end))
            elif index == start and group.rank:
                wrap_calls(block, partial(self._first, streams))

    def _skipped(self, streams: Streams, is_next: bool, _: Any, /, *args: Any, **kw: Any) -> Any:
        """Stand in for another rank's block. `is_next` says that it follows this rank's last."""
        given = streams.given(args, kw)
        if is_next:  # Its inputs include whatever the model does between two blocks.
            self._outgoing = given
        return streams.output([torch.full_like(x, torch.nan) for x in given])

    def _first(self, streams: Streams, block: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Give this rank's first block the tokens that the previous rank sent."""
        return block(**streams.replaced(args, kwargs, self._incoming))

    @contextmanager
    def passing(self) -> Iterator[None]:
        """Wrap one forward. A failed one sends an empty list, so that no rank is left waiting."""
        group = self.group
        try:
            if group.rank:
                self._incoming = group.transfer(dist.recv, group.rank - 1, [], self._device)
                if not self._incoming:
                    raise StageError("the rank before it passed nothing on")
            yield
        finally:
            outgoing, self._incoming, self._outgoing = self._outgoing, [], []
            if group.rank + 1 < group.size:
                group.transfer(dist.send, group.rank + 1, outgoing, self._device)

    def from_last_rank(self, output: Any) -> Any:
        """Return the last rank's output, which alone has passed through every block."""
        return map_leaves(output, partial(self.group.broadcast, member=self.group.size - 1), Tensor)

    def check(self, output: Any) -> None:
        """Refuse a model in whose output a skipped block's NaN shows."""
        if not all(tensor.isfinite().all() for tensor in leaves(output, Tensor)):
            raise ConfigError(
                f"parallel.pipeline: {self._kind} needs more of a block than what it hands the next"
            )


def _boundaries(blocks: list[Any], count: int) -> list[int]:
    """Divide the blocks into `count` non-empty ranges of about equal bytes."""
    sizes = torch.tensor([0] + [sum(w.nbytes for w in b.parameters()) for b in blocks]).cumsum(0)
    edges = [0]
    for rank in range(1, count):
        nearest = int((sizes - sizes[-1] * rank // count).abs().argmin())
        edges.append(min(max(nearest, edges[-1] + 1), len(blocks) - count + rank))
    return [*edges, len(blocks)]
