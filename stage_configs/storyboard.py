"""The function stages of `storyboard`."""

import math
import textwrap
from itertools import pairwise
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from omnistage import InvalidRequest
from omnistage.plugin import split_sentences

SMALLEST_TILE, MARGIN, LINES = 256, 12, 3
# Pillow's own font has only ASCII. This one has Latin, Greek, Cyrillic and more, but no CJK.
FONT = Path(__file__).parent / "fonts" / "DejaVuSans.ttf"


def scenes(story: str, most: int) -> list[str]:
    """Split the story into at most `most` scenes, each with about as many sentences."""
    if type(most) is not int or not 1 <= most <= 256:
        raise InvalidRequest(f"most: expected an integer from 1 to 256, got {most!r}")
    text = " ".join(story.split())
    if not text:
        raise InvalidRequest("the story is empty")
    sentences = split_sentences(text)
    count = min(most, len(sentences))
    cuts = [len(sentences) * number // count for number in range(count + 1)]
    return [" ".join(sentences[start:stop]) for start, stop in pairwise(cuts)]


def contact_sheet(pictures: list[Image.Image], titles: list[str]) -> Image.Image:
    """Lay the pictures out in a grid, with a numbered title under each."""
    scale = math.ceil(SMALLEST_TILE / pictures[0].width)
    width, height = (scale * side for side in pictures[0].size)
    size = width // 20
    font = ImageFont.truetype(FONT, size)
    across, down = width + MARGIN, height + LINES * (size + 4) + 2 * MARGIN
    columns = math.ceil(math.sqrt(len(pictures)))
    rows = math.ceil(len(pictures) / columns)
    sheet = Image.new("RGB", (MARGIN + columns * across, MARGIN + rows * down), "white")
    for number, (picture, title) in enumerate(zip(pictures, titles, strict=True)):
        left, top = MARGIN + number % columns * across, MARGIN + number // columns * down
        sheet.paste(picture.resize((width, height), Image.Resampling.NEAREST), (left, top))
        lines = _wrapped(f"{number + 1}. {title}", font, width)
        ImageDraw.Draw(sheet).text((left, top + height + MARGIN // 2), lines, "black", font)
    return sheet


def _wrapped(text: str, font: ImageFont.FreeTypeFont, width: int) -> str:
    """Wrap the text, with as many letters on a line as fit into `width` pixels."""
    for letters in range(40, 8, -1):
        lines = textwrap.wrap(text, letters, max_lines=LINES, placeholder="...")
        if max(map(font.getlength, lines)) <= width:
            break
    return "\n".join(lines)
