"""Runs decode steps as CUDA graphs: one launch in place of a model's hundreds of kernels.

A graph repeats its kernels on the same memory. Each graph therefore covers a fixed number of slots
and offsets, both powers of two, and reads everything that varies from one input tensor.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...model.packed.attention import packed_forward
from ...model.packed.cache import LENGTH_STEP, CacheView, KVCache, Span
from ...model.tolerance import replay_agrees
from ...runtime.device.memory import is_out_of_memory
from ..sequence import Sequence

log = logging.getLogger(__name__)


class DecodeGraphs:
    """Captures a graph for each shape at first use, and discards all when the cache moves."""

    def __init__(self, model: Any, cache: KVCache) -> None:
        self._model = model
        self._cache = cache
        self._usable = True
        # By slots and length: the graph's input tensor, and the function that replays it.
        self._graphs: dict[tuple[int, int], tuple[Tensor, Callable[[], Tensor]]] = {}
        cache.on_move = self._graphs.clear

    def replay(self, decodes: dict[Sequence, Span]) -> Tensor | None:
        """Return the logits on the device, or None if the step needs an ordinary forward."""
        needs_more = any(s.adapters or s.hidden_layers or s.tokens[-1] < 0 for s in decodes)
        if needs_more or not self._usable:
            return None
        slots = [span.slot for span in decodes.values()]
        longest = max(LENGTH_STEP, *(span.end for span in decodes.values()))
        rows = min(self._cache.slots, _power_of_two(max(slots) + 1))
        length = min(self._cache.length, _power_of_two(longest))
        table = [[0, 0, 0, 0]] * rows
        for sequence, span in decodes.items():
            table[span.slot] = [sequence.tokens[-1], span.start, span.start + sequence.shift, 1]
        given, device = torch.tensor(table), self._model.device
        if (rows, length) not in self._graphs:
            inputs = given.to(device, copy=True)
            try:
                self._graphs[rows, length] = inputs, capture(partial(self._step, length), inputs)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                log.warning("decoding without CUDA graphs: %s", error)
                self._usable = False
                return None
        inputs, run = self._graphs[rows, length]
        inputs.copy_(given, non_blocking=True)
        wanted = torch.tensor(slots).to(device, non_blocking=True)
        return run()[wanted]

    def _step(self, length: int, inputs: Tensor) -> Tensor:
        """Decode one token in each active slot. A second run writes the same KV, so it is safe."""
        ids, offsets, positions, active = inputs.T[:, None]
        active = active.bool().view(-1, 1, 1)
        view = CacheView(self._cache, 0, offsets.T, length, active=active)
        output = packed_forward(self._model, [view], input_ids=ids, position_ids=positions)
        logits: Tensor = output.logits[0]
        return logits


def capture(step: Callable[[Tensor], Tensor], inputs: Tensor) -> Callable[[], Tensor]:
    """Record `step(inputs)`, and return a function that replays it on that same tensor.

    A first run selects the kernels. That run raises if the model waits for the device, as routing
    to experts may, because a graph would leave out what the host then decides."""
    with torch.cuda.device(inputs.device):
        stream, mode = torch.cuda.Stream(), torch.cuda.get_sync_debug_mode()
        stream.wait_stream(torch.cuda.current_stream())
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.cuda.stream(stream):
                expected = step(inputs)
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            logits = step(inputs)

    def replay() -> Tensor:
        graph.replay()
        return logits

    if not replay_agrees(replay(), expected):
        raise RuntimeError("a replay differs from the step that it records")
    return replay


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
