"""Refuses NaN and infinity, which would otherwise become a black picture, silence or a token."""

import sys
from typing import Any

import numpy as np


class NonFiniteOutput(ArithmeticError):
    """A model computed NaN or infinity."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what} held NaN or infinity. The usual cause is an overflow in float16: set the "
            "stage's dtype to bfloat16 or float32. Otherwise, look for damaged weights or an "
            "extreme parameter."
        )


def require_finite(value: Any, what: str) -> None:
    """Raises `NonFiniteOutput` for a tensor or array, at any depth, that is not finite."""
    torch = sys.modules.get("torch")
    if isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            require_finite(part, what)
    elif torch is not None and isinstance(value, torch.Tensor):
        if value.is_floating_point() and not value.isfinite().all():
            raise NonFiniteOutput(what)
    elif isinstance(value, np.ndarray) and value.dtype.kind == "f" and not np.isfinite(value).all():
        raise NonFiniteOutput(what)
