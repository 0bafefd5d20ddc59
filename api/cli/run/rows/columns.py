"""Decides where each column goes: to an input, a parameter, the id, the seed, or the results."""

import re
from collections.abc import Collection
from functools import lru_cache
from pathlib import Path
from typing import Any

from ....orchestrator.config.arguments import checked_seed
from ....orchestrator.config.references import REQUEST
from ....orchestrator.config.spelling import is_misspelling
from ....stages.options.schemas import fits, schema_of
from ....transport.errors import InvalidRequest, unknown
from ..input_files import find, refused_at
from .cells import GUESS, is_file, paths_in, value_of
from .declared import Declared
from .entries import Entry

_INTEGER = schema_of(int)
_MAPPINGS = ("inputs", "params", "files")  # the keys of a JSONL line that hold other keys


def plain_name(column: str) -> str:
    """Return the name without the case and spacing that a header may have: `Negative Prompt`."""
    return re.sub(r"[\s_-]+", "_", column.strip().casefold())


class Columns:
    """Moves the cells of entries to where the stages read them. Paths start from `folder`."""

    def __init__(self, declared: Declared, folder: Path) -> None:
        self._declared, self._folder = declared, folder
        self._names = {*declared.schemas, "id", "seed"}
        if REQUEST in declared.takes_any:
            self._names.add("prompt")
        self._by_plain_name = {plain_name(name): name for name in sorted(self._names)}
        self._files = {name for name, schema in declared.schemas.items() if is_file(schema)}
        # All of a table's rows have the same columns, and most lines of JSONL do.
        self._targets = lru_cache(256)(self._find_targets)
        self._first_header = ""
        self._given: set[str] = set()  # the inputs and parameters that any entry has
        self.carried: dict[str, None] = {}  # in the order of their first appearance

    def apply(self, entry: Entry) -> dict[str, Any]:
        """Put the cells that are read into the entry, and return the others."""
        carried = self._distribute(entry) if entry.cells else {}
        self._given.update(entry.inputs, entry.files, *entry.params.values())
        return carried

    def check_none_is_missing(self) -> None:
        """Refuse a file of which no row has an input that the stages need."""
        declared = self._declared
        missing = declared.required - self._given
        if self.carried and not self._given:
            missing = declared.schemas.keys() & {"prompt"} or missing or declared.named
        if missing and self._first_header:
            unread = f", and no stage reads {str([*self.carried])[1:-1][:300]}" * bool(self.carried)
            raise InvalidRequest(
                f"{self._first_header}: no row has the input {min(missing)!r}{unread}. "
                "A table's first line names its columns"
            )

    def _distribute(self, entry: Entry) -> dict[str, Any]:
        header, carried = entry.header or entry.location, {}
        self._first_header = self._first_header or header
        with refused_at(header):
            targets = self._targets((*entry.cells,), (*entry.written,))
        for (column, cell), target in zip(entry.cells.items(), targets, strict=True):
            if target is not None:
                with refused_at(f"{entry.location}: {column}"):
                    self._put(entry, target, cell)
                continue
            carried[column], self.carried[column] = cell, None
            if isinstance(cell, dict):
                with refused_at(header):
                    _refuse_near_miss(column, _MAPPINGS)
        return carried

    def _find_targets(self, columns: tuple[str, ...], present: tuple[str, ...]) -> list[str | None]:
        """Return the declared name of each column, or None for one that is only carried."""
        absent = self._names.difference(self._by_plain_name.get(plain_name(c)) for c in present)
        targets = [self._target(column, absent) for column in columns]
        for index, target in enumerate(targets):
            if target is not None and (first := targets.index(target)) < index:
                both = f"{columns[first]!r} and {columns[index]!r}"
                raise ValueError(f"{both} both mean `{target}`; rename one")
        return targets

    def _target(self, column: str, absent: Collection[str]) -> str | None:
        if column in self._names:
            return column
        if name := self._by_plain_name.get(plain_name(column)):
            return name
        declared = self._declared
        stage, _, argument = column.partition(".")
        if argument and stage in declared.outputs:
            if argument in declared.outputs[stage]:  # from an earlier job's results.csv
                return None
            if stage in declared.takes_any:
                return column
            own = [name for name in self._names if name.startswith(f"{stage}.")]
            raise ValueError(unknown("parameter", column, own))
        if REQUEST in declared.takes_any and not re.fullmatch(r"Unnamed: \d+", column):
            return column
        _refuse_near_miss(column, absent)
        return None

    def _put(self, entry: Entry, target: str, cell: Any) -> None:
        schemas = self._declared.schemas
        if cell is None:
            return
        if isinstance(cell, str) and not cell.strip():
            # An empty cell leaves the default. Text that has none may be empty, but a prompt not.
            is_needed = target in self._declared.required and target != "prompt"
            if not (is_needed and target not in self._files and fits("", schemas[target])):
                return
        if target in ("id", "seed"):
            if getattr(entry, target) not in (None, ""):
                raise ValueError(f"`{target}` is given twice")
            if target == "id":
                entry.id = str(cell).strip()
            else:
                cell = entry.seed = checked_seed(value_of(str(cell), _INTEGER))
            if target not in schemas:
                return
        stage, _, name = target.partition(".")
        if name and stage in self._declared.outputs:
            if target in self._files:
                raise ValueError(f"a file is an input; add it to the `inputs` of stage {stage!r}")
            values, schema = entry.params.setdefault(stage, {}), schemas.get(target, GUESS)
            if name in values:
                raise ValueError(f"`{target}` is given twice")
        else:
            values, name, schema = entry.inputs, target, schemas.get(target, {})
            entry.check_free(name)
        if target in self._files:
            entry.files |= find({name: paths_in(cell)}, self._folder)
        else:
            values[name] = value_of(cell, schema) if isinstance(cell, str) else cell


def _refuse_near_miss(column: str, names: Collection[str]) -> None:
    for name in sorted(names):
        if _is_like_seed(column) if name == "seed" else is_misspelling(column, name):
            raise ValueError(
                f"no stage reads {column!r}; did you mean {name!r}? To carry it to the results, "
                "give it a less similar name"
            )


def _is_like_seed(column: str) -> bool:
    """Whether a column's name looks like a misspelling of `seed`.

    This test is looser than `is_misspelling`, because a lost seed would go unnoticed."""
    word = plain_name(column)
    is_close = is_misspelling(word, "seed") or bool(re.fullmatch(r"s.?ed|se.?d", word))
    return is_close and word not in ("speed", "send", "shed", "sled", "sued")
