"""On another machine, a stage's own copy of the orchestrator's spool."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ....stages.spool import Spool, forget
from ....transport.errors import InvalidRequest


class FileStore:
    """A file's name is its path in the spool, where nothing ever changes under its name."""

    def __init__(self) -> None:
        self._spool = Spool()
        self.close = self._spool.close
        self.controls: dict[str, Callable[..., Any]] = {
            "_sort_files": self._sort,
            "_put_file": self._put,
            "_get_file": self._get,
        }

    def found(self, value: Any) -> Any:
        """With each path in it made one of this machine."""
        if isinstance(value, list):
            return [self.found(each) for each in value]
        if isinstance(value, dict):
            return {name: self.found(each) for name, each in value.items()}
        if not isinstance(value, Path):
            return value
        if value.is_absolute() or ".." in value.parts:
            raise InvalidRequest(f"{value} is not in the spool")
        return self._spool.root / value

    def _sort(self, keep: list[Path], wanted: list[Path], folders: list[Path]) -> list[bool]:
        """Removes all other files, and says which of those that are wanted are here."""
        for file in {each for each in self._spool.root.rglob("*") if each.is_file()} - set(keep):
            forget(file)
        for folder in folders:
            folder.mkdir(exist_ok=True)
        return [file.exists() for file in wanted]

    def _put(self, file: Path, offset: int, data: bytes, last: bool) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        with (part := file.with_name(f"{file.name}.part")).open("ab" if offset else "wb") as own:
            own.write(data)
        if last:
            part.replace(file)

    def _get(self, file: Path, offset: int, size: int) -> bytes:
        with file.open("rb") as own:
            own.seek(offset)
            return own.read(size)
