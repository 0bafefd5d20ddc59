"""The copy of the orchestrator's spool that a stage on another machine keeps.

orchestrator/replicas/file_sync.py is the other end."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ....stages.spool import Spool, forget
from ....transport.calls import GetFile, PruneFiles, PutFile
from ....transport.errors import InvalidRequest


class FileStore:
    """Holds files under the names that they have in the orchestrator's spool.

    A file in a spool never changes, so one that exists here is up to date."""

    def __init__(self) -> None:
        self.spool = Spool()
        self.controls: dict[str, Callable[..., Any]] = {
            PruneFiles.method: self._prune,
            PutFile.method: _put,
            GetFile.method: _get,
        }

    def localize(self, path: Path, their_spool: Path) -> Path:
        """Return the local copy of a path in the orchestrator's spool."""
        name = path.relative_to(their_spool) if path.is_relative_to(their_spool) else path
        if name.is_absolute() or ".." in name.parts:
            raise InvalidRequest(f"{path} is not in the spool")
        return self.spool.root / name

    def _prune(self, keep: list[Path], wanted: list[Path], folders: list[Path]) -> list[bool]:
        for file in set(filter(Path.is_file, self.spool.root.rglob("*"))) - set(keep):
            forget(file)
        for folder in folders:
            folder.mkdir(exist_ok=True)
        return [file.exists() for file in wanted]


def _put(file: Path, offset: int, data: bytes, last: bool) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    unfinished = file.with_name(f"{file.name}.part")
    with unfinished.open("ab" if offset else "wb") as target:
        target.write(data)
    if last:
        unfinished.replace(file)


def _get(file: Path, offset: int, size: int) -> bytes:
    with file.open("rb") as source:
        source.seek(offset)
        return source.read(size)
