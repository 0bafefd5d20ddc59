"""Makes a control call on another machine, after copying the spooled files that it refers to.

workers/runtime/calls/file_sync.py is the other end."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio
from msgspec import structs

from ...stages.client import StageClient
from ...stages.spool import Spool
from ...transport import calls
from ...transport.errors import InvalidRequest

CHUNK_BYTES = 16 * 2**20


@dataclass
class FileSync:
    """Keeps one remote replica's copy of the spool in step with the orchestrator's."""

    client: StageClient
    spool: Spool
    timeout: float  # For each message.

    async def call(self, call: calls.Call) -> Any:
        """Return the call's answer. Files that the call writes are copied back."""
        try:
            match call:
                case calls.AddLora(source=Path() as source):
                    await self._upload({file: file for file in source.parent.iterdir()})
                    return await self._ask(call)
                case calls.UpdateWeights(files):
                    await self._upload({file: file for file in files.values()})
                    return await self._ask(call)
                case calls.SpoolTensors(_, folder):
                    await self._upload({}, folder)
                    return await self._download(await self._ask(call), folder)
                case calls.SpoolFiles(sources, _, folder):
                    given = {Path(f"{folder}-given", file.name): file for file in sources}
                    await self._upload(given, folder, rank=0)
                    names, made = await self._ask(structs.replace(call, sources=[*given]))
                    return names, await self._download(made, folder)
        except OSError as error:
            raise InvalidRequest(f"{call.method}: a file could not be copied: {error}") from None
        return await self.client.call(call, self.timeout)

    @property
    def _chunk_bytes(self) -> int:
        return min(CHUNK_BYTES, self.client.codec.max_bytes // 2)

    async def _ask(self, call: calls.Call) -> Any:
        """Make a call whose paths the stage must look up in its own copy of the spool."""
        return await self.client.call(structs.replace(call, spool=self.spool.root), self.timeout)

    async def _upload(
        self, files: dict[Path, Path], *folders: Path, rank: int | None = None
    ) -> None:
        """Send the files that any rank lacks. `files` maps a path in the spool to its source."""
        keep, size = list(self.spool.root.rglob("*")), self._chunk_bytes
        ranks = await self._ask(calls.PruneFiles(keep, [*files], [*folders], answer_from=None))
        for (target, file), *present in zip(files.items(), *ranks, strict=True):
            if all(present):
                continue
            async with await anyio.open_file(file, "rb") as source:
                offset, last = 0, False
                while not last:
                    data = await source.read(size)
                    last = len(data) < size
                    await self._ask(calls.PutFile(target, offset, data, last, rank=rank))
                    offset += len(data)

    async def _download(self, made: dict[str, Path], folder: Path) -> dict[str, Path]:
        """Fetch the files that a call wrote. Other replicas need them, and so does a restart."""
        files, size = {name: folder / file.name for name, file in made.items()}, self._chunk_bytes
        for file in files.values():
            async with await anyio.open_file(file, "wb") as target:
                offset, last = 0, False
                while not last:
                    data = await self._ask(calls.GetFile(file, offset, size, rank=0))
                    offset, last = offset + await target.write(data), len(data) < size
        return files
