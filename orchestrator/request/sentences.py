"""Cuts streamed text into sentences. The result does not depend on how the text was chunked."""

import re

MAX_CHARACTERS = 1000  # a longer sentence is cut at a space
_CLOSERS = "\"')\\]*_\u201d\u2019\u00bb\u300d\u300f\uff09"
_STOPS = ".!?\u2026\u061f\u0964"
_WIDE_STOPS = "\u3002\uff01\uff1f"  # no space follows these
_END = re.compile(
    f"\\n|[{_STOPS}][{_CLOSERS}]*(?=[^\\S\\n]*\\n|[^\\S\\n]+(?P<next>\\S))"
    f"|[{_WIDE_STOPS}][{_CLOSERS}]*(?=[^{_WIDE_STOPS}{_CLOSERS}])"
)
_NO_END = re.compile(
    r"(?:^[\W_]*\d{1,3}"  # an entry of a numbered list
    r"|(?<![\w'\u2019\u00b0])(?:[A-HJ-Z]|e\.g|i\.e|Mrs?|Ms|Dr|Prof|St|Mt|vs|cf|Fig|Gen|Capt|Rev))\.$"
)


class Sentences:
    """Takes text with `add`, which returns the sentences that are complete so far."""

    def __init__(self) -> None:
        self._text = ""

    def add(self, more: str) -> list[str]:
        text, start, found = self._text + more, 0, []
        while (end := _first_end(text[start : start + MAX_CHARACTERS])) is not None:
            found.append(text[start : start + end].strip())
            start += end
        self._text = text[start:]
        return [sentence for sentence in found if sentence]

    def finish(self) -> list[str]:
        rest, self._text = self._text.strip(), ""
        return [rest] if rest else []


def _first_end(text: str) -> int | None:
    for match in _END.finditer(text):
        # Only the next word shows whether a stop ends the sentence: `"Stop!" she said`.
        goes_on = match["next"] and (match["next"].islower() or _NO_END.search(text[: match.end()]))
        if not goes_on:
            return match.end()
    if len(text) < MAX_CHARACTERS:
        return None
    return text.rfind(" ") + 1 or MAX_CHARACTERS
