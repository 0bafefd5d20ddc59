"""The storyboard's contact sheet."""

import numpy as np
import pytest
from PIL import Image

from omnistage.stage_configs.storyboard import MARGIN, contact_sheet


def sheet(title):
    return np.asarray(contact_sheet([Image.new("RGB", (64, 64), "white")], [title]))


def test_letters_beyond_ascii_are_drawn():
    drawn = {sheet(f"Night {letter}").tobytes() for letter in "ñßЖλ“\ue000"}  # no font has the last
    assert len(drawn) == 6


@pytest.mark.parametrize("title", ["ЖШЩ " * 40, "W" * 200, "a little light " * 9])
def test_a_title_stays_under_its_picture(title):
    drawn = sheet(title)
    assert drawn.min() < 64 and drawn[:, 1 - MARGIN :].min() == drawn[-2:].min() == 255
