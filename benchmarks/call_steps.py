"""The stages of calls.py. They are apart from it, so that their processes do not import torch."""

from typing import Any


def identity(value: Any) -> Any:
    return value


async def first(value: Any) -> Any:
    return value


async def caller(value: Any, callee: Any) -> Any:
    return (await callee(value=value)).value
