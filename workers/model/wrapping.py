"""Wraps the methods of one stock object, without changing its class for anyone else.

A wrapper is called as `wrapper(previous, *args, **kwargs)`, where `previous` is what it replaced.
"""

import functools
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

Function = Callable[..., Any]


def wrap_method(owner: Any, name: str, wrapper: Function) -> Function:
    """Wrap a method and return the previous one. The signature stays, as libraries inspect it."""
    previous: Function = getattr(owner, name)

    @functools.wraps(previous)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(previous, *args, **kwargs)

    setattr(owner, name, method)
    return previous


@contextmanager
def replaced_forwards(modules: Collection[Any], make: Callable[[Any], Function]) -> Iterator[None]:
    """Give each module the forward `make(module)` for the duration of the block."""
    own_forwards = [vars(module).get("forward") for module in modules]
    for module in modules:
        vars(module)["forward"] = make(module)
    try:
        yield
    finally:
        for module, forward in zip(modules, own_forwards, strict=True):
            del vars(module)["forward"]
            if forward is not None:
                vars(module)["forward"] = forward
