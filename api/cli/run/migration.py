"""Verifies the rows that the first release wrote, whose digests have version 1.

Such a row has one digest of all of a stage's options, and a local model's revision covers only
the ends of its files. Nothing here may change, or those jobs would no longer resume.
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

_MAX_CANDIDATES = 2**18
_ABSENT: Any = object()


def earlier_settings(
    stored: Mapping[str, str], now: Settings, in_file: Mapping[str, Options]
) -> tuple[Settings, list[str]]:
    """The settings that have the `stored` digests, and the keys for which none were found.

    `in_file` holds the stages' options before `--set` changed them.
    """
    stages, unknown = {}, []
    for name, options in now.stages.items():
        found = _earlier_options(stored.get(key := f"stages.{name}"), options, in_file[name])
        stages[name] = found or options
        unknown += [key] * (found is None)
    if now.wanted:
        unknown += ["--want"] * (stored.get("--want") != digest(sorted(now.wanted)))
    else:
        unknown += ["--want"] * ("--want" in stored)
        unknown += ["outputs"] * (stored.get("outputs") != digest(sorted(now.outputs)))
        names = {key.removeprefix("stages.") for key in stored if key.startswith("stages.")}
        unknown += [f"stages.{name}" for name in sorted(names - now.stages.keys())]
    return replace(now, stages=stages), unknown


def _earlier_options(stored: str | None, now: Options, in_file: Options) -> Options | None:
    candidates = islice(_candidates(now, in_file), _MAX_CANDIDATES)
    return next((options for options in candidates if digest(options) == stored), None)


def _candidates(now: Options, in_file: Options) -> Iterator[Options]:
    """Undoes each combination of the `--set` flags and the options that a rescue may have added.
    Then it also tries other values for one number at a time, such as a batch size."""
    rescuing = SCHEDULING | LIMITS | {"per_replica", "env"}
    choices: dict[str, list[Any]] = {}
    for key, value in now.items():
        choices[key] = [value]
        choices[key] += [in_file[key]] if in_file.get(key, value) != value else []
        choices[key] += [_ABSENT] if key in rescuing or key not in in_file else []
    numbers = [key for key, value in now.items() if key in rescuing and type(value) is int]
    for tried in (choices, *(choices | {key: [*range(4097)]} for key in numbers)):
        for chosen in product(*tried.values()):
            yield {k: v for k, v in zip(tried, chosen, strict=True) if v is not _ABSENT}


def earlier_revision(options: ModelOptions, revision: str) -> str:
    """What the first release would report for the model that now reports `revision`."""
    is_local = os.path.isabs(options.model)
    parts = [_fingerprint(Path(options.model)) if is_local else revision.partition("+")[0]]
    if options.lora_path and os.path.isabs(options.lora_path):
        parts.append(_fingerprint(Path(options.lora_path)))
    return "+".join(parts)


def _fingerprint(model: Path) -> str:
    """A hash of each model file's name, size, and first and last megabyte."""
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
