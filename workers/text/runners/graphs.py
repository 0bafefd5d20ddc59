"""Records a decode step once and replays it: as a CUDA graph, or on a CPU with native kernels.

A graph repeats its operators on the same memory. Each graph therefore covers a fixed number of rows
and pages, both powers of two, and reads everything that varies from a few input tensors.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...model.native import replay
from ...model.packed.attention import packed_forward
from ...model.packed.batch import Batch, Span, page_indices
from ...model.packed.cache import KVCache, PageTable
from ...model.tolerance import agrees
from ...runtime.device.memory import is_out_of_memory
from ..sequence import Sequence

log = logging.getLogger(__name__)

# Records a step of a number of rows. The function that it returns replays some of those rows.
Capture = Callable[[Callable[[], Tensor], int], Callable[[int], Tensor]]
MOST_CPU_ROWS = 64  # Beyond this, Python's share of a step is small.


class DecodeGraphs:
    """Captures a graph for each shape at first use."""

    def __init__(self, model: Any, cache: KVCache) -> None:
        self._model, self._cache = model, cache
        self._capture = capture_on(model.device)
        # The native attention kernel reads only a row's real pages, and finds them after a move.
        self._native = self._capture is replay.capture
        self._graphs: dict[tuple[int, int], _Graph] = {}
        self._moves = cache.moves
        self._usable = True

    def clear(self) -> None:
        self._graphs.clear()

    def replay(self, spans: dict[Sequence, Span]) -> Tensor | None:
        """Return the step's logits, or None if it needs an ordinary forward."""
        plain = all(
            span.decodes and not (s.adapters or s.hidden_layers or s.tokens[-1] < 0)
            for s, span in spans.items()
        )
        if not (plain and self._usable) or (self._native and len(spans) > MOST_CPU_ROWS):
            return None
        if self._moves != self._cache.moves and not self._native:
            self.clear()
        self._moves = self._cache.moves
        longest = max(2**14 if self._native else 256, *(span.end for span in spans.values()))
        shape = _power_of_two(len(spans)), _power_of_two(longest)
        if shape not in self._graphs:
            try:
                self._graphs[shape] = _Graph(self._model, self._cache, shape, self._capture, spans)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                log.warning("decode steps are not replayed: %s", error)
                self._usable = False
                return None
        return self._graphs[shape].replay(spans)


class _Graph:
    """A recorded step, and its input tensors. `shape` is its most rows and tokens."""

    def __init__(
        self,
        model: Any,
        cache: KVCache,
        shape: tuple[int, int],
        capture: Capture,
        spans: dict[Sequence, Span],
    ) -> None:
        (rows, tokens), device = shape, model.device
        self._model, self._cache = model, cache
        self._spans = [Span(PageTable(), tokens - 1, tokens, decodes=True)] * rows
        self._inputs = torch.zeros(2, 1, rows, dtype=torch.long, device=device)  # Ids, positions.
        self._lengths = torch.zeros(rows, dtype=torch.int32, device=device)
        width = tokens // cache.page_size
        self._pages = {window: self._lengths.new_zeros(rows, width) for window in cache.pools}
        # Other inputs are recorded than are checked, so a value that the recording froze shows.
        self._load(spans)
        self._inputs.copy_((self._inputs // 2 - 1).abs())
        self._run = capture(self._step, rows)
        got, live = self.replay(spans).clone(), slice(len(spans))
        if not agrees(got, self._step()[live], lambda: self._step()[live]):
            raise RuntimeError("a replay differs from the step that it records")

    def replay(self, spans: dict[Sequence, Span]) -> Tensor:
        self._load(spans)
        return self._run(len(spans))[: len(spans)]

    def _load(self, spans: dict[Sequence, Span]) -> None:
        """Fill the inputs. Spare rows repeat the first, and so write the same KV to its slot."""
        pairs = list(spans.items())
        pairs += pairs[:1] * (len(self._spans) - len(pairs))
        ids = [sequence.tokens[-1] for sequence, _ in pairs]
        positions = [span.start + sequence.shift for sequence, span in pairs]
        self._inputs.copy_(torch.tensor([[ids], [positions]]))
        self._lengths.copy_(torch.tensor([span.end for _, span in pairs]))
        for window, pages in self._pages.items():
            indices = page_indices([span for _, span in pairs], window)
            pages[:, : indices.shape[1]].copy_(indices)

    def _step(self) -> Tensor:
        """Decode one token in each row. A second run overwrites the same KV, so it is safe."""
        batch = Batch(self._cache, self._spans, self._lengths, self._pages)
        ids, positions = self._inputs
        output = packed_forward(self._model, batch, input_ids=ids, position_ids=positions)
        logits: Tensor = output.logits[0]
        return logits


def capture_on(device: torch.device) -> Capture:
    return _capture_cuda if device.type == "cuda" else replay.capture


def _capture_cuda(step: Callable[[], Tensor], rows: int) -> Callable[[int], Tensor]:
    """Record a CUDA graph, which always computes all of its rows.

    A first run selects the kernels. That run raises if the model waits for the device, as routing
    to experts may, because a graph would leave out what the host then decides."""
    stream, mode = torch.cuda.Stream(), torch.cuda.get_sync_debug_mode()
    stream.wait_stream(torch.cuda.current_stream())
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(stream):
            step()
    finally:
        torch.cuda.set_sync_debug_mode(mode)
        torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        logits = step()

    def run(_live_rows: int) -> Tensor:
        graph.replay()
        return logits

    return run


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
