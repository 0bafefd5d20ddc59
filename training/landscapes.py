"""Draws the seeded landscapes that the embedded painter learns from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Field = NDArray[Any]
Colour = tuple[float, float, float]

SIZE = 64
CANVAS = 2 * SIZE  # drawn large and reduced, for smooth edges
X = np.linspace(0, 1, CANVAS, dtype=np.float32)
Y = X[:, None]


@dataclass(frozen=True)
class Sky:
    """The colours of one time of day, and the range of heights of its sun or moon."""

    zenith: Colour
    middle: Colour
    horizon: Colour
    disc: Colour
    disc_height: tuple[float, float]
    light: Colour  # multiplies the ground's own colour


SKY = {
    "dawn": Sky(
        (112, 136, 205), (232, 176, 198), (255, 228, 176), (255, 250, 226), (0.33, 0.46),
        (0.92, 0.84, 0.92),
    ),
    "noon": Sky(
        (36, 108, 220), (108, 176, 245), (206, 232, 250), (255, 253, 232), (0.10, 0.22),
        (1.05, 1.05, 1.0),
    ),
    "sunset": Sky(
        (66, 34, 106), (226, 82, 84), (255, 178, 58), (255, 238, 160), (0.32, 0.46),
        (0.86, 0.58, 0.54),
    ),
    "night": Sky(
        (6, 8, 30), (16, 27, 68), (48, 70, 122), (236, 240, 250), (0.10, 0.28),
        (0.34, 0.40, 0.56),
    ),
}  # fmt: skip


class Scene:
    """A canvas with its sky painted, and the light that the ground is painted in."""

    def __init__(self, sky: str, rng: np.random.Generator) -> None:
        self.rng = rng
        self.sky = SKY[sky]
        self.sun_x = rng.uniform(0.15, 0.85)
        stops = np.array([self.sky.zenith, self.sky.middle, self.sky.horizon])
        stops = stops * rng.uniform(0.93, 1.07, (3, 3))
        self.haze = stops[2]
        heights = [0, rng.uniform(0.26, 0.36), 0.58]
        column = np.stack([np.interp(X, heights, channel) for channel in stops.T], axis=-1)
        self.pixels = np.repeat(column[:, None], CANVAS, axis=1).astype(np.float32)
        distance = np.hypot(X - self.sun_x, Y - rng.uniform(*self.sky.disc_height))
        self.paint(np.exp(-distance / 0.11) * (0.45 if sky == "night" else 0.8), self.sky.disc)
        self.paint(distance < rng.uniform(0.055, 0.08), self.sky.disc)
        for _ in range(rng.integers(0, 3)):
            x, y, width = rng.uniform(0, 1), rng.uniform(0.08, 0.36), rng.uniform(0.14, 0.26)
            cloud = np.exp(-(((X - x) / width) ** 2) - ((Y - y) / (width * 0.15)) ** 2)
            self.paint(0.75 * cloud, (255, 255, 255) if sky == "noon" else self.haze)

    def paint(self, cover: Field, colour: Colour | Field) -> None:
        """Blend a colour into the canvas. `cover` is its opacity at each pixel."""
        self.pixels += cover[..., None] * (np.asarray(colour, np.float32) - self.pixels)

    def lit(self, colour: Colour, distance: float) -> Field:
        """Return a ground colour under this sky, fading into the haze with distance."""
        own = np.multiply(colour, self.sky.light)
        return np.asarray(own + distance * (self.haze - own))


def sea(scene: Scene) -> None:
    rng = scene.rng
    level = rng.uniform(0.53, 0.62)
    if rng.random() < 0.6:
        island = level - rng.uniform(0.05, 0.1) * (1 - ((X - rng.random()) / 0.22) ** 2)
        scene.paint((island < Y) & (level + 0.01 > Y), scene.lit((50, 76, 96), 0.25))
    depth = np.clip((Y - level) / (1 - level), 0, 1) + 0 * X
    water = depth > 0
    scene.paint(water, scene.lit((24, 128, 190), 0.22))
    scene.paint(depth**0.8, scene.lit((6, 66, 140), 0))
    swell = np.sin(26 * depth**0.75 + 0.9 * np.sin(7 * X + rng.uniform(0, 7)))
    scene.paint(water * 0.13 * (swell > 0.4), scene.haze)
    path = np.exp(-(((X - scene.sun_x) / (0.05 + 0.09 * depth)) ** 2))
    scene.paint(water * path * (0.55 + 0.3 * swell) * (1 - 0.6 * depth), scene.sky.disc)


def desert(scene: Scene) -> None:
    rng = scene.rng
    for level, distance in ((0.57, 0.4), (0.69, 0.15), (0.84, 0.0)):
        phase = rng.uniform(4, 8) * X + rng.uniform(0, 7)
        crest = level + rng.uniform(0.03, 0.055) * np.sin(phase + 0.5 * np.sin(phase))
        dune = crest < Y
        scene.paint(dune, scene.lit((244, 188, 104), distance))
        lee = np.clip(2.5 * np.cos(phase - 7 * (Y - crest)) * np.sign(0.5 - scene.sun_x), 0, 1)
        shade = np.clip(0.6 * lee + 1.6 * (Y - crest), 0, 1)
        scene.paint(dune * shade, scene.lit((188, 108, 56), distance))


def forest(scene: Scene) -> None:
    rng = scene.rng
    rows = ((0.60, 0.10, 11, 0.42), (0.76, 0.18, 7, 0.18), (0.97, 0.28, 5, 0.0))
    for level, height, trees, distance in rows:
        ground = level + 0.03 * np.sin(4 * X + rng.uniform(0, 7))
        line = ground
        for x in (np.arange(trees + 1) - rng.random() + rng.uniform(0, 0.4, trees + 1)) / trees:
            tip = np.interp(x, X, ground) - height * rng.uniform(0.75, 1.2)
            line = np.minimum(line, tip + 2.7 * np.abs(X - x))
        green = (16 + 90 * distance, 84 + 170 * distance, 44 + 50 * distance)
        scene.paint(line < Y, scene.lit(green, 0.8 * distance))
        mist = (line < Y) * np.clip((Y - level + 0.06) * 3, 0, 0.6) * (distance > 0)
        scene.paint(mist, scene.lit((110, 180, 110), distance))


def mountains(scene: Scene) -> None:
    rng = scene.rng
    for top, peaks, distance in ((0.38, 2, 0.25), (0.60, 3, 0.1), (0.80, 2, 0.0)):
        for x in rng.permutation((np.arange(peaks) + rng.uniform(0.15, 0.85, peaks)) / peaks):
            tip = top + rng.uniform(-0.06, 0.06)
            rough = np.interp(X, np.linspace(0, 1, 12), rng.uniform(-0.018, 0.018, 12))
            slope = rng.uniform(0.8, 1.15) if distance else 0.45
            body = tip + slope * np.abs(X - x) + rough < Y
            rock = 0.62 + 1.9 * distance
            scene.paint(body, scene.lit((112 * rock, 108 * rock, 128 * rock), distance))
            if top < 0.5:
                snow = tip + 0.13 + 0.02 * np.sin(38 * (X - x)) > Y
                scene.paint(body & snow, 40 + scene.lit((210, 212, 220), 0))
            away = (X - x - 0.25 * (Y - tip)) * (x - scene.sun_x) > 0
            scene.paint(0.4 * (body & away), scene.lit((40, 42, 78), distance))


TERRAIN: dict[str, Callable[[Scene], None]] = {
    "sea": sea,
    "desert": desert,
    "forest": forest,
    "mountains": mountains,
}
KINDS = [(sky, terrain) for sky in SKY for terrain in TERRAIN]


def caption(sky: str, terrain: str) -> str:
    return f"{sky} sky over {terrain}"


def draw(sky: str, terrain: str, seed: int) -> Image.Image:
    scene = Scene(sky, np.random.default_rng(seed))
    TERRAIN[terrain](scene)
    return Image.fromarray(scene.pixels.clip(0, 255).astype(np.uint8)).reduce(CANVAS // SIZE)
