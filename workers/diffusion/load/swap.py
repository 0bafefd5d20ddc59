"""Builds another pipeline class around the components that are loaded."""

from typing import Any

from diffusers import DiffusionPipeline

from ....transport.errors import InvalidRequest
from .components import find_class


def rebuilt(pipe: Any, name: str) -> Any:
    """diffusers' own `from_pipe` would cast the shared weights, and drops subclassed components."""
    kind = find_class("pipeline_class", name, {}, DiffusionPipeline)
    if not any("__call__" in vars(each) for each in kind.__mro__):
        raise InvalidRequest(f"{kind.__name__} has no __call__")
    needed, settings = kind._get_signature_keys(kind)
    loaded = pipe.components
    if missing := [n for n in needed if n not in loaded and n not in kind._optional_components]:
        raise InvalidRequest(
            f"{kind.__name__} needs {', '.join(missing)}, and the stage has {', '.join(loaded)}"
        )
    own = {name: pipe.config[name] for name in settings if name in pipe.config}
    return kind(**{name: loaded.get(name) for name in needed}, **own)
