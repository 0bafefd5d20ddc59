"""The copy of the orchestrator's spool that a stage on another machine keeps.

Files have the names that they have in the orchestrator's spool. A file in a spool never changes, so
one that exists here is up to date. orchestrator/replicas/file_sync.py is the other end."""

from pathlib import Path

from msgspec import structs

from ....stages.spool import Spool, forget
from ....transport.calls import Control, GetFile, PruneFiles, PutFile
from ....transport.errors import InvalidRequest
from ...nested import map_leaves


def localized(call: Control, spool: Spool) -> Control:
    """Move the call's paths from the orchestrator's spool to ours, if the call names that one."""
    if (theirs := call.spool) is None:
        return call

    def localize(path: Path) -> Path:
        name = path.relative_to(theirs) if path.is_relative_to(theirs) else path
        if name.is_absolute() or ".." in name.parts:
            raise InvalidRequest(f"{path} is not in the spool")
        return spool.root / name

    return structs.replace(call, **map_leaves(structs.asdict(call), localize, Path))


def prune_files(spool: Spool, call: PruneFiles) -> list[bool]:
    for file in set(filter(Path.is_file, spool.root.rglob("*"))) - set(call.keep):
        forget(file)
    for folder in call.folders:
        folder.mkdir(exist_ok=True)
    return [file.exists() for file in call.wanted]


def put_file(call: PutFile) -> None:
    call.file.parent.mkdir(parents=True, exist_ok=True)
    unfinished = call.file.with_name(f"{call.file.name}.part")
    with unfinished.open("ab" if call.offset else "wb") as target:
        target.write(call.data)
    if call.last:
        unfinished.replace(call.file)


def get_file(call: GetFile) -> bytes:
    with call.file.open("rb") as source:
        source.seek(call.offset)
        return source.read(call.size)
