"""A dictionary on disk, for everything that would otherwise grow with the number of rows."""

import sqlite3
import weakref
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import msgspec

V = TypeVar("V")


class DiskDict(Generic[V]):
    """Maps strings to values of one type that JSON can hold, with at most 2 MB in memory.

    The file is SQLite's temporary one, which has no name, so even a kill leaves nothing behind.
    """

    def __init__(self, kind: type[V]) -> None:
        self._decode = msgspec.json.Decoder(kind).decode
        self._database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        self._execute("PRAGMA journal_mode = OFF")
        self._execute("PRAGMA cache_size = -2000")
        self._execute("CREATE TABLE items (key TEXT UNIQUE, value BLOB)")

    def __setitem__(self, key: str, value: V) -> None:
        self._execute("REPLACE INTO items VALUES (?, ?)", key, msgspec.json.encode(value))

    def add(self, key: str, value: V) -> bool:
        """Store the value unless the key is taken, and return whether it was stored."""
        insert = "INSERT OR IGNORE INTO items VALUES (?, ?)"
        return self._execute(insert, key, msgspec.json.encode(value)).rowcount == 1

    def get(self, key: str) -> V | None:
        found = self._execute("SELECT value FROM items WHERE key = ?", key).fetchone()
        return self._decode(found[0]) if found else None

    def __contains__(self, key: object) -> bool:
        return bool(self._execute("SELECT 1 FROM items WHERE key = ?", key).fetchone())

    def __len__(self) -> int:
        return int(self._execute("SELECT count(*) FROM items").fetchone()[0])

    def values(self, *, by_key: bool = False) -> Iterator[V]:
        """Yield the values in the order in which they were stored, or in that of their keys."""
        order = "key" if by_key else "rowid"
        for (value,) in self._execute(f"SELECT value FROM items ORDER BY {order}"):
            yield self._decode(value)

    def _execute(self, statement: str, *values: Any) -> sqlite3.Cursor:
        try:
            return self._database.execute(statement, values)
        except sqlite3.OperationalError as error:
            advice = "set TMPDIR to a folder with free space"
            raise OSError(f"cannot keep the rows in a temporary file: {error}; {advice}") from None
