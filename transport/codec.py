"""Messages to bytes and back, within limits of size and nesting. Nothing is pickled."""

import dataclasses
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw, Struct, msgpack, structs

from .messages import Died, Failed, Message, Share
from .values import blocks
from .values.audio import Audio
from .values.blocks import Block
from .values.copying import IMMUTABLE, MAX_VALUE_BYTES, copier
from .values.references import ValueReference
from .values.shared_memory import MIN_BYTES, Borrower, Loan, Pool, private_view

MAX_BYTES = MAX_VALUE_BYTES
MAX_DEPTH = 256
PATH = 3  # follows the codes of blocks
SHARED = 5  # a reference to a value of an earlier Share
_ENVELOPE = 2  # the levels of a message around a user's value
_REFUSALS = (TypeError, ValueError, OverflowError, RuntimeError, msgspec.EncodeError)
_NO_CONTAINER_STARTS = bytes({*range(256)} - {*range(0x80, 0xA0), *range(0xDC, 0xE0)})

SharedValues = dict[int, dict[tuple[str, str], Callable[[], Any]]]  # by the ids of their Shares


class EncodeError(Exception):
    """A value cannot cross. The message names the field and its type, or the limit."""


class DecodeError(Exception):
    """A frame is corrupt, or its sender's shared memory is gone."""


class Codec:
    """One end of one channel. Unless it is `local`, it uses no shared memory: a large value's
    bytes travel in its frame, or are set aside for a channel that can send them ahead."""

    def __init__(self, *, local: bool = True, sets_aside: bool = False) -> None:
        self._local = local
        self._sets_aside = sets_aside
        self.aside: list[memoryview] = []  # of the last message, and in the sender's own memory
        self._ahead: list[bytearray] = []
        self.max_bytes = MAX_BYTES  # of one message that this end sends
        self.seals = False  # blocks are decoded as parcels
        self.encoded_bytes = 0  # of all messages so far, with their shared memory
        self.check_audio: Callable[[Audio], None] | None = None  # may refuse a clip being sent
        self.pool = Pool()
        self.borrower = Borrower()
        self._encoder = msgpack.Encoder(enc_hook=self._encode_value)
        self._summer = msgpack.Encoder(enc_hook=self._sum_value)
        self._decoder = msgpack.Decoder(list[Message], ext_hook=self._decode_value)
        self._loans: list[Loan] = []
        self._shared: SharedValues = {}
        self._block_bytes = 0

    def encode(self, message: Message) -> Raw:
        self._block_bytes = 0
        if self.aside:
            self.aside.clear()
        try:
            data = self._encoder.encode(message)
            if (size := len(data)) > MAX_DEPTH or self._block_bytes:
                self._check_limits(message, data)
                self._loans.clear()
        except BaseException as error:
            self.pool.take_back([loan.fd for loan in self._loans])
            self._loans.clear()
            if isinstance(error, RecursionError):
                raise _too_deep() from None
            if isinstance(error, _REFUSALS):
                path, value = self._culprit(message, "")
                kind = type(value).__qualname__
                raise EncodeError(f"{path.lstrip('.')} ({kind}) cannot be sent: {error}") from None
            raise
        self.encoded_bytes += size + self._block_bytes
        return Raw(data)

    def _check_limits(self, message: Message, data: bytes) -> None:
        if not isinstance(message, Failed | Died):  # an error must get through, however long
            self._block_bytes = sum(loan.size for loan in self._loans) + sum(map(len, self.aside))
            self._reserve(len(data))
            _check_depth(message, data)

    def measure(self, value: object, checksum: int) -> tuple[int, int]:
        """A value's size, and `checksum` carried on over its content. 0 if it cannot be sent."""
        self._block_bytes = 0
        try:
            data = self._summer.encode(value)
        except _REFUSALS:
            return 0, checksum  # sending it names the field at fault
        return len(data) + self._block_bytes, zlib.crc32(data, checksum)

    def frame(self, messages: list[Raw]) -> bytearray:
        frame = bytearray()
        self._encoder.encode_into(messages, frame)
        frame += zlib.crc32(frame).to_bytes(4)
        return frame

    def decode(
        self,
        frame: bytes | bytearray,
        ahead: list[bytearray] | None = None,
        shared: SharedValues | None = None,
    ) -> list[Message]:
        """`ahead` is what the sender set aside for this frame. A codec that serves several senders
        is given each one's own `shared`, which lasts as long as its connection."""
        if shared is not None:
            self._shared = shared
        if ahead is not None:
            self._ahead = ahead
        body = memoryview(frame)[:-4]
        if zlib.crc32(body).to_bytes(4) != frame[-4:]:
            raise DecodeError("unreadable message: its checksum is wrong")
        try:
            messages = self._decoder.decode(body)
        except Exception as error:
            raise DecodeError(f"unreadable message: {error}") from error
        if messages and isinstance(share := messages[-1], Share):
            self._keep(share)
            del messages[-1]
        return messages

    def _keep(self, share: Share) -> None:
        """Each reference gets its own copy of the value, since a stage may change its inputs."""
        self._shared.pop(share.id, None)
        for section, values in (("inputs", share.inputs), ("params", share.params)):
            for name, value in values.items():
                self._shared.setdefault(share.id, {})[section, name] = copier(value)

    def _reserve(self, size: int) -> None:
        self._block_bytes += size
        if self._block_bytes > self.max_bytes:
            raise EncodeError(
                f"a message of {self._block_bytes} bytes or more cannot be sent: "
                f"max_payload is {self.max_bytes}"
            )

    def _culprit(self, value: object, path: str, depth: int = 0) -> tuple[str, object]:
        """Follows the part that does not encode down to its leaf."""
        for name, part in _named_parts(value) if depth < 16 else ():
            try:
                self._block_bytes = 0
                self._summer.encode(part)
            except _REFUSALS:
                return self._culprit(part, path + name, depth + 1)
        return path, value

    def _split(self, value: Any) -> tuple[int, Block, blocks.Bytes] | None:
        if not isinstance(value, ValueReference):
            return blocks.split(value, self._reserve)
        data = value.block.data or b""
        self._reserve(data.size if isinstance(data, Loan) else len(data))
        inline = np.frombuffer(b"" if isinstance(data, Loan) else data, np.uint8)
        return value.code, structs.replace(value.block, data=None), inline

    def _encode_value(self, value: Any) -> Any:
        if self.check_audio and isinstance(value, Audio):
            self.check_audio(value)
        if (parts := self._split(value)) is None:
            return _plain(value)
        code, block, data = parts
        place: Any = data.data
        loan = value.block.data if isinstance(value, ValueReference) else None
        if not self._local:
            place = private_view(loan).data if isinstance(loan, Loan) else place
            if self._sets_aside and len(place) >= MIN_BYTES:
                self.aside.append(place)
                place = None
        elif isinstance(loan, Loan):
            self._loans.append(place := loan)
            self.pool.pass_on(loan, value)
        elif lent := self.pool.lend(data.size):
            place, target = lent
            self._loans.append(place)
            target[:] = data
        return msgpack.Ext(code, msgpack.encode(structs.replace(block, data=place)))

    def _sum_value(self, value: Any) -> Any:
        if (parts := self._split(value)) is None:
            return _plain(value)
        code, block, data = parts
        return code, block, zlib.crc32(data.data)

    def _decode_value(self, code: int, body: memoryview) -> Any:
        if code == PATH:
            return Path(os.fsdecode(bytes(body)))
        if code == SHARED:
            id, section, name = msgpack.decode(body, type=tuple[int, str, str])
            return self._shared[id][section, name]()
        block = msgpack.decode(body, type=Block)
        if isinstance(block.data, Loan) and not self._local:
            raise ValueError("it names shared memory, which this link does not carry")
        if block.data is None and self._sets_aside:
            block.data = self._ahead.pop(0)
        if self.seals:
            parcel = ValueReference(code, block)
            if isinstance(block.data, Loan):
                block.data = self.borrower.hold(block.data, parcel)
            return parcel
        if isinstance(block.data, Loan):
            return blocks.join(code, block, self.borrower.view(block.data))
        return blocks.join(code, block, np.frombuffer(block.data or bytearray(), np.uint8))


def shared_value(id: int, section: str, name: str) -> msgpack.Ext:
    """Return a reference to one of the `inputs` or `params` of the Share with this id."""
    return msgpack.Ext(SHARED, msgpack.encode((id, section, name)))


def _plain(value: Any) -> Any:
    if isinstance(value, PurePath):
        return msgpack.Ext(PATH, os.fsencode(value))
    if isinstance(value, np.bool_ | np.integer | np.floating | np.str_):
        return value.item()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError("stages exchange plain data, tensors, arrays, images and paths")


def _too_deep() -> EncodeError:
    return EncodeError(f"a value that is nested over {MAX_DEPTH} levels deep cannot be sent")


def _check_depth(message: Message, data: bytes) -> None:
    """What the sender's stack just holds could overflow the receiver's, and end that process."""
    if len(data) < 2**16 and len(data.translate(None, _NO_CONTAINER_STARTS)) <= MAX_DEPTH:
        return  # too few containers, and this is far quicker than the walk
    level: list[object] = [message]
    for _ in range(MAX_DEPTH + _ENVELOPE + 1):
        containers = [parts for value in level if (parts := _parts(value)) is not None]
        if not containers:
            return
        level = [part for parts in containers for part in parts if type(part) not in IMMUTABLE]
    raise _too_deep()


def _parts(value: object) -> Iterable[object] | None:
    if isinstance(value, list | tuple | set | frozenset):
        return value
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, Struct):
        return structs.astuple(value)
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return None


def _named_parts(value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, Struct):
        yield from ((f".{name}", getattr(value, name)) for name in value.__struct_fields__)
    elif isinstance(value, dict):
        yield from ((f".{key}", part) for key, part in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"[{index}]", part) for index, part in enumerate(value))
