"""Verifies the rows that the first release wrote, whose digests have version 1.

Such a row has one digest of all of a stage's options, and a local model's revision covers only the
ends of its files. The hashes here must never change, or those jobs would no longer resume.
"""

import hashlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice, product
from pathlib import Path
from typing import Any

from ...stages.options.common import ModelOptions
from .digests import LIMITS, SCHEDULING, Options, Settings
from .rows import digest

_MAX_TRIES = 2**18
_ABSENT: Any = object()


def earlier_settings(
    now: Settings, in_file: Mapping[str, Options], digests: tuple[tuple[str, str], ...]
) -> tuple[Settings, list[str]]:
    """Search for the settings that have these `digests`.

    Return them, and the keys for which the search found nothing. `in_file` holds the stages'
    options before `--set` is applied.
    """
    stored, stages, found = dict(digests), {}, {}
    for name, options in now.stages.items():
        key, candidates = f"stages.{name}", islice(_candidates(options, in_file[name]), _MAX_TRIES)
        stages[name] = next((c for c in candidates if digest(c) == stored.get(key)), options)
        found[key] = digest(stages[name])
    found["--want" if now.wanted else "outputs"] = digest(sorted(now.wanted or now.outputs))
    # With `--want`, the row may also have digests of stages that this run does not need.
    keys = found if now.wanted else found | stored
    return replace(now, stages=stages), [key for key in keys if found.get(key) != stored.get(key)]


def _candidates(now: Options, in_file: Options) -> Iterator[Options]:
    """Yield the options that a stage may have had before the user changed them to resume.

    First undo each combination of the `--set` flags and of the options that change no result.
    Then also try other values for one number at a time, such as a batch size.
    """
    harmless = SCHEDULING | LIMITS | {"per_replica", "env"}
    choices: dict[str, list[Any]] = {}
    for key, value in now.items():
        choices[key] = [value]
        choices[key] += [in_file[key]] if in_file.get(key, value) != value else []
        choices[key] += [_ABSENT] if key in harmless or key not in in_file else []
    numbers = [key for key, value in now.items() if key in harmless and type(value) is int]
    for tried in (choices, *(choices | {key: [*range(4097)]} for key in numbers)):
        for chosen in product(*tried.values()):
            yield {k: v for k, v in zip(tried, chosen, strict=True) if v is not _ABSENT}


def earlier_revision(options: ModelOptions, revision: str) -> str:
    """Return what the first release would report for the model that now reports `revision`."""
    is_local = os.path.isabs(options.model)
    parts = [_fingerprint(Path(options.model)) if is_local else revision.partition("+")[0]]
    if options.lora_path and os.path.isabs(options.lora_path):
        parts.append(_fingerprint(Path(options.lora_path)))
    return "+".join(parts)


def _fingerprint(model: Path) -> str:
    """Hash each model file's name, size, and first and last megabyte."""
    hashed = hashlib.sha256()
    kinds = (".json", ".safetensors", ".bin", ".model", ".jinja")
    for path in sorted([model, *model.glob("*"), *model.glob("[!.]*/*")]):
        if (path == model or path.suffix in kinds) and path.is_file():
            size = path.stat().st_size
            hashed.update(os.fsencode(f"{path.relative_to(model)}:{size}"))
            with path.open("rb") as file:
                hashed.update(file.read(2**20))
                file.seek(max(file.tell(), size - 2**20))
                hashed.update(file.read())
    return f"local-{hashed.hexdigest()[:16]}"
