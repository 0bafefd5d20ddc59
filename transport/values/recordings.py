"""Decodes a sound file with FFmpeg, and refuses one from which sound is missing.

FFmpeg skips what it cannot read, as a player should. A transcript of what is left would pass for
that of the whole recording, so the decoder here looks for signs that something was skipped.
"""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, BinaryIO, NoReturn

from .resampling import FrameResampler

if TYPE_CHECKING:
    from av import AudioFrame
    from av.container import InputContainer

Content = bytes | bytearray | memoryview
Source = str | os.PathLike[str] | Content
_SLACK_S = 0.25  # Headers and decoders count an encoder's padding differently.
_GAP_S = 0.05  # More than the jitter in a browser's timestamps.
_FRAMING_BYTES = 512  # More than the header of an Ogg page or a Matroska cluster.
_TAG = re.compile(rb"\0*(ID3|TAG|APETAGEX|LYRICSBEGIN)")
_FRAMES_AFTER_TAG = 8  # A cover picture in a tag can hold bytes that pass for a frame.
_XING = re.compile(rb"(?:Xing|Info)\0\0\0[\x01\x03\x07\x0f](.{4})", re.DOTALL)
_UNKNOWN_WAV_BYTES = 10**9  # A writer that cannot seek states some huge size.


@contextmanager
def opened(source: Source, kind: str) -> Iterator[tuple["InputContainer", BinaryIO]]:
    """Open a media file. An FFmpeg error in the block becomes a ValueError that names `kind`."""
    import av

    # A playlist is a format too, and would have FFmpeg open whatever it names.
    options = {"protocol_whitelist": "none"}
    try:
        with (
            io.BytesIO(source) if isinstance(source, Content) else open(source, "rb") as file,
            av.open(file, "r", container_options=options, metadata_errors="ignore") as container,
        ):
            yield container, file
    except av.FFmpegError as error:
        raise ValueError(f"it cannot be read as {kind}: {error.strerror}") from error


def frames(source: Source) -> Iterator["AudioFrame"]:
    """Yield the first sound track as interleaved floats. There is at least one frame."""
    with opened(source, "audio") as (container, file):
        if not container.streams.audio:
            raise ValueError("it has no sound")
        track, interleaved = _Track(container), FrameResampler()
        for packet in container.demux():
            for frame in track.decode(packet):
                yield from interleaved.resample(frame)
        track.check_end(file)


class _Track:
    """Decodes one track, and keeps the counts that show whether a part of it was skipped."""

    def __init__(self, container: "InputContainer") -> None:
        self._container = container
        self._stream = container.streams.audio[0]
        self._format = container.format.name.partition(",")[0]
        self._kind: tuple[int, int] | None = None  # The sample rate and the channel count.
        self._start = 0  # The first packet's offset in the file.
        self._seconds = 0.0  # The length of the sound decoded so far.
        self._end = 0.0  # When the last frame ends, by its timestamp.
        self._end_of_any = 0.0  # When the last packet of any track ends.
        self._packet_bytes = self._other_bytes = 0
        self._skipped = False  # There were unread bytes between two packets.
        self._broken = False  # A packet that is not a tag could not be decoded.
        self._tag_frames = 0  # Until this many more frames decode, bad packets count as a tag.

    def decode(self, packet: Any) -> list["AudioFrame"]:
        """Return the frames in a packet, or none if it is another track's or is unreadable."""
        import av

        self._count(packet)
        if packet.stream is not self._stream:
            return []
        try:
            decoded: list[AudioFrame] = packet.decode()
        except av.InvalidDataError:
            if self._tag_frames or _TAG.match(bytes(packet)):
                self._tag_frames = _FRAMES_AFTER_TAG
            elif self._seconds or self._format in ("mov", "matroska"):
                # Other formats may start mid-frame. This counts only if more sound follows, since
                # a file may end in padding or a torn frame.
                self._broken = True
            return []
        for frame in decoded:
            self._check(frame)
        return decoded

    def _count(self, packet: Any) -> None:
        if packet.pts is not None:
            end = (packet.pts + (packet.duration or 0)) * packet.time_base
            self._end_of_any = max(self._end_of_any, float(end))
        if packet.pos is not None:
            other = packet.pos - self._packet_bytes
            if self._start and other > self._other_bytes + _FRAMING_BYTES:
                self._skipped = True
            self._start = self._start or packet.pos
            self._other_bytes = max(other, self._other_bytes)
        self._packet_bytes += packet.size

    def _check(self, frame: "AudioFrame") -> None:
        kind = frame.sample_rate, frame.layout.nb_channels
        if self._kind not in (None, kind):
            raise ValueError("its parts differ in sample rate or channel count")
        began = self._end if frame.time is None else frame.time
        # A live recording has gaps where nothing was sent, but no unread bytes in them.
        skipped = self._format in ("ogg", "matroska") and self._skipped
        gap = self._seconds and began - self._end > _GAP_S
        if self._broken or (gap and (skipped or self._format == "flac")):
            _refuse(f"the sound after {self._seconds:.1f} s cannot be decoded")
        length = frame.samples / frame.sample_rate
        self._kind, self._seconds, self._end = kind, self._seconds + length, began + length
        self._tag_frames = max(0, self._tag_frames - 1)

    def check_end(self, file: BinaryIO) -> None:
        """Refuse a file that has no sound, or less than its header states."""
        if self._kind is None:
            raise ValueError("it has no sound")
        reached = {"mov": self._end, "matroska": self._end_of_any}.get(self._format, 0)
        if (stated := self._stated_seconds(file)) > max(reached, self._seconds) + _SLACK_S:
            _refuse(f"it has {self._seconds:.1f} s of the {stated:.1f} s that its header states")

    def _stated_seconds(self, file: BinaryIO) -> float:
        """Return the length that the file's header states, or 0 if it states none.

        WAV and MP3 headers are read here, because FFmpeg guesses from the file's size."""
        stream = self._stream
        if self._format in ("mov", "flac", "aiff"):
            return float((stream.duration or 0) * (stream.time_base or 0))
        if self._format == "matroska":
            return (self._container.duration or 0) / 1e6
        file.seek(max(0, self._start - 2048))
        header = file.read(min(self._start, 2048))
        if self._format == "wav" and header[-8:-4] == b"data" and stream.bit_rate:
            size = int.from_bytes(header[-4:], "big" if header[:4] == b"RIFX" else "little")
            return 8 * size / stream.bit_rate if size < _UNKNOWN_WAV_BYTES else 0
        if self._format == "mp3" and (count := _XING.search(header)):
            return int.from_bytes(count[1]) * (1152 if stream.rate > 24_000 else 576) / stream.rate
        return 0


def _refuse(problem: str) -> NoReturn:
    remedy = "to use what is left, convert it with `ffmpeg -i FILE out.wav`"
    raise ValueError(f"it is damaged: {problem}; {remedy}")
