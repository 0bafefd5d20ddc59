"""Carries functions, classes and objects from a config in Python to the processes that run them.

The config keeps a `source:name` in each one's place, as for code in a file. Its pickle travels only
in `Load`, from an orchestrator to a process that it has started."""

import hashlib
import re
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import cloudpickle

from ..transport.errors import ConfigError
from ..transport.values.copying import parts_of

SOURCE = re.compile(r"<python-[0-9a-f]{32}>")
_made: WeakValueDictionary[str, "Pickle"] = WeakValueDictionary()  # By source.
_stage = threading.local()  # Has the `pickles` of this thread's stage, by source.


@dataclass(frozen=True)
class Pickle:
    """One pickled object. It can be sent for as long as a config holds on to this."""

    source: str
    data: bytes


def pickled(value: Any) -> tuple[str, Pickle]:
    """Return the `source:name` that stands for a callable, and its pickle."""
    name = re.sub(r"\W", "", getattr(value, "__name__", type(value).__name__)) or "function"
    try:
        data = cloudpickle.dumps(value)
    except Exception as error:
        raise ConfigError(
            f"{name} cannot be pickled, so it cannot go to its process: {error}. Make what it "
            "holds in the `__init__` of a class, and give that class"
        ) from error
    source = f"<python-{hashlib.sha256(data).hexdigest()[:32]}>"
    return f"{source}:{name}", _made.setdefault(source, Pickle(source, data))


def pickles_in(options: Any) -> dict[str, bytes]:
    """Return the pickles that a stage's options name, at any depth."""
    return {each.source: each.data for each in _named(options)} if _made else {}


def _named(value: Any) -> Iterator[Pickle]:
    if isinstance(value, str) and (found := _made.get(value.partition(":")[0])):
        yield found
    parts = parts_of(value) or ()
    for part in parts.values() if isinstance(parts, dict) else parts:
        yield from _named(part)


def adopt(pickles: Mapping[str, bytes]) -> None:
    """Keep the pickles that have come for this thread's stage."""
    _stage.pickles = dict(pickles)


def data_of(source: str) -> bytes:
    try:
        data: bytes = _stage.pickles[source]
    except (AttributeError, KeyError):
        raise ConfigError(f"{source} stands for an object of another Python process") from None
    return data


def unpickled(source: str) -> Any:
    return cloudpickle.loads(data_of(source))
