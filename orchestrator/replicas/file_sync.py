"""Makes a control call on another machine, with the adapters and weights that it names."""

import os
from pathlib import Path
from typing import Any

import anyio

from ...stages.client import StageClient
from ...stages.spool import Spool
from ...transport.errors import InvalidRequest

PIECE_BYTES = 16 * 2**20


class FileSync:
    def __init__(self, client: StageClient, spool: Spool, timeout: float) -> None:
        self._client, self._spool, self._timeout = client, spool, timeout
        self._piece = min(PIECE_BYTES, client.codec.max_bytes // 2)

    async def call(self, method: str, args: list[Any], how: dict[str, Any]) -> Any:
        try:
            return await self._call(method, args, how)
        except OSError as error:
            raise InvalidRequest(f"{method}: a file could not be copied: {error}") from None

    async def _call(self, method: str, args: list[Any], how: dict[str, Any]) -> Any:
        match method, args:
            case "add_lora", [name, source, *rest] if os.path.isabs(source):
                await self._send({self._name(file): file for file in Path(source).parent.iterdir()})
                return await self._ask(method, [name, self._name(Path(source)), *rest], **how)
            case "update_weights", [files, version]:
                await self._send({self._name(file): file for file in files.values()})
                names = {weight: self._name(file) for weight, file in files.items()}
                return await self._ask(method, [names, version], **how)
            case "_spool_tensors", [tensors, folder]:
                await self._send({}, folder)
                made = await self._ask(method, [tensors, self._name(folder)], **how)
                return await self._fetch(made, folder)
            case "_spool_files", [sources, component, folder]:
                given = {Path(f"{folder.name}-given", file.name): file for file in sources}
                await self._send(given, folder, rank=0)
                loaded, made = await self._ask(
                    method, [[*given], component, self._name(folder)], **how
                )
                return loaded, await self._fetch(made, folder)
        return await self._client.call(method, args, {}, self._timeout, **how)

    def _name(self, path: Path) -> Path:
        return path.relative_to(self._spool.root)

    async def _ask(self, method: str, args: list[Any], **how: Any) -> Any:
        how = {"control": True, "carried": True} | how
        return await self._client.call(method, args, {}, self._timeout, **how)

    async def _send(self, files: dict[Path, Path], *folders: Path, rank: int | None = None) -> None:
        kept = [self._name(file) for file in self._spool.root.rglob("*")]
        args = [kept, [*files], [self._name(folder) for folder in folders]]
        ranks = await self._ask("_sort_files", args, answer_from=None)
        for (name, file), *there in zip(files.items(), *ranks, strict=True):
            if all(there):
                continue
            async with await anyio.open_file(file, "rb") as own:
                offset, last = 0, False
                while not last:
                    last = len(data := await own.read(self._piece)) < self._piece
                    await self._ask("_put_file", [name, offset, data, last], rank=rank)
                    offset += len(data)

    async def _fetch(self, made: dict[str, Path], folder: Path) -> dict[str, Path]:
        """Other replicas need them, and so does this one's next process."""
        files = {weight: folder / file.name for weight, file in made.items()}
        for file in files.values():
            async with await anyio.open_file(file, "wb") as own:
                offset, last = 0, False
                while not last:
                    data = await self._ask(
                        "_get_file", [self._name(file), offset, self._piece], rank=0
                    )
                    offset, last = offset + await own.write(data), len(data) < self._piece
        return files
