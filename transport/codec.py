"""Encodes messages as msgpack and decodes them, within limits of size and nesting.

A frame is a msgpack list of messages, followed by its CRC-32. Tensors, arrays, images, audio and
paths are msgpack extensions. Nothing is pickled.
"""

import os
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw, msgpack, structs

from .messages import Died, Failed, Message, Release, Share
from .values import blocks
from .values.audio import Audio
from .values.copying import IMMUTABLE, MAX_VALUE_BYTES, copier, parts_of
from .values.references import ValueReference
from .values.shared_memory import MIN_BYTES, Borrower, Loan, Pool, private_view

MAX_DEPTH = 256
PATH = 3  # An extension code. The codes 0, 1, 2 and 4 are those of `blocks`.
SHARED = 5  # An extension code, for a reference to a value of an earlier Share.
_ENVELOPE = 2  # The levels of nesting that a message adds around a user's value.
_TOO_DEEP = f"a value that is nested over {MAX_DEPTH} levels deep cannot be sent"
_UNENCODABLE = (TypeError, ValueError, OverflowError, RuntimeError, msgspec.EncodeError)
_NO_CONTAINER_STARTS = bytes({*range(256)} - {*range(0x80, 0xA0), *range(0xDC, 0xE0)})


class EncodeError(Exception):
    """A value cannot be sent. The message names the field and its type, or the limit."""


class DecodeError(Exception):
    """A frame is corrupt, or its sender's shared memory is gone."""


class Codec:
    """Encodes and decodes the messages of one end of one channel.

    A large value's bytes go to shared memory if the codec is `local`. With `out_of_band`, they
    go to `outgoing_buffers`, for the channel to send ahead of the frame. Otherwise they are part
    of the frame."""

    def __init__(self, *, local: bool = True, out_of_band: bool = False) -> None:
        self._local, self._out_of_band = local, out_of_band
        self.outgoing_buffers: list[memoryview] = []  # Views of the last message's own values.
        self.incoming_buffers: list[bytearray] = []  # Received ahead of the next frame.
        self.max_bytes = MAX_VALUE_BYTES  # The limit on one message that this end sends.
        # Decode each block as a ValueReference instead of as its value.
        self.keeps_references = False
        self.encoded_bytes = 0  # The size of all messages so far, shared memory included.
        self.check_audio: Callable[[Audio], None] | None = None  # May refuse an outgoing clip.
        self.pool = Pool()
        self.borrower = Borrower()
        self._encoder = msgpack.Encoder(enc_hook=self._encode_value)
        self._measurer = msgpack.Encoder(enc_hook=self._checksum_value)
        self._decoder = msgpack.Decoder(list[Message], ext_hook=self._decode_value)
        # For each Share's id, a function that copies each value, by its section and name.
        self._shared: dict[int, dict[tuple[str, str], Callable[[], Any]]] = {}
        self._loans: list[Loan] = []  # Made for the message that is being encoded.
        self._block_bytes = 0  # The size of the blocks of the message that is being encoded.

    def encode(self, message: Message) -> Raw:
        """Encode one message for `frame`. A message that fails holds on to no shared memory."""
        self._block_bytes = 0
        self.outgoing_buffers.clear()
        try:
            data = self._encoder.encode(message)
            if (size := len(data)) > MAX_DEPTH or self._block_bytes:
                self._check_limits(message, data)
                self._loans.clear()
        except BaseException as error:
            self.pool.take_back([loan.fd for loan in self._loans])
            self._loans.clear()
            if isinstance(error, RecursionError):
                raise EncodeError(_TOO_DEEP) from None
            if isinstance(error, _UNENCODABLE):
                field = self._unencodable_field(message).lstrip(".")
                raise EncodeError(f"{field} cannot be sent: {error}") from None
            raise
        self.encoded_bytes += size + self._block_bytes
        return Raw(data)

    def frame(self, messages: list[Raw]) -> bytearray:
        """Join encoded messages into a frame, led by a Release if borrowed segments are done."""
        if finished := self.borrower.finished:
            release = Release([finished.popleft() for _ in range(len(finished))])
            messages = [Raw(msgpack.encode(release)), *messages]
        frame = bytearray()
        self._encoder.encode_into(messages, frame)
        frame += zlib.crc32(frame).to_bytes(4)
        return frame

    def decode(self, frame: bytes | bytearray) -> list[Message]:
        """Return a frame's messages, except Release and Share, which the codec itself acts on."""
        body = memoryview(frame)[:-4]
        if zlib.crc32(body).to_bytes(4) != frame[-4:]:
            raise DecodeError("unreadable message: its checksum is wrong")
        try:
            messages = self._decoder.decode(body)
        except Exception as error:
            raise DecodeError(f"unreadable message: {error}") from error
        if messages and isinstance(release := messages[0], Release):
            self.pool.take_back(release.segments)
            del messages[0]
        if messages and isinstance(share := messages[-1], Share):
            self._shared.pop(share.id, None)
            for section, values in (("inputs", share.inputs), ("params", share.params)):
                for name, value in values.items():
                    self._shared.setdefault(share.id, {})[section, name] = copier(value)
            del messages[-1]
        return messages

    def measure(self, value: object, checksum: int) -> tuple[int, int]:
        """Return a value's encoded size, and `checksum` continued over its content.

        The size is 0 for a value that cannot be sent. Sending it names the field at fault."""
        self._block_bytes = 0
        try:
            data = self._measurer.encode(value)
        except _UNENCODABLE:
            return 0, checksum
        return len(data) + self._block_bytes, zlib.crc32(data, checksum)

    def _check_limits(self, message: Message, data: bytes) -> None:
        if not isinstance(message, Failed | Died):  # An error must get through, however long.
            # Count only the blocks outside `data`, which includes the others.
            self._block_bytes = sum(loan.size for loan in self._loans)
            self._reserve(len(data) + sum(map(len, self.outgoing_buffers)))
            _check_depth(message, data)

    def _reserve(self, size: int) -> None:
        self._block_bytes += size
        if self._block_bytes > self.max_bytes:
            raise EncodeError(
                f"a message of {self._block_bytes} bytes or more cannot be sent: "
                f"max_payload is {self.max_bytes}"
            )

    def _unencodable_field(self, value: object, depth: int = 0) -> str:
        """Return the path and type of the innermost part that fails, as `.rows[1] (object)`."""
        parts = parts_of(value) if depth < 16 else None
        for key, part in parts.items() if isinstance(parts, dict) else enumerate(parts or ()):
            if not self.measure(part, 0)[0]:
                step = f".{key}" if isinstance(parts, dict) else f"[{key}]"
                return step + self._unencodable_field(part, depth + 1)
        return f" ({type(value).__qualname__})"

    def _split(self, value: Any) -> tuple[int, blocks.Block, blocks.Bytes] | None:
        """Like `blocks.split`, but for references too. The bytes of a loan are not returned."""
        if not isinstance(value, ValueReference):
            return blocks.split(value, self._reserve)
        self._reserve(value.nbytes)
        data = value.block.data if isinstance(value.block.data, bytearray) else b""
        return value.code, structs.replace(value.block, data=None), np.frombuffer(data, np.uint8)

    def _encode_value(self, value: Any) -> Any:
        if self.check_audio and isinstance(value, Audio):
            self.check_audio(value)
        if (parts := self._split(value)) is None:
            return _as_plain_data(value)
        code, block, data = parts
        loan = value.block.data if isinstance(value, ValueReference) else None
        stored: Any = data.data  # The bytes, or a loan of them, or None if they go out of band.
        if not self._local:
            stored = private_view(loan).data if isinstance(loan, Loan) else stored
            if self._out_of_band and len(stored) >= MIN_BYTES:
                self.outgoing_buffers.append(stored)
                stored = None
        elif isinstance(loan, Loan):
            self._loans.append(stored := loan)
            self.pool.pass_on(loan, value)
        elif lent := self.pool.lend(data.size):
            stored, segment = lent
            self._loans.append(stored)
            segment[:] = data
        return msgpack.Ext(code, msgpack.encode(structs.replace(block, data=stored)))

    def _checksum_value(self, value: Any) -> Any:
        if (parts := self._split(value)) is None:
            return _as_plain_data(value)
        code, block, data = parts
        return code, block, zlib.crc32(data.data)

    def _decode_value(self, code: int, body: memoryview) -> Any:
        if code == PATH:
            return Path(os.fsdecode(bytes(body)))
        if code == SHARED:
            id, section, name = msgpack.decode(body, type=tuple[int, str, str])
            # Each request gets its own copy, because a stage may change its inputs.
            return self._shared[id][section, name]()
        block = msgpack.decode(body, type=blocks.Block)
        if isinstance(block.data, Loan) and not self._local:
            raise ValueError("it names shared memory, which this link does not carry")
        if block.data is None and self._out_of_band:
            block.data = self.incoming_buffers.pop(0)
        if self.keeps_references:
            reference = ValueReference(code, block)
            if isinstance(block.data, Loan):
                block.data = self.borrower.hold(block.data, reference)
            return reference
        if isinstance(block.data, Loan):
            return blocks.join(code, block, self.borrower.view(block.data))
        return blocks.join(code, block, np.frombuffer(block.data or bytearray(), np.uint8))


def shared_value(id: int, section: str, name: str) -> msgpack.Ext:
    """Return a reference to one of the `inputs` or `params` of the Share with this id."""
    return msgpack.Ext(SHARED, msgpack.encode((id, section, name)))


def _as_plain_data(value: Any) -> Any:
    if isinstance(value, PurePath):
        return msgpack.Ext(PATH, os.fsencode(value))
    if isinstance(value, np.bool_ | np.integer | np.floating | np.str_):
        return value.item()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError("stages exchange plain data, tensors, arrays, images and paths")


def _check_depth(message: Message, data: bytes) -> None:
    """Refuse deep nesting: a value that just fits this stack could overflow the receiver's."""
    # Counting the bytes that could start a container is far quicker than walking the value.
    if len(data) < 2**16 and len(data.translate(None, _NO_CONTAINER_STARTS)) <= MAX_DEPTH:
        return
    level: list[object] = [message]
    for _ in range(MAX_DEPTH + _ENVELOPE + 1):
        containers = [parts for value in level if (parts := parts_of(value)) is not None]
        if not containers:
            return
        values = (parts.values() if isinstance(parts, dict) else parts for parts in containers)
        level = [part for parts in values for part in parts if type(part) not in IMMUTABLE]
    raise EncodeError(_TOO_DEEP)
