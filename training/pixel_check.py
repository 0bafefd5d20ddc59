"""Reads a picture's sky and terrain from its pixels, with no learned model."""

from functools import cache

import numpy as np
from PIL import Image

from .landscapes import KINDS, SIZE, Field, draw

BANDS = 8
DRAWINGS = 24
FAR_ENOUGH = 1.5  # times the farthest that a drawing lies from its own kind's mean


def _bands(image: Image.Image) -> Field:
    """Return the median colour of each horizontal band. A median ignores the sun."""
    pixels = np.asarray(image.convert("RGB").resize((SIZE, SIZE)), np.float32)
    return np.asarray(np.median(pixels.reshape(BANDS, -1, 3), axis=1)).ravel()


def _edges(image: Image.Image) -> float:
    """Return how much the ground's colour changes from pixel to pixel."""
    ground = np.asarray(image.convert("RGB"), np.float32)[SIZE // 3 :]
    return float(np.hypot(*(np.diff(ground, axis=axis).std() for axis in (0, 1))))


@cache
def _references() -> tuple[Field, float, Field]:
    """Return each kind's mean bands, the farthest that counts as near, and each kind's edges."""
    # Seeds that training never drew.
    drawn = [[draw(*kind, 10**6 + seed) for seed in range(DRAWINGS)] for kind in KINDS]
    bands = np.array([[_bands(image) for image in images] for images in drawn])
    means = bands.mean(axis=1)
    reach = FAR_ENOUGH * float(np.linalg.norm(bands - means[:, None], axis=-1).max())
    return means, reach, np.array([np.mean([_edges(image) for image in each]) for each in drawn])


def read(image: Image.Image) -> tuple[str, str] | None:
    """Return the nearest (sky, terrain), or None if the picture is like no landscape."""
    means, reach, _ = _references()
    distances = np.linalg.norm(means - _bands(image), axis=-1)
    return KINDS[int(distances.argmin())] if distances.min() <= reach else None


def detail(image: Image.Image, kind: tuple[str, str]) -> float:
    """Return the edge strength as a share of the drawings'. A blur scores low."""
    return _edges(image) / float(_references()[2][KINDS.index(kind)])
