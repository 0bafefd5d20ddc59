"""Refuses NaN and infinity, which would otherwise become a black picture, silence or a token."""

import sys
from typing import Any

import numpy as np

from ..nested import leaves


class NonFiniteOutput(ArithmeticError):
    """A model computed NaN or infinity."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what} held NaN or infinity. The usual cause is an overflow in float16: set the "
            "stage's dtype to bfloat16 or float32. Otherwise, look for damaged weights or an "
            "extreme parameter."
        )


def require_finite(value: Any, what: str) -> None:
    """Raise `NonFiniteOutput` for a tensor or array, at any depth, that is not finite."""
    torch = sys.modules.get("torch")
    for leaf in leaves(value):
        if torch is not None and isinstance(leaf, torch.Tensor):
            if leaf.is_floating_point() and not leaf.isfinite().all():
                raise NonFiniteOutput(what)
        elif (
            isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f" and not np.isfinite(leaf).all()
        ):
            raise NonFiniteOutput(what)
