"""A hash of a local model's files, which stands in for a hub commit."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from ...stages.cpus import usable_cpus
from ...stages.options.common import WEIGHT_FILES
from ...stages.options.lora import PEFT_CONFIG

PREFIX = "local2-"  # the number is the version of the algorithm
_ENDINGS = (
    *WEIGHT_FILES,
    *(".flashpack", ".json", ".jinja", ".model", ".spm", ".tiktoken", "merges.txt", "vocab.txt"),
)
_PIECE_BYTES = 16 * 2**20  # hashed apart, so that one large file keeps every core busy


class _File(NamedTuple):
    path: Path
    size: int
    stamp: tuple[int, ...]  # changes whenever the file is written or replaced


def fingerprint(model: Path) -> str:
    """Covers the name and whole content of a file, or of a folder's weights, configs and
    tokenizers. A process reads them again only after they have been written."""
    files = []
    for path in sorted(_model_files(model)):
        stat = path.stat()
        files.append(_File(path, stat.st_size, (stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns)))
    return f"{PREFIX}{_digest(model, tuple(files))[:16]}"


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
def _digest(model: Path, files: tuple[_File, ...]) -> str:
    digest = hashlib.sha256()
    for file in files:
        digest.update(os.fsencode(f"{file.path.relative_to(model)}\0{file.size}\0"))
    pieces = [(file.path, start) for file in files for start in range(0, file.size, _PIECE_BYTES)]
    with ThreadPoolExecutor(min(16, usable_cpus())) as pool:
        for piece in pool.map(_hash_piece, pieces):
            digest.update(piece)
    return digest.hexdigest()


def _hash_piece(piece: tuple[Path, int]) -> bytes:
    path, start = piece
    with path.open("rb") as file:
        file.seek(start)
        return hashlib.sha256(file.read(_PIECE_BYTES)).digest()
