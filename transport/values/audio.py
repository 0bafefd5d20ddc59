"""`Audio`, the value in which stages exchange sound. Invalid audio raises ValueError."""

import io
import math
import sys
import wave
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from .recordings import Source, frames
from .resampling import FrameResampler

MAX_SAMPLES = 10**9  # In all channels together: 2.9 hours of 48 kHz stereo, and just under 4 GiB.
_RESAMPLED_AT_ONCE = 2**20


class Audio:
    """A sound clip. `samples` has floats from -1 to 1, as one row or as channels x samples."""

    # Not a Struct or a dataclass, which the codec would send as a mapping.
    __slots__ = ("sample_rate", "samples")

    def __init__(self, samples: Any, sample_rate: int) -> None:
        self.samples = floats(samples, "audio")
        self.sample_rate = _rate(sample_rate)
        shape = self.samples.shape
        if not (len(shape) == 1 or (len(shape) == 2 and 1 <= shape[0] <= 8)):
            raise ValueError(f"expected audio of up to 8 channels x samples, got {shape}")

    @classmethod
    def read(
        cls, source: Source, max_seconds: float = math.inf, max_samples: float = math.inf
    ) -> Self:
        """Decode the first sound track of a file or of its bytes, in any format of FFmpeg's."""
        data, rate, channels = bytearray(), 0, 0
        for frame in frames(source):
            rate, channels = frame.sample_rate, frame.layout.nb_channels
            data += frame.to_ndarray().data
            _check_length(len(data) // 4, max_samples)
            if len(data) // 4 > max_seconds * rate * channels:
                raise ValueError(f"it is longer than the limit of {max_seconds:g} s")
        samples = np.frombuffer(data, np.float32)
        return cls(samples if channels == 1 else samples.reshape(-1, channels).T, rate)

    @classmethod
    def join(cls, clips: Iterable["Audio"]) -> Self:
        """Concatenate clips that have the same sample rate and channel count."""
        clips = list(clips)
        if len(kinds := {(clip.sample_rate, clip.channels) for clip in clips}) != 1:
            found = ", ".join(f"{count} x {rate} Hz" for rate, count in sorted(kinds)) or "none"
            raise ValueError(f"expected clips of one rate and channel count, got {found}")
        rows = np.hstack([np.atleast_2d(clip.samples) for clip in clips])
        return cls(rows[0] if clips[0].samples.ndim == 1 else rows, clips[0].sample_rate)

    @property
    def channels(self) -> int:
        return len(np.atleast_2d(self.samples))

    @property
    def seconds(self) -> float:
        return int(self.samples.shape[-1]) / self.sample_rate

    def mono(self, sample_rate: int) -> NDArray[np.float32]:
        """Return the mean of the channels, resampled to `sample_rate`."""
        row: NDArray[np.float32] = np.atleast_2d(finite(self.samples, "audio")).mean(0)
        if _rate(sample_rate) == self.sample_rate:
            return row
        length = round(self.seconds * sample_rate)
        _check_length(length)
        # Pad, because the resampler holds back the end of a clip, and all of a very short one.
        row = np.pad(row, (0, 64 * (1 + self.sample_rate // sample_rate)))
        return Resampler(sample_rate).add(row, self.sample_rate)[:length]

    def pcm(self) -> NDArray[np.int16]:
        """Return 16-bit integers as samples x channels. Values beyond ±1 are clipped."""
        rows = np.atleast_2d(finite(self.samples, "audio"))
        return np.ascontiguousarray((rows.T.clip(-1, 1) * 32767).round(), np.int16)

    def wav(self) -> bytes:
        """Return the bytes of a WAV file of 16-bit PCM."""
        pcm, file = self.pcm(), io.BytesIO()
        with wave.open(file, "wb") as writer:
            writer.setnchannels(self.channels)
            writer.setsampwidth(2)
            writer.setframerate(self.sample_rate)
            writer.writeframes(pcm.tobytes())
        return file.getvalue()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Audio):
            return NotImplemented
        return self.sample_rate == other.sample_rate and np.array_equal(self.samples, other.samples)

    def __repr__(self) -> str:
        channels = "mono" if self.channels == 1 else f"{self.channels} channels"
        return f"Audio({self.seconds:.2f} s, {self.sample_rate} Hz, {channels})"


class Resampler:
    """Resamples one channel piece by piece, without a click where two pieces meet.

    About a millisecond is held back until the next piece."""

    def __init__(self, sample_rate: int) -> None:
        self.sample_rate = sample_rate
        self._from_rate = 0
        self._stock: Any = None

    def add(self, row: NDArray[np.float32], sample_rate: int) -> NDArray[np.float32]:
        if sample_rate == self.sample_rate:
            return row
        import av

        if sample_rate != self._from_rate:
            self._from_rate = sample_rate
            self._stock = FrameResampler("mono", self.sample_rate)
        data = bytearray()
        try:
            for start in range(0, len(row), _RESAMPLED_AT_ONCE):
                part = row[None, start : start + _RESAMPLED_AT_ONCE]
                frame = av.AudioFrame.from_ndarray(part, "flt", "mono")
                frame.sample_rate = sample_rate
                for resampled in self._stock.resample(frame):
                    data += resampled.to_ndarray().data
        except av.FFmpegError as error:
            raise ValueError(f"it cannot be resampled to {self.sample_rate} Hz: {error}") from error
        return np.frombuffer(data, np.float32)


def floats(values: Any, kind: str) -> NDArray[np.float32]:
    """Convert an array, a tensor or lists. Integers are refused, as their scale is unknown."""
    if is_tensor(values):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() else values  # numpy has no bfloat16.
    array = np.asarray(values)
    if array.dtype.kind != "f":
        raise ValueError(f"expected the {kind} as floats, got {array.dtype}")
    return array.astype(np.float32, copy=False)


def finite(array: NDArray[np.float32], kind: str) -> NDArray[np.float32]:
    """Return `array`, or refuse it if it has NaN or infinity. `kind` names it in the error."""
    if not np.isfinite(array).all():
        raise ValueError(f"the {kind} has NaN or infinite values")
    return array


def is_tensor(value: Any) -> bool:
    """Return whether `value` is a torch tensor, without importing torch."""
    # An inline stage's thread may be half-way through importing torch.
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _rate(rate: Any) -> int:
    rate = rate.item() if isinstance(rate, np.generic) else rate
    if not (isinstance(rate, int | float) and 1 <= rate <= 768_000 and rate % 1 == 0):
        raise ValueError(f"sample_rate: expected a whole number from 1 to 768000, got {rate!r}")
    return int(rate)


def _check_length(samples: int, limit: float = math.inf) -> None:
    if samples > (limit := min(limit, MAX_SAMPLES)):
        raise ValueError(f"it is longer than the limit of {limit:,.0f} samples")
