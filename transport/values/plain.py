"""Converts the single values of an output for JSON or for a file.

The HTTP API and `omnistage run` both use this, so that they write a value in the same way.
"""

import math
from pathlib import PurePath
from typing import Any

from PIL import Image

from .audio import is_tensor
from .media import as_png_holds


def plain_leaf(value: Any) -> Any:
    """Return `value` in a form that JSON, PNG or numpy's file format can hold.

    NaN and infinity become `{"$float": "nan"}`, because a JSON encoder would write null. A tensor
    becomes an array, and so does a picture whose values PNG would lose. A path becomes text. Any
    other value is returned as it is.
    """
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if isinstance(value, Image.Image):
        return as_png_holds(value)
    if is_tensor(value):  # numpy has no bfloat16
        return (value.float() if "bfloat" in str(value.dtype) else value).numpy()
    return bytes(value).decode(errors="replace") if isinstance(value, PurePath) else value
