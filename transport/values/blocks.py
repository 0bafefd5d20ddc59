"""Splits a tensor, array, image or audio clip into a description and raw bytes, and joins them."""

import math
import re
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray
from PIL import Image, ImagePalette

from .audio import Audio, is_tensor
from .pictures import upright
from .shared_memory import Loan

TENSOR, ARRAY, IMAGE, AUDIO = 0, 1, 2, 4  # msgpack extension codes. The codec uses 3 and 5.
Bytes = NDArray[np.uint8]

# The element size of each torch dtype, so that a block can be checked without importing torch.
_ITEM_BYTES = {
    name: size
    for size, names in {
        1: "bool uint8 int8 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz "
        "float8_e8m0fnu float4_e2m1fn_x2",
        2: "uint16 int16 float16 bfloat16",
        4: "uint32 int32 float32 complex32",
        8: "uint64 int64 float64 complex64",
        16: "complex128",
    }.items()
    for name in names.split()
}
_ARRAY_FORMAT = re.compile(r"[<>|]([biufcSU]\d+|[Mm]8(\[[1-9]\d{0,8}[a-zA-Z]+\]|\[[a-zA-Z]+\])?)")
_LONGEST_EMPTY_SIDE = 2**16  # An image with no pixels still takes memory for each row.


class Block(Struct, array_like=True):
    """The description of a value on the wire, with its bytes or the segment that holds them."""

    format: str  # A dtype, or an image mode.
    shape: list[Annotated[int, Meta(ge=0)]]
    data: bytearray | Loan | None = None  # None if the bytes travel ahead of the frame.
    palette: tuple[str, list[int]] | None = None
    transparency: int | bytes | tuple[int, ...] | None = None
    sample_rate: int = 0


def split(value: Any, reserve: Callable[[int], None]) -> tuple[int, Block, Bytes] | None:
    """Return a value's extension code, description and bytes, or None if it has another type.

    `reserve` is called with the size, and may refuse it before anything large is copied."""
    if is_tensor(value):
        import torch

        dtype = str(value.dtype).removeprefix("torch.")
        if value.layout != torch.strided or dtype not in _ITEM_BYTES:
            raise TypeError("only dense, unquantized tensors cross")
        reserve(value.nbytes)
        flat = value.detach().cpu().resolve_conj().resolve_neg().contiguous().view(-1)
        data = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
        return TENSOR, Block(dtype, list(value.shape)), data
    if isinstance(value, np.ndarray):
        if not _ARRAY_FORMAT.fullmatch(value.dtype.str) or isinstance(value, np.ma.MaskedArray):
            raise TypeError("arrays of objects, records or masked values do not cross")
        reserve(value.nbytes)
        data = np.asarray(value).ravel().view(np.uint8)
        return ARRAY, Block(value.dtype.str, list(value.shape)), data
    if isinstance(value, Image.Image):
        value = upright(value)  # The EXIF data is not sent.
        data = np.frombuffer(value.tobytes(), np.uint8)
        reserve(data.size)
        block = Block(value.mode, list(value.size), transparency=value.info.get("transparency"))
        if value.palette:
            block.palette = value.palette.mode, value.getpalette(value.palette.mode) or []
        return IMAGE, block, data
    if isinstance(value, Audio):
        clip = Audio(value.samples, value.sample_rate)  # Checks fields that were assigned later.
        reserve(clip.samples.nbytes)
        block = Block(clip.samples.dtype.str, [*clip.samples.shape], sample_rate=clip.sample_rate)
        return AUDIO, block, clip.samples.ravel().view(np.uint8)
    return None


def join(code: int, block: Block, data: Bytes) -> Any:
    """Undo `split`. The block may be corrupt, so it is checked before any library sees it."""
    count = math.prod(block.shape)
    if code == ARRAY and _ARRAY_FORMAT.fullmatch(block.format):
        return data.view(block.format).reshape(block.shape)
    if code == AUDIO and block.format in ("<f4", ">f4"):
        return Audio(data.view(block.format).reshape(block.shape), block.sample_rate)
    if code == TENSOR and count * _ITEM_BYTES.get(block.format, math.nan) == data.size:
        import torch

        dtype = getattr(torch, block.format)
        flat = torch.from_numpy(data).view(dtype) if data.size else torch.empty(0, dtype=dtype)
        return flat.reshape(block.shape)
    if code == IMAGE and count <= 8 * data.size:
        width, height = block.shape
        if count or max(width, height) <= _LONGEST_EMPTY_SIDE:
            image = Image.frombytes(block.format, (width, height), data.data)
            if block.palette:
                mode, colours = block.palette
                image.putpalette(ImagePalette.raw(mode, bytes(colours)))
            if block.transparency is not None:
                image.info["transparency"] = block.transparency
            return image
    raise ValueError("a tensor, array, image or audio clip does not match its description")
