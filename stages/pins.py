"""Compares pins, which are the commits and fingerprints of the weights that a stage loaded.

Pins are kept in a dict. A hub repository's key is `name@revision`, and the key of local files is
the option that names them. `workers/checkpoints/pins.py` makes and enforces them.
"""

from collections.abc import Mapping


def hub_key(repository: str, revision: str) -> str:
    return f"{repository}@{revision}"


def hub_pins(pins: Mapping[str, str]) -> dict[str, str]:
    """Return only the pins of hub repositories, which mean the same on every machine."""
    return {key: value for key, value in pins.items() if "@" in key}


def conflicts(first: Mapping[str, str], other: Mapping[str, str]) -> str:
    """Describe how `other` differs from `first`. Return "" if their common keys agree."""
    differing = (key for key in other if first.get(key, other[key]) != other[key])
    return ", ".join(f"{key} is {other[key]}, not {first[key]}" for key in differing)
