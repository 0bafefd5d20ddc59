"""Decode steps as CUDA graphs: the host launches one, in place of a model's hundreds of kernels.

A graph repeats its kernels on the same memory. So a step covers the first slots up to a power of
two, and their positions up to another, and all that varies lies in one tensor.
"""

import logging
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.device.memory import is_out_of_memory
from .attention import attention
from .slots import LENGTH_STEP, Slots

log = logging.getLogger(__name__)

Step = Callable[[Tensor], Tensor]
Recorder = Callable[[Step, Tensor], Callable[[], Tensor]]  # the result runs it on that very tensor
Forward = Callable[[Any, Tensor, Tensor], Tensor]  # given an attention, ids and positions


class Decode(NamedTuple):
    slot: int
    token: int
    offset: int  # of the token in its slot
    position: int  # as the model counts


class Replays:
    def __init__(
        self, forward: Forward, slots: Slots, device: torch.device, record: Recorder
    ) -> None:
        self._forward = forward
        self._slots = slots
        self._device = device
        self._record: Recorder | None = record
        self._recorded: dict[tuple[int, int], tuple[Tensor, Callable[[], Tensor]]] = {}
        slots.on_move = self._recorded.clear

    def logits(self, decodes: list[Decode]) -> Tensor | None:
        """On the device, and in their order. None if the model cannot be recorded."""
        if self._record is None:
            return None
        slots, length = self._slots.shape
        rows = min(slots, _power_of_two(max(each.slot for each in decodes) + 1))
        length = min(length, _power_of_two(max(LENGTH_STEP, *(d.offset + 1 for d in decodes))))
        table = [[0, 0, 0, 0]] * rows
        for slot, *facts in decodes:
            table[slot] = [*facts, 1]
        given = torch.tensor(table)
        if (rows, length) not in self._recorded:
            try:
                self._recorded[rows, length] = self._new(self._record, given, length)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                log.warning("decoding without CUDA graphs: %s", error)
                self._record = None
                return None
        facts_there, replay = self._recorded[rows, length]
        facts_there.copy_(given, non_blocking=True)
        wanted = torch.tensor([each.slot for each in decodes]).to(self._device, non_blocking=True)
        return replay()[wanted]

    def _new(
        self, record: Recorder, given: Tensor, length: int
    ) -> tuple[Tensor, Callable[[], Tensor]]:
        """A step may run twice, as it writes the same each time."""

        def step(facts: Tensor) -> Tensor:
            tokens, offsets, positions, active = facts.T
            fixed = FixedAttention(self._slots, offsets, active.bool(), length)
            return self._forward(fixed, tokens[None], positions[None])

        facts = given.to(self._device, copy=True)
        return facts, record(step, facts)


class FixedAttention:
    """One token for each of the first slots. Those that are not `active` keep what they hold."""

    def __init__(self, slots: Slots, offsets: Tensor, active: Tensor, length: int) -> None:
        self._slots = slots
        self._layer = 0
        self._length = length
        self._places = torch.arange(len(offsets), device=offsets.device), slice(None), offsets
        self._active = active[:, None, None]
        self._behind = offsets.view(-1, 1, 1, 1) - torch.arange(length, device=offsets.device)
        self._masks: dict[int | None, Tensor] = {}  # by sliding window

    def __call__(
        self,
        query: Tensor,  # [1, heads, rows, dim]
        key: Tensor,
        value: Tensor,
        scaling: float | None = None,
        sliding_window: int | None = None,
        softcap: float | None = None,
        **_others: Any,
    ) -> Tensor:
        (_, heads, rows, dim), seen = query.shape, []
        for cache, new in zip(
            self._slots.layer(self._layer, key, value), (key, value), strict=True
        ):
            cache[self._places] = new[0].transpose(0, 1).where(self._active, cache[self._places])
            seen.append(cache[:rows, :, : self._length])
        self._layer += 1
        if sliding_window not in self._masks:
            hidden = (self._behind < 0) | (self._behind >= (sliding_window or self._length))
            self._masks[sliding_window] = query.new_zeros(hidden.shape).masked_fill(
                hidden, -math.inf
            )
        folded = query[0].transpose(0, 1).reshape(rows, key.shape[1], -1, dim)
        output = attention(folded, seen[0], seen[1], self._masks[sliding_window], scaling, softcap)
        return output.reshape(1, rows, heads, -1)


def cuda_graph(step: Step, facts: Tensor) -> Callable[[], Tensor]:
    """A first run picks the kernels, and raises if the model waits for the device, as one that
    routes to experts may: a graph would leave out what the host then decides."""
    with torch.cuda.device(facts.device):
        stream, mode = torch.cuda.Stream(), torch.cuda.get_sync_debug_mode()
        stream.wait_stream(torch.cuda.current_stream())
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.cuda.stream(stream):
                expected = step(facts)
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            logits = step(facts)

    def replay() -> Tensor:
        graph.replay()
        return logits

    if not torch.allclose(replay(), expected, rtol=0.02, atol=0.1, equal_nan=True):
        raise RuntimeError("a replay differs from the step that it records")
    return replay


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
