"""Reads a run's prompts: arguments, a text file with one a line, or JSONL rows."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import msgspec
from msgspec import Struct

from ...stages.options.common import Seed
from ...stages.options.convert import convert
from ...transport.errors import InvalidRequest
from .input_files import Paths, Pictures, each, find

MAX_LINE_CHARACTERS = 2**24


class _Line(Struct):
    id: str | int | None = None
    prompt: str | None = None
    inputs: dict[str, Any] | str | None = None
    params: dict[str, dict[str, Any]] | None = None
    seed: Seed | None = None
    files: Paths | None = None


class Row(Struct):
    """`id` is the user's or comes from the content, never from the row's place in the file."""

    id: str
    named: bool
    inputs: dict[str, Any]
    params: dict[str, dict[str, Any]]
    seed: int | None
    digest: str
    pictures: Pictures = {}


def digest(value: Any) -> str:
    """Stored in manifests: it must give the same answer in every release."""
    plain = msgspec.json.decode(msgspec.json.encode(value))  # every key is a string now
    return hashlib.sha256(msgspec.json.encode(plain, order="sorted")).hexdigest()[:16]


def derived_seed(run_seed: int, row: str | int) -> int:
    """For one of a run's rows, by its id or its number."""
    return int(digest([run_seed, row])[:12], 16)


def title(inputs: Mapping[str, Any], files: Paths) -> str:
    """What a person knows a row by: its prompt, or else its last file's name."""
    last = [*files.values()][-1] if files else ""
    return str(inputs.get("prompt", Path(last if isinstance(last, str) else last[-1]).stem))


def check_distinct(inputs: Mapping[str, Any], pictures: Pictures, place: str) -> None:
    if twice := inputs.keys() & pictures.keys():
        raise InvalidRequest(f"{place}: `{min(twice)}` is given twice")


class Prompts:
    """All are checked before any runs. They wait in `spool`, not in memory, so an edit to the
    file during the run changes nothing either."""

    def __init__(
        self,
        arguments: list[str],
        file: Path | None,
        spool: IO[bytes],
        pictures: Pictures | None = None,
    ) -> None:
        self._spool = spool
        self._common = pictures or {}
        self._folder = file.parent if file else Path()
        self._ids: set[str] = set()
        self._repeats: Counter[str] = Counter()
        for number, prompt in enumerate(arguments, 1):
            self._add(_Line(prompt=prompt), f"prompt {number}")
        if file is not None:
            for line, place in _read(file):
                self._add(line, place)
            if len(self) == len(arguments):
                raise InvalidRequest(f"{file}: it has no prompts")
        if not self._ids:
            self._add(_Line(), "--file")  # some models take no prompt

    def _add(self, line: _Line, place: str) -> None:
        inputs = {"prompt": line.inputs} if isinstance(line.inputs, str) else line.inputs or {}
        if line.prompt is not None:
            if "prompt" in inputs:
                raise InvalidRequest(f"{place}: `prompt` is given twice")
            inputs["prompt"] = line.prompt
        params = line.params or {}
        own = find(line.files or {}, self._folder, place)
        check_distinct(self._common, own, place)
        check_distinct(inputs, pictures := self._common | own, place)
        # A file counts by its content, so that moving it is no change and editing it is one.
        contents = [each(pictures, lambda picture: picture.digest)] if pictures else []
        try:
            content = digest([inputs, params, line.seed, *contents])
            msgspec.json.encode(pictures)  # the manifest will hold their paths
        except UnicodeError:
            raise InvalidRequest(f"{place}: not valid UTF-8") from None
        if named := line.id not in (None, ""):
            id = str(line.id)
        elif content in self._ids:
            self._repeats[content] += 1
            id = f"{content}-{self._repeats[content] + 1}"
        else:
            id = content
        if id in self._ids:
            raise InvalidRequest(f"{place}: an earlier row has the id {id!r}")
        self._ids.add(id)
        row = Row(id, named, inputs, params, line.seed, content, pictures)
        self._spool.write(msgspec.json.encode(row) + b"\n")

    def __len__(self) -> int:
        return len(self._ids)

    def __contains__(self, id: object) -> bool:
        return id in self._ids

    def __iter__(self) -> Iterator[Row]:
        self._spool.seek(0)
        return (msgspec.json.decode(line, type=Row) for line in self._spool)


def _read(path: Path) -> Iterator[tuple[_Line, str]]:
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv", ".xlsx", ".yaml", ".yml", ".rtf", ".docx"):
        raise InvalidRequest(f"{path}: expected a text file with a prompt a line, or JSONL")
    rows: bool | None = (
        suffix in (".jsonl", ".ndjson", ".json") or None
    )  # None: the first line will tell
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, text in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), 1):
                place = f"{path}, line {number}"
                if len(text) == MAX_LINE_CHARACTERS:
                    raise InvalidRequest(f"{place}: over {MAX_LINE_CHARACTERS} characters")
                if "\0" in text:
                    raise InvalidRequest(f"{place}: it has a NUL byte; save the file as UTF-8")
                if text := text.removeprefix("\ufeff").strip():  # joined files keep their BOMs
                    rows = text.startswith('{"') if rows is None else rows
                    yield _row(text, place) if rows else _Line(prompt=text), place
    except UnicodeDecodeError:
        raise InvalidRequest(f"{path}: not UTF-8 text; save the file as UTF-8") from None
    except OSError as error:
        raise InvalidRequest(f"{path}: {error.strerror}") from None


def _row(text: str, place: str) -> _Line:
    try:
        data = msgspec.json.decode(text, type=dict[str, Any] | str)
        json.loads(text, object_pairs_hook=_check_keys)  # msgspec would keep a key's last value
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{place}: expected one JSON object a line: {error}") from None
    try:
        # Not strict, since spreadsheets and data frames write the seed 7 as "7" or 7.0.
        fields = {"prompt": data} if isinstance(data, str) else data
        return convert(fields, _Line, InvalidRequest, strict=False)
    except InvalidRequest as error:
        raise InvalidRequest(f"{place}: {error}") from None


def _check_keys(pairs: list[tuple[str, Any]]) -> None:
    if len(dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} is given twice")
