"""Gets between a module and its callers."""

import functools
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


def subclass(stock: type, **members: Any) -> type:
    """Under the same name, by which libraries look classes up."""
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__}
    return type(stock.__name__, (stock,), names | members)


def wrap_calls(module: Any, wrapper: Callable[[Function], Function]) -> None:
    """`module(...)` becomes `wrapper(what it was)(...)`. Replacing `forward` would not last:
    diffusers' offload hooks put back the one that they found."""
    if "_wrapped_call" not in vars(module):
        module._wrapped_call = module.__call__
        module.__class__ = _redirecting(module.__class__)
    module._wrapped_call = wrapper(module._wrapped_call)


@functools.cache  # one class for all blocks of a kind, which then share their compiled code
def _redirecting(stock: type) -> type:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._wrapped_call(*args, **kwargs)

    return subclass(stock, __call__=call)
