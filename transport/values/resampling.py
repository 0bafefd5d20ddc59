"""FFmpeg's resampler, with one thread, and with memory that is freed as soon as it is unused."""

import gc
import weakref
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from av import AudioFrame


class FrameResampler:
    """Converts frames to floats, and if asked to another layout and sample rate."""

    def __init__(self, layout: str | None = None, sample_rate: int | None = None) -> None:
        import av

        # By default each one starts a thread for each core, and resampling uses none of them.
        self._stock = av.AudioResampler("flt", layout, sample_rate, threads=1)
        weakref.finalize(self, _free_graph, self._stock).atexit = False

    def resample(self, frame: "AudioFrame") -> "list[AudioFrame]":
        return self._stock.resample(frame)


def _free_graph(stock: Any) -> None:
    """Break the cycles between PyAV's filter graph and its filters, which it has no method for.

    The garbage collector does not see the graph's buffers, so it would let hundreds pile up."""
    from av.filter import Graph

    graphs = [part for part in gc.get_referents(stock) if isinstance(part, Graph)]
    for part in gc.get_referents(*graphs):
        if isinstance(part, list | dict):
            part.clear()
