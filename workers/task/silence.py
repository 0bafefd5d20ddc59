"""Tells silence from sound by the samples alone, for any model that transcribes.

Silence is both faint and steady: zeros, hiss or hum. Speech is never steady, however faint it is.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_FRAME_S = 0.1
_FAINT = 0.03  # A frame's root mean square. It is 30 dB below full scale.
_BANDS_HZ = np.array([100, 400, 800, 1300, 2000, 3000, 4000])
_RISE = 4  # In a frame of noise, a band's power stays below this many times its median.
_LEAST_FRAMES = 10  # A shorter stretch could be one steady vowel.
_LEAKAGE = 1e-5  # The share of a hum's power that spills into other bands, and varies there.


def is_silent(samples: NDArray[Any], rate: int) -> bool:
    frames = _frames(samples, rate)
    return not (_loud(frames).any() or _unsteady(frames).any())


def is_steady(samples: NDArray[Any], rate: int) -> bool:
    """Return whether the samples are noise or a tone, however loud."""
    return not _unsteady(_frames(samples, rate)).any()


def sound_span(samples: NDArray[Any], rate: int) -> tuple[float, float] | None:
    """Return the seconds at which the first sound begins and the last ends, or None in silence."""
    frames = _frames(samples, rate)
    found = np.flatnonzero(_loud(frames) | _unsteady(frames))
    return (int(found[0]) * _FRAME_S, int(found[-1] + 1) * _FRAME_S) if len(found) else None


def _frames(samples: NDArray[Any], rate: int) -> NDArray[Any]:
    """Cut the samples into frames. The last overlaps the one before, since padding is a change."""
    size = max(1, min(round(_FRAME_S * rate), len(samples)))
    rest = len(samples) % size
    whole = np.concatenate([samples[:-rest], samples[-size:]]) if rest else samples
    return whole.reshape(-1, size)


def _loud(frames: NDArray[Any]) -> Any:
    return frames.std(axis=1) > _FAINT


def _unsteady(frames: NDArray[Any]) -> Any:
    if len(frames) < _LEAST_FRAMES:
        return np.ptp(frames, axis=1) > 0
    power = np.abs(np.fft.rfft(frames * np.hanning(frames.shape[1]))) ** 2
    edges = (_BANDS_HZ * _FRAME_S).astype(int)
    bands = np.add.reduceat(power[:, : edges[-1]], edges[:-1], axis=1)
    usual = np.median(bands, axis=0) + _LEAKAGE * np.median(power.sum(axis=1))
    return (bands > _RISE * usual).any(axis=1)
