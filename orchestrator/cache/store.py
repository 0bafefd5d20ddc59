"""A folder of entries by key, bounded in size, which several processes may use at once.

Each entry is a file that appears whole, by a rename, so a reader needs no lock. Writers take turns,
and add each entry's size to `.omnistage-size` before they write the entry. A kill can therefore
only make that total too high, and the next eviction counts again."""

import os
import re
from contextlib import suppress
from pathlib import Path

_BLOCK_BYTES = 4096  # A file takes whole blocks of the disk.
_KEPT_SHARE = 0.9  # An eviction reads the whole folder, so it makes room for many entries.
_ENTRY = re.compile(r"[0-9a-f]{64}\.result")


class Store:
    """Reads and writes entries. The least recently used go when there is no room for a new one."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.folder, self._max_bytes = folder, max_bytes

    def create(self) -> None:
        """Make the folder, for this user alone. Raise OSError if it cannot be written to."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        if not os.access(self.folder, os.W_OK | os.X_OK):
            raise PermissionError("it cannot be written to")

    def get(self, key: str) -> bytes | None:
        try:
            data = (path := self._path(key)).read_bytes()
        except FileNotFoundError:
            return None
        with suppress(OSError):  # Another process may have just evicted it.
            os.utime(path)
        return data

    def put(self, key: str, data: bytes | bytearray, wait_s: float) -> None:
        """Add an entry, unless it is larger than the whole store.

        Raise OSError if that fails, as when another writer keeps its turn for `wait_s`."""
        from filelock import FileLock  # Every stage's process would pay for this import.

        if (size := _on_disk(len(data))) > self._max_bytes:
            return
        self.create()
        counter, draft = self.folder / ".omnistage-size", self.folder / ".omnistage-draft"
        with FileLock(self.folder / ".omnistage-lock").acquire(wait_s, poll_interval=0.002):
            try:
                total = int(counter.read_bytes())
            except (FileNotFoundError, ValueError):
                total = self._evict(self._max_bytes)
            if total + size > self._max_bytes:
                total = self._evict(int(_KEPT_SHARE * self._max_bytes) - size)
            counter.write_bytes(b"%d" % (total + size))
            try:
                draft.write_bytes(data)
                self._path(key).parent.mkdir(exist_ok=True)
                draft.replace(self._path(key))
            finally:
                draft.unlink(missing_ok=True)

    def _evict(self, keep_bytes: int) -> int:
        """Delete entries until at most `keep_bytes` are left, and return how many are."""
        entries = []
        for path in self.folder.glob("[0-9a-f][0-9a-f]/*.result"):
            if _ENTRY.fullmatch(path.name):
                with suppress(FileNotFoundError):
                    stat = path.stat()
                    entries.append((stat.st_mtime_ns, _on_disk(stat.st_size), path.stem))
        entries.sort(reverse=True)
        total = sum(size for _, size, _ in entries)
        while entries and total > keep_bytes:
            _, size, key = entries.pop()
            self._path(key).unlink(missing_ok=True)
            total -= size
        return total

    def _path(self, key: str) -> Path:
        return self.folder / key[:2] / f"{key}.result"


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES
