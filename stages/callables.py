"""Finds the user's code that a config names, and reads which arguments it takes."""

import importlib
import importlib.util
import inspect
import sys
import threading
import zlib
from collections.abc import Callable
from importlib.machinery import PathFinder
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..transport.errors import ConfigError, unknown
from ..transport.messages import Signature
from .pickles import SOURCE, unpickled

# An option that names code. A callable has become such a name by the time that it is checked.
if TYPE_CHECKING:
    Code = str | Callable[..., Any]
else:
    Code = str

_files: dict[str, Path] = {}  # The imported files, by the name of the module that each became.
_own_process = False
# The modules that each thread's stage has imported. Inline stages share a process, not modules.
_imported = threading.local()


def find(option: str, call: Code, modules: dict[str, Any] | None = None) -> Any:
    """Return the object that `call` names as `package.module:name`, `file.py:name` or a pickle.

    `option` is the config key, for error messages. `modules` caches the imports so that a file
    runs only once, and defaults to the cache of this thread's stage."""
    modules = vars(_imported) if modules is None else modules
    source, _, name = str(call).rpartition(":")
    if SOURCE.fullmatch(source):
        if source not in modules:
            modules[source] = unpickled(source)
        return modules[source]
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


def find_hook(option: str, call: Code) -> Any:
    """Like `find`, for an option that must name a function that is not async."""
    hook = find(option, call)
    if not callable(hook) or inspect.iscoroutinefunction(hook):
        raise ConfigError(f"{option}: {shown(call)} is not a plain function")
    return hook


def shown(call: Code) -> str:
    """Return a `source:name` as a message shows it: a pickled object goes by its name alone."""
    source, _, name = str(call).rpartition(":")
    return name if SOURCE.fullmatch(source) else str(call)


def name_of(kind: type) -> str:
    """Return the name by which `find` gets this class in another process."""
    return f"{_files.get(kind.__module__, kind.__module__)}:{kind.__qualname__}"


def own_the_process() -> None:
    """Note that this process is a stage's, so a file's folder may shadow installed modules."""
    global _own_process
    _own_process = True


def _import_file(path: Path) -> Any:
    """Run a file as a module that can import its neighbours, under a name that is not taken."""
    folder = str(path.parent)
    if _own_process and sys.path[:1] != [folder]:
        sys.path.insert(0, folder)
    elif folder not in sys.path:  # In the caller's process, the folder must shadow nothing.
        sys.path.append(folder)
    other = PathFinder.find_spec(path.stem)
    taken = path.stem in sys.modules or (other is not None and other.origin != str(path))
    name = f"stage_{path.stem}_{zlib.crc32(bytes(path)):x}" if taken else path.stem
    _files[name] = path
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # Python's cached bytecode misses an edit of the same size within the same second.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def signature_of(function: Callable[..., Any]) -> Signature:
    """Return the keyword arguments that a function takes."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Some built-in functions have no signature.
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
