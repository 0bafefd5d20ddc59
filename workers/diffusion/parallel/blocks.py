"""`pipeline`: each rank holds a stretch of a transformer's blocks, and passes their tokens on.

Every rank runs the stock forward. Another's block returns NaN, so a model whose blocks are more
than a line cannot give a plausible output."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ....transport.errors import ConfigError, StageError
from ...model.engine import tensors_of
from ...ranks.process_group import ProcessGroup
from ...ranks.shards import cut
from ..cache.stock import Streams, blocks_of
from ..calls import Function, wrap_calls


class Relay:
    def __init__(self, model: Any, team: ProcessGroup, device: torch.device) -> None:
        self.team, self._device, self._kind = team, device, type(model).__name__
        self._incoming: list[Tensor] = []
        self._outgoing: list[Tensor] = []
        blocks = blocks_of(model)
        if len(blocks) < team.size:
            raise ConfigError(
                f"parallel.pipeline: {self._kind} has a line of {len(blocks)} transformer blocks, "
                f"and there are {team.size} ranks"
            )
        start, end = _stretches(blocks, team.size)[team.rank : team.rank + 2]
        for index, block in enumerate(blocks):
            streams = Streams(block, "parallel.pipeline")
            if not start <= index < end:
                for layer in block.modules():
                    for name, _ in list(layer.named_parameters(recurse=False)):
                        cut(layer, name, lambda whole: whole.new_empty(0))
                wrap_calls(block, functools.partial(self._skipping, streams, index == end))
            elif index == start and team.rank:
                wrap_calls(block, functools.partial(self._taking_over, streams))

    def _skipping(self, streams: Streams, hands_over: bool, _: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            given = streams.given(args, kwargs)
            if hands_over:  # with whatever the model has done to them between the two blocks
                self._outgoing = given
            return streams.output([torch.full_like(x, torch.nan) for x in given])

        return call

    def _taking_over(self, streams: Streams, block: Function) -> Function:
        return lambda *args, **kwargs: block(**streams.replaced(args, kwargs, self._incoming))

    @contextmanager
    def passing(self) -> Iterator[None]:
        """Around one forward, so that its failure leaves no rank waiting: nothing is sent on."""
        team = self.team
        try:
            if team.rank:
                self._incoming = team.receive(team.rank - 1, self._device)
                if not self._incoming:
                    raise StageError("the rank before it passed nothing on")
            yield
        finally:
            outgoing, self._incoming, self._outgoing = self._outgoing, [], []
            if team.rank + 1 < team.size:
                team.send(outgoing, team.rank + 1)

    def from_last(self, tensor: Tensor) -> Tensor:
        return self.team.share(tensor, self.team.size - 1)

    def check(self, output: Any) -> None:
        if not all(tensor.isfinite().all() for tensor in tensors_of(output)):
            raise ConfigError(
                f"parallel.pipeline: {self._kind} needs more of a block than what it hands the next"
            )


def _stretches(blocks: list[Any], count: int) -> list[int]:
    """Where each starts, and the last one ends: about equal in bytes, and none empty."""
    sizes = torch.tensor([0] + [sum(w.nbytes for w in b.parameters()) for b in blocks]).cumsum(0)
    edges = [0]
    for rank in range(1, count):
        nearest = int((sizes - sizes[-1] * rank // count).abs().argmin())
        edges.append(min(max(nearest, edges[-1] + 1), len(blocks) - count + rank))
    return [*edges, len(blocks)]
