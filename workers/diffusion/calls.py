"""Wraps the calls to a stock module or object, without changing its class for anyone else."""

import functools
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


def subclass(stock: type, **members: Any) -> type:
    """Return a subclass with these members. It keeps the name, by which libraries look it up."""
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__}
    return type(stock.__name__, (stock,), names | members)


def wrap_calls(module: Any, wrapper: Callable[[Function], Function]) -> None:
    """Make `module(...)` call `wrapper(previous)(...)`, where `previous` is what it did before.

    Replacing `forward` would not last: diffusers' offload hooks put back the one they found."""
    if "_wrapped_call" not in vars(module):
        module._wrapped_call = module.__call__
        module.__class__ = _redirecting(module.__class__)
    module._wrapped_call = wrapper(module._wrapped_call)


@functools.cache  # Blocks of one kind must get one class, so that they share their compiled code.
def _redirecting(stock: type) -> type:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._wrapped_call(*args, **kwargs)

    return subclass(stock, __call__=call)
