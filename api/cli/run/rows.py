"""Reads a run's rows from the arguments, from a text file with one prompt a line, or from JSONL."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from ...stages.options.common import Seed
from ...stages.options.convert import convert
from ...transport.errors import InvalidRequest
from .input_files import InputFiles, Paths, find, from_flags, map_files, refused_at

MAX_LINE_CHARACTERS = 2**24


class _Entry(Struct):
    """A row as the user wrote it. The fields are the keys of a JSONL line."""

    id: str | int | None = None
    prompt: str | None = None
    inputs: dict[str, Any] | str | None = None
    params: dict[str, dict[str, Any]] | None = None
    seed: Seed | None = None
    files: Paths | None = None


class Row(Struct):
    """One checked request of a run."""

    id: str  # the user's, or derived from `digest`; never from the row's position in the file
    named: bool  # whether the user gave the id
    inputs: dict[str, Any]
    params: dict[str, dict[str, Any]]
    seed: int | None
    digest: str  # of the inputs, the parameters, the seed and the files' content
    files: InputFiles = {}

    @property
    def title(self) -> str:
        """The words by which a person knows the row: its prompt, or else its last file's name."""
        if "prompt" in self.inputs or not self.files:
            return str(self.inputs.get("prompt", ""))
        *_, last = self.files.values()
        return Path((last[-1] if isinstance(last, list) else last).path).stem


def digest(value: Any) -> str:
    """Hash plain data. Manifests store these hashes, so the result must never change."""
    plain = msgspec.json.decode(msgspec.json.encode(value))  # turns every key into a string
    return hashlib.sha256(msgspec.json.encode(plain, order="sorted")).hexdigest()[:16]


def derived_seed(run_seed: int, row: str | int) -> int:
    """Return the seed of the row that has this id or number."""
    return int(digest([run_seed, row])[:12], 16)


def read_rows(prompts: list[str], file: Path | None, file_flags: list[str]) -> Iterator[Row]:
    """Check and yield the rows of PROMPT arguments and `--prompts`, each with the `--file` inputs.

    With no prompt at all there is one empty row, because some models take no prompt.
    """
    shared_files, folder = from_flags(file_flags), file.parent if file else Path()
    entries = [(f"prompt {n}", _Entry(prompt=prompt)) for n, prompt in enumerate(prompts, 1)]
    if not entries and not file:
        entries = [("--file", _Entry())]
    ids, repeats = set[str](), Counter[str]()
    for location, entry in chain(entries, _read_entries(file) if file else ()):
        with refused_at(location):
            row = _build_row(entry, shared_files, folder)
        if row.id in ids and not row.named:
            repeats[row.digest] += 1
            row.id = f"{row.digest}-{repeats[row.digest] + 1}"
        if row.id in ids:
            raise InvalidRequest(f"{location}: an earlier row has the id {row.id!r}")
        ids.add(row.id)
        yield row
    if file and len(ids) == len(prompts):
        raise InvalidRequest(f"{file}: the file has no prompts")


def _build_row(entry: _Entry, shared_files: InputFiles, folder: Path) -> Row:
    """Merge the entry's inputs and files, and compute its digest and id."""
    inputs = {"prompt": entry.inputs} if isinstance(entry.inputs, str) else entry.inputs or {}
    prompt = {} if entry.prompt is None else {"prompt": entry.prompt}
    own_files = find(entry.files or {}, folder)
    for name, count in Counter(chain(inputs, prompt, shared_files, own_files)).items():
        if count > 1:
            raise ValueError(f"`{name}` is given twice")
    inputs, params, files = inputs | prompt, entry.params or {}, shared_files | own_files
    # A file counts by its content, so that moving it is no change and editing it is one.
    contents = [map_files(lambda _, file: file.digest, files)] if files else []
    try:
        content = digest([inputs, params, entry.seed, *contents])
        msgspec.json.encode(files)  # the manifest will hold their paths
    except UnicodeError:
        raise ValueError("not valid UTF-8") from None
    named = entry.id not in (None, "")
    id = str(entry.id) if named else content
    return Row(id, named, inputs, params, seed=entry.seed, digest=content, files=files)


def _read_entries(path: Path) -> Iterator[tuple[str, _Entry]]:
    """Yield each line that is not blank, with its location for error messages."""
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv", ".xlsx", ".yaml", ".yml", ".rtf", ".docx"):
        raise InvalidRequest(f"{path}: expected a text file with one prompt a line, or JSONL")
    # With any other suffix, the first line tells.
    is_jsonl = True if suffix in (".jsonl", ".ndjson", ".json") else None
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, text in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), 1):
                with refused_at(location := f"{path}, line {number}"):
                    if len(text) == MAX_LINE_CHARACTERS:
                        raise ValueError(f"over the limit of {MAX_LINE_CHARACTERS} characters")
                    if "\0" in text:
                        raise ValueError("the line has a NUL byte; save the file as UTF-8")
                    if text := text.removeprefix("\ufeff").strip():  # joined files keep their BOMs
                        is_jsonl = text.startswith('{"') if is_jsonl is None else is_jsonl
                        yield location, _parse_json(text) if is_jsonl else _Entry(prompt=text)
    except UnicodeDecodeError:
        raise InvalidRequest(f"{path}: not UTF-8 text; save the file as UTF-8") from None
    except OSError as error:
        raise InvalidRequest(f"{path}: {error.strerror}") from None


def _parse_json(text: str) -> _Entry:
    with refused_at("expected one JSON object a line"):
        data = msgspec.json.decode(text, type=dict[str, Any] | str)
        json.loads(text, object_pairs_hook=_check_keys)  # msgspec would keep a key's last value
    fields = {"prompt": data} if isinstance(data, str) else data
    # Not strict, because spreadsheets and data frames write the seed 7 as "7" or 7.0.
    return convert(fields, _Entry, InvalidRequest, strict=False)


def _check_keys(pairs: list[tuple[str, Any]]) -> None:
    if len(dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} is given twice")
