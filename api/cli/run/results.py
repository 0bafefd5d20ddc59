"""Writes results.csv: the job's rows in their order, each with what the manifest says of it."""

import csv
import io
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from ...orchestrator.saving import written_atomically
from ...transport.messages import StageStats
from .disk import DiskDict
from .manifest import Manifest, Record
from .rows import Rows
from .rows.columns import plain_name

# The parts of a stage's entry that say how it ran, and not what it made.
_DETAILS = {
    *StageStats.__struct_fields__,
    *("model", "revision", "weight_version", "params", "seed", "seeds", "prompt"),
    *("token_ids", "usage", "tokens", "reasoning_tokens", "fps", "sample_rate"),
}
_FILE_LISTS = ("images", "video", "audio")
_FORMULA = re.compile(r"[\t\r]|\s*[=+@-]")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]*[.,]?[0-9]+([eE][+-]?[0-9]+)?")


def write_results(manifest: Manifest, rows: Rows, stages: Iterable[str]) -> None:
    """Replace results.csv. Its columns are the rows' own, and then the outputs of `stages`."""
    outcomes = DiskDict(dict[str, Any])
    outputs: dict[str, dict[str, None]] = {stage: {} for stage in stages}
    for _, record in manifest.lines():
        cells = _summary(record)
        for stage, entry in record.stages.items():
            for field, value in _outputs(entry):
                cells[name := f"{stage}.{field}"] = value
                outputs.setdefault(stage, {})[name] = None
        outcomes[record.id] = cells

    # A row's own id and seed columns show the values that were used.
    used = {name: plain for name in rows.names if (plain := plain_name(name)) in ("id", "seed")}
    added = [name for name in ("id", "seed") if name not in used.values()]
    added += ["status", *(name for own in outputs.values() for name in own)]
    added += ["error", "warnings", "seconds"]
    header = [*rows.names, *(_unused(name, rows.names) for name in added)]
    # The BOM makes Excel read UTF-8. Quotes mark a cell as text, and keep a semicolon inside it.
    with written_atomically(manifest.results) as file:
        text = io.TextIOWrapper(file, encoding="utf-8-sig", newline="")
        writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_cell, header))
        for row in rows:
            cells = outcomes.get(row.id) or {"id": row.id, "seed": row.seed, "status": "not run"}
            own = row.written | {name: cells[key] for name, key in used.items()}
            writer.writerow(map(_cell, [*map(own.get, rows.names), *map(cells.get, added)]))
        text.flush()
        os.fsync(file.fileno())


def _summary(record: Record) -> dict[str, Any]:
    return {
        "id": record.id,
        "seed": record.seed,
        "status": "failed" if record.error else "finished",
        "error": record.error and record.error["message"],
        "warnings": "\n".join(record.warnings),
        "seconds": record.seconds,
    }


def _outputs(entry: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield what a stage made, by field. With `each`, a field has a list of the items' values."""
    if isinstance(entry.get("items"), list) and all(isinstance(i, dict) for i in entry["items"]):
        items = [dict(_outputs(item)) for item in entry["items"]]
        fields = dict.fromkeys(field for item in items for field in item)
        yield from ((field, [item.get(field) for item in items]) for field in fields)
        return
    for field, value in entry.items():
        if field not in _DETAILS and (
            field in ("text", "value") or value not in (None, "", [], {})
        ):
            is_one_file = field in _FILE_LISTS and isinstance(value, list) and len(value) == 1
            yield field, value[0] if is_one_file else value


def _unused(name: str, taken: Iterable[str]) -> str:
    return _unused(f"result.{name}", taken) if name in taken else name


def _cell(value: Any) -> Any:
    """Return a value as a cell holds it. An apostrophe keeps text from being run as a formula."""
    if isinstance(value, list | dict):
        return msgspec.json.encode(value).decode()
    if not isinstance(value, str):
        return value
    text = value.replace("\0", "\ufffd")  # pandas would end the cell at a NUL
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text
