"""The functions of `best_of_n`."""

from typing import Any

from PIL import Image


def only_label(prompt: str) -> list[str]:
    """Make the prompt the judge's only candidate label."""
    return [prompt]


def best(images: list[Image.Image], seeds: list[int], scores: list[float]) -> dict[str, Any]:
    """Return the picture with the highest score. Its seed, with `n: 1`, paints it again."""
    index = scores.index(max(scores))
    return {"image": images[index], "seed": seeds[index], "score": scores[index], "scores": scores}
