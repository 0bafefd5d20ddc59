"""Wraps what `wrap_method` cannot reach: a module's `__call__`, and a pipeline's global functions.

As there, a wrapper is called as `wrapper(previous, *args, **kwargs)`.
"""

import functools
import inspect
from collections.abc import Iterable
from typing import Any

from ..model.wrapping import Function


def subclass(stock: type, **members: Any) -> type:
    """Return a subclass with these members. It keeps the name, by which libraries look it up."""
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__}
    return type(stock.__name__, (stock,), names | members)


def wrap_global(objects: Iterable[Any], name: str, wrapper: Function) -> None:
    """Wrap the function `name`, once, in the modules that define these pipelines and blocks."""
    for kind in {parent for each in objects for parent in type(each).__mro__}:
        for method in filter(None, map(vars(kind).get, ("__call__", "progress_bar"))):
            names = getattr(inspect.unwrap(method), "__globals__", {})
            if callable(stock := names.get(name)) and getattr(stock, "func", None) is not wrapper:
                names[name] = functools.partial(wrapper, stock)


def wrap_calls(module: Any, wrapper: Function) -> Function:
    """Wrap `module(...)`, and return what that called before.

    Wrapping `forward` would not last: diffusers' offload hooks put back the one they found."""
    previous: Function = vars(module).get("_wrapped_call", module.__call__)
    if "_wrapped_call" not in vars(module):
        module.__class__ = _redirecting(module.__class__)
    module._wrapped_call = functools.partial(wrapper, previous)
    return previous


@functools.cache  # Blocks of one kind must get one class, so that they share their compiled code.
def _redirecting(stock: type) -> type:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._wrapped_call(*args, **kwargs)

    return subclass(stock, __call__=call)
