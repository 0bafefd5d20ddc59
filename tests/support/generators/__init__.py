"""Tiny random checkpoints of models that generate, with requests and the stock results for them.

`FAMILIES` is the table, and `Family` in parts.py says what a row holds.
"""

import numpy as np
import pytest

from . import omni, others, speech
from .parts import Family
from .speech import save_csm

__all__ = ["FAMILIES", "Family", "assert_output", "cases", "save_csm", "saved"]

FAMILIES: dict[str, Family] = speech.FAMILIES | others.FAMILIES | omni.FAMILIES


def cases(names=FAMILIES):
    """Return the families' names as a test's parameters, marked if they need another package."""
    return [pytest.param(n, marks=[pytest.mark.media] * FAMILIES[n].media) for n in names]


def saved(name, parent):
    """Return the folder of this family under `parent`, saving it there on first use."""
    if not (folder := parent / name).exists():
        folder.mkdir()
        FAMILIES[name].save(folder)
    return str(folder)


def assert_output(output, wanted, tolerance=1e-4):
    """Compare a task stage's output with a family's `stock` result."""
    if "text" in wanted:
        assert output.text == wanted["text"].strip() != ""
    if "audio" in wanted:
        got, peak = output.audio.samples.reshape(-1), np.abs(wanted["audio"]).max()
        assert got.shape == wanted["audio"].shape
        np.testing.assert_allclose(got, wanted["audio"], atol=tolerance * peak)
    if "images" in wanted:
        for got, picture in zip(output.images, wanted["images"], strict=True):
            np.testing.assert_allclose(np.int16(got), np.int16(picture), atol=1)
