"""Finds the user's code that a config names, and reads what it takes."""

import importlib
import importlib.util
import inspect
import sys
import threading
import zlib
from collections.abc import Callable
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from ..transport.errors import ConfigError, unknown
from ..transport.messages import Signature

_files: dict[str, Path] = {}  # by the name of the module that each became
_own_process = False


class _Imported(threading.local):
    """By the stage on this thread."""

    def __init__(self) -> None:
        self.modules: dict[str, Any] = {}


_imported = _Imported()


def find(option: str, call: str, modules: dict[str, Any] | None = None) -> Any:
    """`modules` holds those that were imported, by default the stage's: a file runs only once."""
    modules = _imported.modules if modules is None else modules
    source, _, name = call.rpartition(":")
    if source not in modules:
        is_file = source.endswith(".py")
        modules[source] = _import_file(Path(source)) if is_file else importlib.import_module(source)
    found = modules[source]
    for part in name.split("."):
        if not hasattr(found, part):
            public = (name for name in dir(found) if not name.startswith("_"))
            raise ConfigError(f"{option}: {source}: {unknown('name', part, public)}")
        found = getattr(found, part)
    return found


def find_hook(option: str, call: str, modules: dict[str, Any] | None = None) -> Any:
    """A plain function of one value."""
    hook = find(option, call, modules)
    if not callable(hook) or inspect.iscoroutinefunction(hook):
        raise ConfigError(f"{option}: {call} is not a plain function")
    return hook


def name_of(kind: type) -> str:
    """What `find` takes to get this class in another process."""
    return f"{_files.get(kind.__module__, kind.__module__)}:{kind.__qualname__}"


def own_the_process() -> None:
    """From now on, a file's neighbours come before installed modules, as a script's do."""
    global _own_process
    _own_process = True


def _import_file(path: Path) -> Any:
    folder = str(path.parent)
    if _own_process and sys.path[:1] != [folder]:
        sys.path.insert(0, folder)
    elif folder not in sys.path:  # in the caller's process, the folder must shadow nothing
        sys.path.append(folder)
    other = PathFinder.find_spec(path.stem)
    taken = path.stem in sys.modules or (other is not None and other.origin != str(path))
    name = f"stage_{path.stem}_{zlib.crc32(bytes(path)):x}" if taken else path.stem
    _files[name] = path
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def signature_of(function: Callable[..., Any]) -> Signature:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # some built-ins do not say
        return Signature(frozenset(), takes_any=True)
    for p in parameters:
        if p.kind is p.POSITIONAL_ONLY and p.default is p.empty:
            raise ConfigError(f"call: {p.name!r} is positional-only, and stages pass keywords")
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    return Signature(
        frozenset(p.name for p in named),
        required=frozenset(p.name for p in named if p.default is p.empty),
        takes_any=any(p.kind is p.VAR_KEYWORD for p in parameters),
    )
