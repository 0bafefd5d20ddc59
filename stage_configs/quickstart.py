"""The quick start's function stage."""

import re

# Each word that the painter was trained on, with a pattern of the words that mean the same.
SKIES = {
    "dawn": "dawn|daybreak|sunrise|morning",
    "noon": "noon|midday|afternoon|daytime|sunny|bright sky|blue sky",
    "sunset": "sunset|sundown|evening|dusk|twilight",
    "night": "night|midnight|nighttime|moonlit",
}
TERRAINS = {
    "sea": "sea|ocean",
    "desert": "desert|dune",
    "forest": "forest|woods|woodland",
    "mountains": "mountain",
}


def caption(text: str) -> str:
    """Return the first sky and the first terrain that the text names, in the painter's words."""
    return f"{_first(SKIES, text)} sky over {_first(TERRAINS, text)}"


def _first(patterns: dict[str, str], text: str) -> str:
    """Return the key of the pattern that matches earliest in the text, also as a plural."""
    groups = "|".join(f"(?P<{word}>{pattern})" for word, pattern in patterns.items())
    if match := re.search(rf"\b(?:{groups})s?\b", text, re.IGNORECASE):
        return str(match.lastgroup)
    raise ValueError(f"expected a text that names one of {', '.join(patterns)}, got {text!r}")
