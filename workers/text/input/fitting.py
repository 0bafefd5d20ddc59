"""Drops a conversation's oldest turns until its prompt leaves room for the answer."""

import math
from bisect import bisect_left
from collections.abc import Callable
from functools import cache

from ....stages.types.history import dropped_warning, shortened, shortenings
from ....stages.types.text import TextRequest
from ....transport.errors import PromptTooLong
from ..sequence import Prompt, Sequence

# Dropping a turn changes the prefix, so that the whole prompt is read again. More is dropped than
# must be, and the next few turns then reuse the KV cache.
_KEPT_SHARE = 0.75
_USUAL_ANSWER = 1024  # The tokens that stay free if the request has no `max_tokens`.


def fitted(request: TextRequest, prepare: Callable[[TextRequest], Prompt], limit: int) -> Prompt:
    """Return what `prepare` makes of the request, or of a shorter one if that is too long."""
    if not (counts := shortenings(request)):
        return prepare(request)
    most = limit - min(request.max_tokens or min(_USUAL_ANSWER, limit // 4), limit // 2)

    @cache
    def prompt(count: int) -> Prompt:
        return prepare(shortened(request, count))

    @cache
    def sequence(count: int) -> Sequence:
        return made() if callable(made := prompt(count)) else made

    def length(count: int) -> float:
        try:
            return len(sequence(count).tokens)
        except PromptTooLong:
            return math.inf

    def fit() -> Sequence:
        if length(0) <= most:
            return sequence(0)
        first = bisect_left(counts, True, key=lambda count: length(count) <= _KEPT_SHARE * most)
        found = sequence(count := counts[min(first, len(counts) - 1)])
        found.dropped_messages = count
        found.warnings.append(dropped_warning(count))
        return found

    try:
        return fit if callable(prompt(0)) else fit()
    except PromptTooLong:
        return fit
