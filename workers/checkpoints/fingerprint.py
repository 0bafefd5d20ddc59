"""Hashes a local model's files. The hash does for them what a commit does for a hub model."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

from ...stages.cpus import usable_cpus
from ...stages.options.common import WEIGHT_FILES
from ...stages.options.lora import PEFT_CONFIG

PREFIX = "local2-"  # The number is the version of the algorithm.
_ENDINGS = (
    *WEIGHT_FILES,
    *(".flashpack", ".json", ".jinja", ".model", ".spm", ".tiktoken", "merges.txt", "vocab.txt"),
)
_PIECE_BYTES = 16 * 2**20  # A file is hashed in pieces, so that a large one keeps every core busy.


def fingerprint(model: Path) -> str:
    """Hash the name and whole content of a file, or of a folder's weights, configs and tokenizers.

    A process reads the files again only after one has been written or replaced."""
    stats = [(path, path.stat()) for path in sorted(_model_files(model))]
    sizes = tuple((path, stat.st_size) for path, stat in stats)
    stamps = tuple((stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns) for _, stat in stats)
    return f"{PREFIX}{_digest(model, sizes, stamps)[:16]}"


def _model_files(model: Path) -> list[Path]:
    if model.is_file():
        return [model]
    paths = list(model.glob("[!.]*"))
    # The folders inside a single model hold other things, such as a trainer's checkpoints.
    single = (model / "config.json").exists() or (model / PEFT_CONFIG).exists()
    if not single or (model / "model_index.json").exists():
        paths += model.glob("[!.]*/[!.]*")
    return [path for path in paths if path.name.endswith(_ENDINGS) and path.is_file()]


@lru_cache(maxsize=32)
def _digest(model: Path, sizes: tuple[tuple[Path, int], ...], stamps: object) -> str:
    """Hash the files. `stamps` only makes the cache miss after a file has changed."""
    digest = hashlib.sha256()
    for path, size in sizes:
        digest.update(os.fsencode(f"{path.relative_to(model)}\0{size}\0"))
    pieces = [(path, start) for path, size in sizes for start in range(0, size, _PIECE_BYTES)]
    with ThreadPoolExecutor(min(16, usable_cpus())) as pool:
        digest.update(b"".join(pool.map(_hash_piece, pieces)))
    return digest.hexdigest()


def _hash_piece(piece: tuple[Path, int]) -> bytes:
    path, start = piece
    with path.open("rb") as file:
        file.seek(start)
        return hashlib.sha256(file.read(_PIECE_BYTES)).digest()
