"""Transcribes a long clip with a model that only hears short ones, such as Moonshine.

The stock pipeline ends such a transcript at its token limit, and its `chunk_length_s` repeats the
words in which the chunks overlap."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .silence import is_silent
from .streams.transcript import Transcript

WINDOW_S = 30  # The most that a model hears at once.
_SEARCH_S = 10  # The part of a window in which to look for a pause.
_PAUSE_S = 0.2


def transcribe_in_windows(
    transcribe: Callable[[NDArray[Any]], dict[str, Any]], samples: NDArray[Any], rate: int
) -> dict[str, Any]:
    """Call the stock pipeline on each window, and join the texts."""
    texts = []
    for window in _windows(samples, rate):
        if not is_silent(window, rate) and (text := transcribe(window)["text"]):
            texts.append(text)
            if transcript := Transcript.current():
                transcript.settle(f"{text} ")
    return {"text": " ".join(texts)}


def _windows(samples: NDArray[Any], rate: int) -> Iterator[NDArray[Any]]:
    """Cut each window at the quietest moment near its end, but leave a second or more after it."""
    first, pause = (WINDOW_S - _SEARCH_S) * rate, int(_PAUSE_S * rate)
    while len(samples) > WINDOW_S * rate:
        sums = np.square(samples[first : (WINDOW_S - 1) * rate], dtype=np.float64).cumsum()
        cut = first + int((sums[pause:] - sums[:-pause]).argmin()) + pause // 2
        yield samples[:cut]
        samples = samples[cut:]
    yield samples
