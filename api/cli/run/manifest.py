"""Reads and writes manifest.jsonl, which gets one line for each row, after the row's files."""

import fcntl
import os
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from ...orchestrator.saving import SAVED_FILE, written_atomically
from ...transport.errors import InvalidRequest
from .digests import VERSION
from .input_files import Paths

FORMAT = 1


class _Versions(Struct, kw_only=True):
    """The keys that are read first, because they say whether this release can read the rest."""

    format: int
    digest_version: int = 1


class Record(Struct, kw_only=True):
    """One line of the manifest, as docs/reference/jobs.md describes it.

    Any change other than a new key with a default needs a new FORMAT.
    """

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
    carried: dict[str, Any] = {}
    called: dict[str, str | None] = {}


class Manifest:
    """The manifest of an output folder. Use it only inside `locked`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.results = folder / "results.csv"
        self._path = folder / "manifest.jsonl"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder, and keep other runs out of it until the block ends."""
        self.folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InvalidRequest(f"{self.folder}: another run is writing there") from None
            except OSError:  # some network file systems have no locks
                pass
            yield
        finally:
            os.close(descriptor)

    def check_unused(self) -> None:
        """Refuse a folder that has a manifest, or a file that is named like a saved result."""
        with os.scandir(self.folder) as files:
            if self._path.exists() or any(SAVED_FILE.fullmatch(file.name) for file in files):
                advice = "add --resume, or choose another --out"
                raise InvalidRequest(f"{self.folder} holds earlier results: {advice}")

    def check_results_are_ours(self, prompts: Path | None) -> None:
        """Refuse to replace a results.csv that no run has written, or that this run reads."""
        if self.results.exists() and (
            not self._path.exists() or (prompts and prompts.samefile(self.results))
        ):
            advice = "move it, or choose another --out"
            raise InvalidRequest(f"{self.results} would be overwritten: {advice}")

    def drop_unfinished(self, ids: Container[str], finished: Container[str]) -> None:
        """Remove the lines of the rows in `ids` that will run again, and a torn last line."""
        with written_atomically(self._path) as file:
            for line, record in self.lines():
                if record.id in finished or record.id not in ids:
                    file.write(line.rstrip() + b"\n")
            file.flush()
            os.fsync(file.fileno())

    def append(self, record: Record) -> None:
        with open(self._path, "ab") as file:
            file.write(msgspec.json.encode(record) + b"\n")

    def has_files(self, record: Record) -> bool:
        """Whether all of the row's files are there.

        A power cut can leave a file empty, so an empty file counts only if it holds raw bytes.
        """
        paths = (self.folder / name for name in record.files)
        return all(os.path.isfile(p) and (p.suffix == ".bin" or p.stat().st_size) for p in paths)

    def lines(self) -> Iterator[tuple[bytes, Record]]:
        """Yield each line with its record, skipping a last line that a kill has cut short."""
        if not self._path.exists():
            return
        # Text mode also splits at the CR that an editor may write. Latin-1 keeps the bytes intact.
        with self._path.open(encoding="latin-1") as file:
            for number, text in enumerate(file, 1):
                location = f"{self._path}, line {number}"
                line = text.encode("latin-1").removeprefix(b"\xef\xbb\xbf")
                try:
                    if line.strip():
                        found = msgspec.json.decode(line, type=_Versions)
                        if found.format != FORMAT or found.digest_version > VERSION:
                            raise InvalidRequest(f"{location}: its format needs a later omnistage")
                        yield line, msgspec.json.decode(line, type=Record)
                except (msgspec.DecodeError, UnicodeError) as error:
                    if isinstance(error, msgspec.ValidationError) or line.endswith(b"\n"):
                        raise InvalidRequest(f"{location}: {error}; mend or delete it") from None
