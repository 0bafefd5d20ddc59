"""Decides whether one key is a misspelling of another, or a different key."""

import re

_SEPARATORS = re.compile(r"[\s_-]")
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W_]")
_DIGITS = re.compile(r"\d")


def is_misspelling(first: str, second: str) -> bool:
    """Return whether two keys differ only in case and separators, or by one typing error.

    This is stricter than `difflib`, because a match refuses a request. Keys that are related on
    purpose do not match: `prompt_2` and `prompt`, `score_a` and `score_b`, `text` and `next`."""
    if abs(len(first) - len(second)) > 4 or _DIGITS.findall(first) != _DIGITS.findall(second):
        return False
    if _SEPARATORS.sub("", first).lower() == _SEPARATORS.sub("", second).lower():
        return len(first) > 1
    ours, theirs = (_WORDS.findall(key) for key in (first, second))
    if len(ours) != len(theirs):
        return False
    pairs = zip(map(str.lower, ours), map(str.lower, theirs), strict=True)
    differing = [(a, b) for a, b in pairs if a != b]
    return len(differing) == 1 and _is_typo(*sorted(differing[0], key=len))


def _is_typo(short: str, long: str) -> bool:
    """Return whether two words differ by one typing error.

    Short words need stronger evidence, since many of them are one letter apart."""
    at = next((at for at, letter in enumerate(short) if letter != long[at]), len(short))
    if len(short) < len(long):  # A letter is missing.
        return len(long) >= 5 and at > 0 and short[at:] == long[at + 1 :]
    if short[at : at + 2] == long[at : at + 2][::-1] and short[at + 2 :] == long[at + 2 :]:
        return len(long) >= 4  # Two letters are swapped.
    return len(long) >= 6 and at > 0 and short[at + 1 :] == long[at + 1 :]  # One is wrong.
