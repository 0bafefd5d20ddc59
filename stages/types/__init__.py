"""The built-in stage types, and the look-up of a type by its name.

Each type's file has its options, its request parameters and its output; `function.py` is the
shortest to read first. The type's engine is under `workers/`, and is imported only in the stage's
own process. To add a built-in type, subclass `StageOptions` in a new file here, and list it in
`_BUILT_IN`. The server and the CLI need no change, since they read only what the type declares.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...transport.errors import ConfigError, unknown
from ..callables import find
from ..options.common import StageOptions, located_code
from .diffusion import DiffusionOptions
from .embedding import EmbeddingOptions, RerankOptions
from .function import FunctionOptions
from .openai import OpenAIOptions
from .task import TaskOptions
from .text import TextOptions

ENTRY_POINTS = "omnistage.stage_types"
_BUILT_IN = (
    TextOptions,
    DiffusionOptions,
    FunctionOptions,
    TaskOptions,
    EmbeddingOptions,
    RerankOptions,
    OpenAIOptions,
)
STAGE_TYPES: dict[str, type[StageOptions]] = {str(t.__struct_config__.tag): t for t in _BUILT_IN}


def stage_type(name: str, folder: Path = Path()) -> type[StageOptions]:
    """Find a built-in type, a class named as ./file.py:Name, or a package's entry point."""
    if name in STAGE_TYPES:
        return STAGE_TYPES[name]
    if ":" in name:
        source = located_code("type", name, folder)
        return _loaded(source, lambda: find("type", source, {}))
    from importlib.metadata import entry_points  # It is slow to import, and seldom needed.

    registered = entry_points(group=ENTRY_POINTS)
    sources = {entry.value: entry for entry in registered.select(name=name)}
    if not sources:
        raise ConfigError(unknown("type", name, {*STAGE_TYPES, *registered.names}))
    if len(sources) > 1:
        raise ConfigError(f"{name!r} is registered twice: as {' and '.join(sorted(sources))}")
    ((source, entry),) = sources.items()
    kind = _loaded(source, entry.load)
    if kind.__struct_config__.tag != name:
        raise ConfigError(f"{source} must be declared with tag={name!r}")
    return kind


def _loaded(source: str, load: Callable[[], Any]) -> type[StageOptions]:
    """Load a plugin's class, and check that it is a complete stage type."""
    try:
        kind = load()
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"{source} failed to load: {type(error).__name__}: {error}") from error
    if not (isinstance(kind, type) and issubclass(kind, StageOptions)):
        raise ConfigError(f"{source} is not a subclass of StageOptions")
    for needed in ("engine", "output_type"):
        if not hasattr(kind, needed) or needed in kind.__struct_fields__:
            raise ConfigError(f"{source} lacks the class variable `{needed}`")
    return kind
