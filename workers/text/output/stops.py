"""Finds stop strings in a growing text, at a cost that hardly depends on their number."""

from bisect import bisect_right
from collections.abc import Iterable


class Stops:
    """A set of stop strings."""

    def __init__(self, stops: Iterable[str]) -> None:
        # The list is sorted and no entry starts with another, so one bisection finds any match.
        self._stops: list[str] = []
        for stop in sorted(stops):
            if not (self._stops and stop.startswith(self._stops[-1])):
                self._stops.append(stop)

    def find(self, text: str) -> tuple[int, bool]:
        """Return where the first stop string starts, and True.

        Without a match, return where one may be starting, or else the end of `text`, and False."""
        stops, unsure = self._stops, len(text)
        for start in range(len(text) if stops else 0):
            rest = text[start:]
            at = bisect_right(stops, rest)
            if at and rest.startswith(stops[at - 1]):
                return start, True
            if at < len(stops) and stops[at].startswith(rest):
                unsure = min(unsure, start)
        return unsure, False
