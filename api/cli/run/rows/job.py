"""The rows of a job: checks them all, gives each its id, and keeps them on disk."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from ....transport.errors import InvalidRequest
from ..disk import DiskDict
from ..input_files import InputFiles, map_files
from .columns import Columns
from .declared import Declared
from .entries import Entry, read_entries


class Row(Struct):
    """One checked request of a run."""

    id: str  # the user's, or derived from `digest`; never from the row's position in the file
    named: bool  # whether the user gave the id
    inputs: dict[str, Any]
    params: dict[str, dict[str, Any]]
    seed: int | None
    digest: str  # of the inputs, the parameters, the seed and the files' content
    files: InputFiles = {}
    carried: dict[str, Any] = {}  # the columns that no stage reads
    written: dict[str, Any] = {}  # all of the row's columns, as the user wrote them
    each: str = ""  # the name of the file that `--each` made the row for

    @property
    def title(self) -> str:
        """The words by which a person knows the row: its prompt, or else its last file's name."""
        prompt = str(self.inputs.get("prompt", ""))
        if self.each:
            return f"{Path(self.each).stem} {prompt}".strip()
        if "prompt" in self.inputs or not self.files:
            return prompt
        *_, last = self.files.values()
        return Path((last[-1] if isinstance(last, list) else last).path).stem


def digest(value: Any) -> str:
    """Hash plain data. Manifests store these hashes, so the result must never change."""
    plain = msgspec.json.decode(msgspec.json.encode(value))  # turns every key into a string
    return hashlib.sha256(msgspec.json.encode(plain, order="sorted")).hexdigest()[:16]


def derived_seed(run_seed: int, row: str | int) -> int:
    """Return the seed of the row that has this id or number."""
    return int(digest([run_seed, row])[:12], 16)


class Rows:
    """All the rows of a job, in their order. They exist once `build` has been called.

    The input is read only once, so it may be a pipe, and an edit during the run changes nothing.
    What a column means depends on the stages. Rows that have columns are therefore built twice:
    before the stages load, to refuse early what can be, and again with all that they declare.
    """

    def __init__(
        self, prompts: list[str], file: Path | None, files: list[str], each: Sequence[str] = ()
    ) -> None:
        self._folder = file.parent if file else Path()
        self._entries, self._rows = DiskDict(Entry), DiskDict(Row)
        self._count = 0
        self.has_columns = False
        self.names: dict[str, None] = {}  # of all the columns, in the order of their appearance
        self.carried: list[str] = []  # the names of the columns that no stage reads
        for entry in read_entries(prompts, file, files, each):
            self._count += 1
            self.has_columns |= bool(entry.cells)
            self.names |= dict.fromkeys(entry.written)
            try:
                self._entries[f"{self._count:012}"] = entry
            except UnicodeError:  # in an argument or a path, which the manifest could not hold
                raise InvalidRequest(f"{entry.location}: not valid UTF-8") from None

    def build(self, declared: Declared, stopped: Callable[[], object] = bool) -> None:
        """Check every entry, and make its row. Give up as soon as `stopped` returns true."""
        columns, rows, repeats = Columns(declared, self._folder), DiskDict(Row), DiskDict(int)
        for entry in self._entries.values():
            if stopped():
                return
            row = _row(entry, carried=columns.apply(entry))
            added = rows.add(row.id, row)
            if not added and not row.named:
                repeats[row.digest] = number = (repeats.get(row.digest) or 1) + 1
                row.id = f"{row.digest}-{number}"
                added = rows.add(row.id, row)
            if not added:
                raise InvalidRequest(f"{entry.location}: an earlier row has the id {row.id!r}")
        columns.check_none_is_missing()
        self._rows, self.carried = rows, [*columns.carried]

    def __iter__(self) -> Iterator[Row]:
        return self._rows.values()

    def __len__(self) -> int:
        return self._count

    def __contains__(self, id: object) -> bool:
        return id in self._rows


def read_rows(prompts: list[str], file: Path | None, file_flags: list[str]) -> Rows:
    """Return the rows for a pipeline of which nothing is known, except that it reads a prompt."""
    rows = Rows(prompts, file, file_flags)
    rows.build(Declared({"prompt": {}}))
    return rows


def _row(entry: Entry, carried: dict[str, Any]) -> Row:
    """Compute the entry's digest and id. Carried columns change no result, so they do not count."""
    # A file counts by its content, so that moving it is no change and editing it is one.
    contents = [map_files(lambda _, file: file.digest, entry.files)] if entry.files else []
    content = digest([entry.inputs, entry.params, entry.seed, *contents])
    given = f"{entry.id}/{entry.each}" if entry.id and entry.each else entry.id
    return Row(
        id=given or content,
        named=bool(given),
        inputs=entry.inputs,
        params=entry.params,
        seed=entry.seed,
        digest=content,
        files=entry.files,
        carried=carried,
        written=entry.written,
        each=entry.each,
    )
