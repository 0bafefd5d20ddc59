"""manifest.jsonl: one line for each prompt that has ended, written after its files."""

import fcntl
import os
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec import Struct

from ...transport.errors import InvalidRequest
from .digests import VERSION
from .files import SAVED_FILE
from .input_files import Paths

FORMAT = 1


class Record(Struct, kw_only=True):
    """A line. docs/cli.md describes the format; any change but a new key needs a new FORMAT."""

    format: int = FORMAT
    id: str
    inputs: dict[str, Any]
    input_files: Paths = {}
    params: dict[str, Any]
    seed: int
    stages: dict[str, dict[str, Any]]
    files: list[str]
    warnings: list[str]
    error: dict[str, str | None] | None
    seconds: float
    run_seed: int
    row_digest: str
    config_digests: dict[str, str]
    digest_version: int = 1
    code_revisions: dict[str, str] = {}
    joined_clips: dict[str, list[int]] = {}


class _Versioned(Struct):
    format: int
    digest_version: int = 1


class Manifest:
    """Holds the output folder against other runs while it is open."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._path = folder / "manifest.jsonl"

    def __enter__(self) -> Self:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._lock = os.open(self.folder, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock)
            raise InvalidRequest(f"{self.folder}: another run is writing there") from None
        except OSError:  # some network file systems have no locks
            pass
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._lock)

    def check_unused(self) -> None:
        if self._path.exists() or any(map(SAVED_FILE.fullmatch, os.listdir(self.folder))):
            raise InvalidRequest(
                f"{self.folder} holds earlier results: add --resume, or choose another --out"
            )

    def __iter__(self) -> Iterator[Record]:
        return (record for _, record in self._records())

    def drop_unfinished(self, prompts: Container[str], finished: Container[str]) -> None:
        """Removes the lines that are about to be written again, and a torn last one."""
        if not self._path.exists():
            return
        partial = self._path.with_suffix(".partial")
        with partial.open("wb") as file:
            for line, record in self._records():
                if record.id in finished or record.id not in prompts:
                    file.write(line.rstrip() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self._path)

    def append(self, record: Record) -> None:
        with self._path.open("ab") as file:
            file.write(msgspec.json.encode(record) + b"\n")

    def has_files(self, record: Record) -> bool:
        """A power cut can leave a file empty, and of all the kinds only bytes may be."""
        paths = (self.folder / name for name in record.files)
        return all(os.path.isfile(p) and (p.suffix == ".bin" or p.stat().st_size) for p in paths)

    def _records(self) -> Iterator[tuple[bytes, Record]]:
        if not self._path.exists():
            return
        # Text mode also splits at CR, and Latin-1 gives back the same bytes.
        with self._path.open(encoding="latin-1") as file:
            for number, text in enumerate(file, 1):
                place = f"{self._path}, line {number}"
                line = text.encode("latin-1").removeprefix(b"\xef\xbb\xbf")
                try:
                    if line.strip():
                        found = msgspec.json.decode(line, type=_Versioned)
                        if found.format != FORMAT or found.digest_version > VERSION:
                            raise InvalidRequest(f"{place}: its format needs a later omnistage")
                        yield line, msgspec.json.decode(line, type=Record)
                except (msgspec.DecodeError, UnicodeError) as error:
                    is_json = isinstance(error, msgspec.ValidationError)
                    if is_json or line.endswith(b"\n"):  # else a kill cut it short
                        raise InvalidRequest(f"{place}: {error}; mend or delete it") from None
