"""Reads rows as the user wrote them: as arguments, as lines of text or JSONL, or as a table."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, structs

from ....stages.options.common import Seed
from ....stages.options.convert import convert
from ....transport.errors import InvalidRequest
from ..input_files import InputFiles, Paths, find, from_flags, map_files, refused_at
from .each import Matches
from .tables import read_table

MAX_LINE_CHARACTERS = 2**24
_NOT_READ = (".xlsx", ".xls", ".ods", ".numbers", ".parquet", ".yaml", ".yml", ".rtf", ".docx")


class Entry(Struct):
    """A row before the stages have been asked about its `cells`."""

    location: str  # for error messages
    id: str = ""
    inputs: dict[str, Any] = {}
    params: dict[str, dict[str, Any]] = {}
    seed: int | None = None
    files: InputFiles = {}
    cells: dict[str, Any] = {}  # a table's row, or the keys of a JSONL line that `_Line` lacks
    header: str = ""  # the location of a table's column names
    written: dict[str, Any] = {}  # all of the above by column name, for results.csv
    each: str = ""  # the name of its `--each` file

    def check_free(self, name: str) -> None:
        if name in self.inputs or name in self.files:
            raise ValueError(f"`{name}` is given twice")


class _Line(Struct):
    """The keys of a JSONL line that mean the same for every pipeline."""

    id: str | int | None = None
    prompt: str | None = None
    inputs: dict[str, Any] | str | None = None
    params: dict[str, dict[str, Any]] | None = None
    seed: Seed | None = None
    files: Paths | None = None


def read_entries(
    prompts: list[str], file: Path | None, file_flags: list[str], each_flags: Sequence[str]
) -> Iterator[Entry]:
    """Yield each prompt with the `--file` inputs, once for each file of `--each`.

    With no prompt at all there is one empty entry, because some models take no prompt.
    """
    shared, matches = from_flags(file_flags), Matches(each_flags) if each_flags else None
    entries = [_prompt(f"prompt {n}", prompt) for n, prompt in enumerate(prompts, 1)]
    if not entries and not file:
        entries = [Entry("--each" if each_flags else "--file")]
    for entry in chain(entries, _read_file(file) if file else ()):
        entry = _with_files(entry, shared, map_files(lambda _, file: file.path, shared))
        if matches is None:
            yield entry
        for name, files, paths in matches or ():
            yield structs.replace(_with_files(entry, files, paths), each=name)


def _with_files(entry: Entry, files: InputFiles, paths: Paths) -> Entry:
    if not files:
        return entry
    with refused_at(entry.location):
        for name in files:
            entry.check_free(name)
            if name in entry.cells:
                raise ValueError(f"`{name}` is given twice")
    return structs.replace(entry, files=files | entry.files, written=entry.written | paths)


def _prompt(location: str, text: str) -> Entry:
    return Entry(location, inputs={"prompt": text}, written={"prompt": text})


def _read_file(path: Path) -> Iterator[Entry]:
    suffix = path.suffix.lower()
    if suffix in _NOT_READ:
        raise InvalidRequest(f"{path}: expected CSV, TSV, JSONL, or text with one prompt a line")
    entries = _read_lines(path)
    if suffix in (".csv", ".tsv"):
        rows = read_table(path, _lines(path))
        entries = (Entry(at, cells=row, header=header, written=row) for header, at, row in rows)
    if (first := next(entries, None)) is None:
        raise InvalidRequest(f"{path}: the file has no prompts")
    yield from chain([first], entries)


def _lines(path: Path) -> Iterator[str]:
    """Yield the file's lines, each with the line ending that it has."""
    try:
        # Bytes that are not UTF-8 become surrogates, so that the refusal can name their line.
        with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
            for number, text in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), 1):
                if problem := _why_unreadable(text):
                    raise InvalidRequest(f"{path}, line {number}: {problem}")
                yield text
    except OSError as error:
        raise InvalidRequest(f"{path}: {error.strerror}") from None


def _why_unreadable(line: str) -> str | None:
    if len(line) == MAX_LINE_CHARACTERS:
        return f"over the limit of {MAX_LINE_CHARACTERS} characters"
    try:
        line.encode()
    except UnicodeError:
        return "not UTF-8 text; save the file as UTF-8"
    return "the line has a NUL byte; save the file as UTF-8" if "\0" in line else None


def _read_lines(path: Path) -> Iterator[Entry]:
    """Yield an entry for each line of text or JSONL that is not blank."""
    # With any other suffix, the first line tells.
    is_jsonl = True if path.suffix.lower() in (".jsonl", ".ndjson", ".json") else None
    folder = path.parent
    for number, line in enumerate(_lines(path), 1):
        if text := line.removeprefix("\ufeff").strip():  # joined files keep their BOMs
            is_jsonl = text.startswith('{"') if is_jsonl is None else is_jsonl
            with refused_at(location := f"{path}, line {number}"):
                entry = _from_json(location, text, folder) if is_jsonl else _prompt(location, text)
            yield entry


def _from_json(location: str, text: str, folder: Path) -> Entry:
    with refused_at("expected one JSON object a line"):
        data = _decode_line(text)
        _check_repeated_keys(text)  # msgspec would keep a key's last value
    if isinstance(data, str):
        return _prompt(location, data)
    own = {key: value for key, value in data.items() if key in _Line.__struct_fields__}
    # Not strict, because spreadsheets and data frames write the seed 7 as "7" or 7.0.
    line = convert(own, _Line, InvalidRequest, strict=False)
    inputs = {"prompt": line.inputs} if isinstance(line.inputs, str) else line.inputs or {}
    params, files = line.params or {}, line.files or {}
    dotted = {f"{stage}.{key}": value for stage in params for key, value in params[stage].items()}
    shown = {f"inputs.{k}" if k in ("id", "seed") else k: value for k, value in inputs.items()}
    nested: dict[str, Any] = {"inputs": shown, "params": dotted, "files": files}
    entry = Entry(location, "" if line.id is None else str(line.id), {**inputs}, params, line.seed)
    for key, value in data.items():
        entry.written |= nested.get(key, {key: value})
    entry.cells = {key: value for key, value in data.items() if key not in own}
    if line.prompt is not None:
        entry.check_free("prompt")
        entry.inputs["prompt"] = line.prompt
    for name in files:
        entry.check_free(name)
    entry.files = find(files, folder)
    return entry


def _check_keys(pairs: list[tuple[str, Any]]) -> None:
    if len(dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} is given twice")


_decode_line = msgspec.json.Decoder(dict[str, Any] | str).decode
_check_repeated_keys = json.JSONDecoder(object_pairs_hook=_check_keys).decode
