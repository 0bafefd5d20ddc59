"""Clips in, one audio file out, a piece at a time."""

import io
from typing import Any, NamedTuple

from ...transport.errors import StageError
from ...transport.values.audio import Audio
from ...transport.values.media import audio_frame
from ...transport.values.references import opened
from ..errors import unsupported
from .rendering import off_loop

PCM_RATE = 24_000  # raw samples say nothing of themselves, and OpenAI's are at this rate


class Format(NamedTuple):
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


def sound_format(field: str, name: str) -> Format:
    if name not in FORMATS:
        raise unsupported(field, name, FORMATS)
    return FORMATS[name]


class _Pipe(io.BytesIO):
    """FFmpeg cannot go back in it, so it leaves the length out of a file's header."""

    def seekable(self) -> bool:
        return False


class Recording:
    """The pieces that `add` and `finish` return make the file. Unless `streamed`, `finish` returns
    all of it."""

    def __init__(self, format: Format, streamed: bool) -> None:
        self._format = format
        self._streamed = streamed
        self._file = _Pipe() if streamed else io.BytesIO()
        self._stream: Any = None
        self._kind: str | None = None

    async def add(self, clip: Any) -> bytes:
        return await off_loop(lambda: self._encode(opened(clip)))

    async def finish(self) -> bytes:
        return await off_loop(self._close)

    def _encode(self, clip: Any) -> bytes:
        if not isinstance(clip, Audio):
            raise StageError(f"the route's output is a {type(clip).__name__}, not an Audio")
        if clip.seconds:
            kind = f"{clip.channels} x {clip.sample_rate} Hz"
            if self._kind not in (None, kind):  # the encoder would play it at the first one's rate
                raise ValueError(f"a clip of {kind} follows one of {self._kind}")
            self._kind = kind
            stream, frame = self._stream or self._open(clip), audio_frame(clip)
            frame.pts = None
            stream.container.mux(stream.encode(frame))
        return self._take() if self._streamed else b""

    def _open(self, clip: Audio) -> Any:
        import av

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
        if self._stream is None:  # nothing was said, and a file still needs its header
            self._encode(Audio([0.0], PCM_RATE))
        self._output.mux(self._stream.encode())
        self._output.close()
        return self._take()

    def _take(self) -> bytes:
        data = self._file.getvalue()
        self._file.seek(0)
        self._file.truncate()
        return data
