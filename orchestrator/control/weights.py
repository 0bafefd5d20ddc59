"""Copies new weights to a stage's spool. A replica checks them, and writes the files.

A safetensors file is sent as its path. Tensors go in buckets, through shared memory."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...stages.sources import file_stamps
from ...transport.calls import CheckWeights, SpoolFiles, SpoolTensors
from ...transport.errors import InvalidRequest
from ...transport.values.shared_memory import MAX_SEGMENTS, MIN_BYTES
from ..pool.change import Change

BUCKET_BYTES = 256 * 2**20
WeightSource = str | os.PathLike[str] | Mapping[str, Any]


async def spool_weights(
    change: Change, weights: WeightSource, component: str | None, folder: Path
) -> tuple[list[str], dict[str, Path]]:
    """Return the model's names for the weights, and the files that now hold them."""
    if isinstance(weights, str | os.PathLike):
        listed, files = await change.prepare(SpoolFiles(_sources(weights), component, folder))
        return listed, files
    if not isinstance(weights, Mapping):
        kind = type(weights).__name__
        raise InvalidRequest(f"weights: expected a path, or a mapping of tensors, not {kind}")
    specs = {name: _spec(name, tensor) for name, tensor in weights.items()}
    names, files = await change.prepare(CheckWeights(specs, component)), {}
    for bucket in _buckets(weights, min(BUCKET_BYTES, int(change.pool.options.max_payload) // 2)):
        renamed = {names[name]: weights[name] for name in bucket}
        files |= await change.prepare(SpoolTensors(renamed, folder))
    return list(names.values()), files


def versions_of(weights: WeightSource) -> object:
    """Return a value that differs once a file has been written, or a tensor changed in place."""
    if isinstance(weights, str | os.PathLike):
        return file_stamps(_sources(weights))
    tensors = weights.values() if isinstance(weights, Mapping) else ()
    return [
        each._version
        for each in tensors
        if hasattr(each, "is_inference") and not each.is_inference()
    ]


def _sources(given: str | os.PathLike[str]) -> list[Path]:
    """Return the given file, or the safetensors files in the given folder."""
    path = Path(given).expanduser().absolute()
    files = sorted(path.glob("[!.]*.safetensors")) if path.is_dir() else [path]
    if not files or not files[0].is_file():
        raise InvalidRequest(f"weights: {path} is not a safetensors file, or a folder with any")
    return files


def _spec(name: Any, tensor: Any) -> tuple[list[int], bool]:
    """Return a tensor's shape, and whether it is floating-point."""
    if not isinstance(name, str):
        raise InvalidRequest(f"weights: expected names as keys, got {name!r}")
    if isinstance(tensor, np.ndarray):
        return list(tensor.shape), tensor.dtype.kind == "f"
    if not hasattr(tensor, "is_floating_point"):
        raise InvalidRequest(f"weights: {name} is a {type(tensor).__name__}, not a tensor")
    return list(tensor.shape), bool(tensor.is_floating_point())


def _buckets(tensors: Mapping[str, Any], limit: int) -> Iterator[list[str]]:
    """Yield groups of names that fit the channel's shared memory, beside the requests' values."""
    bucket: list[str] = []
    size = segments = 0
    for name, tensor in tensors.items():
        cost = tensor.nbytes + 256  # The 256 bytes are for its name and shape.
        if bucket and (size + cost > limit or segments == MAX_SEGMENTS // 2):
            yield bucket
            bucket, size, segments = [], 0, 0
        bucket.append(name)
        size += cost
        segments += tensor.nbytes >= MIN_BYTES
    yield bucket
