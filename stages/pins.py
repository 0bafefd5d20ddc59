"""What both sides know of pins: the commits and fingerprints of the weights that a stage loaded.

A hub repository's key is `name@revision`. The key of local files is the option that names them."""

from collections.abc import Mapping


def hub_key(repository: str, revision: str) -> str:
    return f"{repository}@{revision}"


def hub_pins(pins: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in pins.items() if "@" in key}


def conflicts(first: Mapping[str, str], other: Mapping[str, str]) -> str:
    """Words how `other` differs from `first`; empty if they agree."""
    differing = (key for key in other if first.get(key, other[key]) != other[key])
    return ", ".join(f"{key} is {other[key]}, not {first[key]}" for key in differing)
