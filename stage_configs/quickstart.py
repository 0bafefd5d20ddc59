"""The quick start's function stage."""

import re

WORDS = {
    "sky": {
        "dawn": "dawn sunrise daybreak morning",
        "noon": "noon midday afternoon daytime",
        "sunset": "sunset dusk twilight sundown evening",
        "night": "night midnight nighttime",
    },
    "terrain": {
        "sea": "sea ocean",
        "desert": "desert dune",
        "forest": "forest woods woodland",
        "mountains": "mountain",
    },
}


def caption(sentence: str, suggestion: str) -> str:
    """Return the writer's suggestion, except where the sentence names a sky or a terrain."""
    words = re.findall(r"[a-z]+", f"{sentence} {suggestion}".lower())
    return f"{_first('sky', words)} sky over {_first('terrain', words)}"


def _first(part: str, words: list[str]) -> str:
    """Return the first sky or terrain that one of the words names. `part` says which."""
    for word in words:
        for name, forms in WORDS[part].items():
            if word in forms.split() or word.removesuffix("s") in forms.split():
                return name
    raise ValueError(f"neither the sentence nor the suggestion names a {part}")
