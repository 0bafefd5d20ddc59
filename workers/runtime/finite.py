"""Refuses NaN and infinity, which would otherwise become a black picture, silence or a token."""

from typing import Any

import numpy as np

from ...transport.values.audio import is_tensor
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
    if not all(map(_is_finite, leaves(value))):
        raise NonFiniteOutput(what)


def _is_finite(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind != "f" or bool(np.isfinite(leaf).all())
    return not (is_tensor(leaf) and leaf.is_floating_point()) or bool(leaf.isfinite().all())
