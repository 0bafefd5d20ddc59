"""Sound as a value that stages exchange."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


class Audio:
    """Floats from -1 to 1: one row of samples, or channels x samples."""

    __slots__ = ("sample_rate", "samples")

    def __init__(self, samples: Any, sample_rate: int) -> None:
        self.samples: NDArray[np.float32] = np.asarray(samples, np.float32)
        self.sample_rate = sample_rate
