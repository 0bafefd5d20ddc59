"""manifest.jsonl: one line for each prompt that has ended, written after its files."""

import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec import Struct

from ..transport.errors import ConfigError, InvalidRequest
from .files import SAVED_FILE
from .pictures import Paths
from .prompts import Prompts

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


class _Versioned(Struct):
    format: int


class Manifest:
    """Holds the output folder against other runs while it is open."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._path = folder / "manifest.jsonl"
        self.finished: dict[str, str] = {}  # each id's row digest
        self.run_seed: int | None = None
        self._revisions: dict[str, str | None] = {}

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

    def read(self, config_digests: dict[str, str], seed: int | None, prompts: Prompts) -> None:
        """Finds what an earlier run finished, and refuses to go on with anything changed."""
        for _, record in self._records():
            if changed := _differing(record.config_digests, config_digests):
                raise ConfigError(f"--resume: the config has changed since that run, in {changed}")
            if seed is not None and seed != record.run_seed:
                raise InvalidRequest(f"--resume: that run's seed was {record.run_seed}, not {seed}")
            self.run_seed = record.run_seed
            if record.error is None and all(map(self._is_saved, record.files)):
                self.finished[record.id] = record.row_digest
                self._revisions |= {k: stage.get("revision") for k, stage in record.stages.items()}
        for row in prompts:
            if self.finished.get(row.id, row.digest) != row.digest:
                files = " or one of its files" if row.pictures else ""
                raise InvalidRequest(f"--resume: row {row.id!r}{files} has changed since it ran")

    def check_revisions(self, revisions: dict[str, str | None]) -> None:
        if changed := _differing(self._revisions, {k: revisions[k] for k in self._revisions}):
            raise ConfigError(f"--resume: the model has changed since that run, in {changed}")

    def drop_unfinished(self, prompts: Prompts) -> None:
        """Removes the lines that are about to be written again, and a torn last one."""
        if not self._path.exists():
            return
        partial = self._path.with_suffix(".partial")
        with partial.open("wb") as file:
            for line, record in self._records():
                if record.id in self.finished or record.id not in prompts:
                    file.write(line.rstrip() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self._path)

    def append(self, record: Record) -> None:
        with self._path.open("ab") as file:
            file.write(msgspec.json.encode(record) + b"\n")

    def _is_saved(self, name: str) -> bool:
        return os.path.isfile(path := self.folder / name) and path.stat().st_size > 0

    def _records(self) -> Iterator[tuple[bytes, Record]]:
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                place = f"{self._path}, line {number}"
                line = line.removeprefix(b"\xef\xbb\xbf")
                try:
                    if line.strip():
                        if (found := msgspec.json.decode(line, type=_Versioned).format) != FORMAT:
                            raise InvalidRequest(f"{place}: format {found} needs a later omnistage")
                        yield line, msgspec.json.decode(line, type=Record)
                except (msgspec.DecodeError, UnicodeError) as error:
                    if line.endswith(b"\n"):  # else a kill cut it short
                        raise InvalidRequest(f"{place}: {error}; mend or delete it") from None


def _differing(then: dict[str, Any], now: dict[str, Any]) -> str:
    return ", ".join(key for key in then | now if then.get(key) != now.get(key))
