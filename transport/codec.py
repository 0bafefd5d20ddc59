"""Messages to bytes and back. Tensors, arrays and images cross as their raw bytes: no pickle."""

import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw, Struct, msgpack
from numpy.typing import NDArray
from PIL import Image

from .messages import Message
from .segments import Borrower, Loan, Pool

TENSOR, ARRAY, IMAGE, PATH = range(4)
_REFUSALS = (TypeError, ValueError, OverflowError, RuntimeError, msgspec.EncodeError)


class EncodeError(Exception):
    """A value cannot cross. The message names the field and its type."""


class DecodeError(Exception):
    """A frame is corrupt, or its sender's shared memory is gone."""


class _Block(Struct, array_like=True):
    format: str  # a dtype, or an image mode
    shape: list[int]
    data: bytearray | Loan
    palette: tuple[str, list[int]] | None = None
    transparency: int | bytes | tuple[int, ...] | None = None


class Codec:
    """One end of one channel."""

    def __init__(self) -> None:
        self.pool = Pool()
        self.borrower = Borrower()
        self._encoder = msgpack.Encoder(enc_hook=self._encode_value)
        self._decoder = msgpack.Decoder(list[Message], ext_hook=self._decode_value)
        self._loans: list[int] = []

    def encode(self, message: Message) -> Raw:
        try:
            return Raw(self._encoder.encode(message))
        except _REFUSALS as error:
            path, value = self._culprit(message, "")
            self.pool.take_back(self._loans)
            kind = type(value).__qualname__
            raise EncodeError(f"{path.lstrip('.')} ({kind}) cannot be sent: {error}") from None
        finally:
            self._loans.clear()

    def frame(self, messages: list[Raw]) -> bytes:
        return self._encoder.encode(messages)

    def decode(self, frame: bytes) -> list[Message]:
        try:
            return self._decoder.decode(frame)
        except Exception as error:
            raise DecodeError(f"unreadable message: {error}") from error

    def _culprit(self, value: object, path: str, depth: int = 0) -> tuple[str, object]:
        """Follows the part that does not encode down to its leaf."""
        for name, part in _parts(value) if depth < 16 else ():
            try:
                self._encoder.encode(part)
            except _REFUSALS:
                return self._culprit(part, path + name, depth + 1)
        return path, value

    def _encode_value(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(value, torch.Tensor):
            if value.layout != torch.strided or value.is_quantized:
                raise TypeError("only dense, unquantized tensors cross")
            flat = value.detach().cpu().resolve_conj().resolve_neg().contiguous().view(-1)
            data = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
            dtype = str(value.dtype).removeprefix("torch.")
            return self._pack(TENSOR, dtype, value.shape, data)
        if isinstance(value, np.ndarray):
            if value.dtype.kind not in "biufcSUMm" or isinstance(value, np.ma.MaskedArray):
                raise TypeError("arrays of objects, records or masked values do not cross")
            data = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            return self._pack(ARRAY, value.dtype.str, value.shape, data)
        if isinstance(value, Image.Image):
            data = np.frombuffer(value.tobytes(), np.uint8)
            mode = value.palette and value.palette.mode
            palette = (mode, value.getpalette(mode)) if mode else None
            return self._pack(
                IMAGE, value.mode, value.size, data, palette, value.info.get("transparency")
            )
        if isinstance(value, PurePath):
            return msgpack.Ext(PATH, os.fsencode(value))
        if isinstance(value, np.bool_ | np.integer | np.floating | np.str_):
            return value.item()
        if isinstance(value, Mapping):
            return dict(value)
        raise TypeError("stages exchange plain data, tensors, arrays, images and paths")

    def _pack(
        self, code: int, format: str, shape: Any, data: NDArray[np.uint8], *rest: Any
    ) -> msgpack.Ext:
        place: Loan | memoryview = data.data
        if lent := self.pool.lend(data.size):
            place, target = lent
            self._loans.append(place.fd)
            target[:] = data
        return msgpack.Ext(code, msgpack.encode((format, list(shape), place, *rest)))

    def _decode_value(self, code: int, body: memoryview) -> Any:
        if code == PATH:
            return Path(os.fsdecode(bytes(body)))
        block = msgpack.decode(body, type=_Block)
        if isinstance(block.data, Loan):
            data = self.borrower.view(block.data)
        else:
            data = np.frombuffer(block.data, np.uint8)
        if code == ARRAY:
            return data.view(block.format).reshape(block.shape)
        if code == TENSOR:
            import torch

            dtype = vars(torch)[block.format]
            flat = torch.from_numpy(data).view(dtype) if data.size else torch.empty(0, dtype=dtype)
            return flat.reshape(block.shape)
        if code == IMAGE:
            width, height = block.shape
            if width * height > 8 * data.size:
                raise ValueError("an image is larger than its data")
            image = Image.frombytes(block.format, (width, height), data.data)
            if block.palette:
                image.putpalette(block.palette[1], block.palette[0])
            if block.transparency is not None:
                image.info["transparency"] = block.transparency
            return image
        raise ValueError(f"unknown value type {code}")


def _parts(value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, Struct):
        yield from ((f".{name}", getattr(value, name)) for name in value.__struct_fields__)
    elif isinstance(value, dict):
        yield from ((f".{key}", part) for key, part in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"[{index}]", part) for index, part in enumerate(value))
