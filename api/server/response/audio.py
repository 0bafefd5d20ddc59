"""Encodes a sequence of clips as one audio file, chunk by chunk."""

import io
from typing import Any, NamedTuple

from ...transport.errors import StageError
from ...transport.values.audio import Audio
from ...transport.values.media import audio_frame
from ...transport.values.references import dereference
from .rendering import encode_in_thread

PCM_RATE = 24_000  # Raw samples have no header, and OpenAI's have this rate.


class Format(NamedTuple):
    """An audio format, in FFmpeg's terms. `options` are for the container."""

    container: str
    codec: str
    media_type: str
    options: dict[str, str] = {}


FORMATS = {
    "mp3": Format("mp3", "libmp3lame", "audio/mpeg"),
    "opus": Format("ogg", "libopus", "audio/ogg", {"page_duration": "20000"}),
    "aac": Format("adts", "aac", "audio/aac"),
    "flac": Format("flac", "flac", "audio/flac"),
    "wav": Format("wav", "pcm_s16le", "audio/wav"),
    "pcm": Format("s16le", "pcm_s16le", "audio/pcm"),
    "pcm16": Format("s16le", "pcm_s16le", "audio/pcm"),
}


class _Pipe(io.BytesIO):
    """A buffer in which FFmpeg cannot seek, so that it leaves the length out of the header."""

    def seekable(self) -> bool:
        return False


class AudioEncoder:
    """Encodes one file, which is the bytes that `add` and `finish` return, joined.

    Unless `streamed` is set, `finish` returns all of it, and its header states its length.
    """

    def __init__(self, format: Format, streamed: bool) -> None:
        self._format = format
        self._file = _Pipe() if streamed else io.BytesIO()
        self._stream: Any = None
        self._kind: str | None = None

    async def add(self, clip: Any) -> bytes:
        return await encode_in_thread(self._encode, clip)

    async def finish(self) -> bytes:
        return await encode_in_thread(self._close)

    def _encode(self, clip: Any) -> bytes:
        if not isinstance(clip := dereference(clip), Audio):
            raise StageError(f"the route's output is a {type(clip).__name__}, not an Audio")
        if clip.seconds:
            kind = f"{clip.channels} x {clip.sample_rate} Hz"
            if self._kind not in (None, kind):  # It would be played at the first clip's rate.
                raise ValueError(f"a clip of {kind} follows one of {self._kind}")
            self._kind = kind
            stream, frame = self._stream or self._open(clip), audio_frame(clip)
            frame.pts = None
            stream.container.mux(stream.encode(frame))
        return b"" if self._file.seekable() else self._take()

    def _open(self, clip: Audio) -> Any:
        import av  # It is slow to import.

        container, codec, _, options = self._format
        rates = sorted(av.Codec(codec, "w").audio_rates or [clip.sample_rate])
        rate = next((each for each in rates if each >= clip.sample_rate), rates[-1])
        layout = f"{clip.channels if container in ('wav', 'flac') else min(clip.channels, 2)}c"
        if container == "s16le":
            rate, layout = PCM_RATE, "mono"
        options = {"flush_packets": "1", "fflags": "+bitexact", **options}
        self._output = av.open(self._file, "w", format=container, container_options=options)
        self._stream = self._output.add_stream(codec, rate, layout=layout)
        return self._stream

    def _close(self) -> bytes:
        if self._stream is None:  # There was no sound, but a file still needs its header.
            self._encode(Audio([0.0], PCM_RATE))
        self._output.mux(self._stream.encode())
        self._output.close()
        return self._take()

    def _take(self) -> bytes:
        data = self._file.getvalue()
        self._file.seek(0)
        self._file.truncate()
        return data
