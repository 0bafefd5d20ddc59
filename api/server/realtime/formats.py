"""The protocol's audio formats: 16-bit PCM at 24 kHz, and G.711 at 8 kHz."""

import binascii
from typing import Any, Literal

import numpy as np
from msgspec import Struct

from ...transport.values.audio import Audio, Resampler
from ..errors import invalid
from ..response.audio import PCM_RATE

_G711_RATE = 8000
_G711_CODECS = {"audio/pcmu": "pcm_mulaw", "audio/pcma": "pcm_alaw"}


class Format(Struct, frozen=True, forbid_unknown_fields=True):
    """One channel of sound, without a header."""

    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: int | None = None

    def __post_init__(self) -> None:
        if self.rate not in (None, self.sample_rate):
            raise ValueError(f"{self.type} has the rate {self.sample_rate}")

    @property
    def sample_rate(self) -> int:
        return _G711_RATE if self.type in _G711_CODECS else PCM_RATE

    def view(self) -> dict[str, Any]:
        return {"type": self.type} | ({} if self.type in _G711_CODECS else {"rate": PCM_RATE})


class Decoder:
    """Decodes a stream's pieces. A PCM sample may be split between two of them."""

    def __init__(self, format: Format) -> None:
        self._format, self._rest = format, b""
        self._codec = _g711(format, "r")

    def decode(self, text: str) -> Audio:
        try:
            data = self._rest + binascii.a2b_base64("".join(text.split()), strict_mode=True)
        except ValueError as error:
            raise invalid("audio", f"it is not base64: {error}") from None
        if self._codec and data:
            import av

            frames = self._codec.decode(av.Packet(data))
            data = b"".join(frame.to_ndarray().tobytes() for frame in frames)
        self._rest = data[len(data) // 2 * 2 :]
        samples = np.frombuffer(data, "<i2", len(data) // 2).astype(np.float32) / 32768
        return Audio(samples, self._format.sample_rate)


class Encoder:
    """Encodes the clips of one answer."""

    def __init__(self, format: Format) -> None:
        self._resampler, self._codec = Resampler(format.sample_rate), _g711(format, "w")

    def encode(self, clip: Audio) -> bytes:
        row = self._resampler.add(clip.mono(clip.sample_rate), clip.sample_rate)
        pcm = Audio(row, self._resampler.sample_rate).pcm()
        if not (self._codec and len(pcm)):
            return pcm.astype("<i2").tobytes()
        import av

        frame = av.AudioFrame.from_ndarray(pcm.T, "s16", "mono")
        frame.sample_rate = _G711_RATE
        return b"".join(map(bytes, self._codec.encode(frame)))


def _g711(format: Format, mode: Literal["r", "w"]) -> Any:
    if format.type not in _G711_CODECS:
        return None
    import av  # It is slow to import.

    codec: Any = av.CodecContext.create(_G711_CODECS[format.type], mode)
    codec.sample_rate, codec.layout, codec.format = _G711_RATE, "mono", "s16"
    return codec
