"""Cuts a request's inputs into slices of like lengths, each of which fits one forward."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

# A slice may be padded by this share of its tokens, and by a few more: on a CPU, a second forward
# would cost as much as those few.
_PADDING_SHARE, _FREE_PADDING = 0.2, 48


class Slice(NamedTuple):
    """Some of a request's inputs, with the number of tokens that each has before truncation."""

    indexes: list[int]
    lengths: list[int]
    width: int  # The tokens in each row, after truncation and padding.


def slices(
    sizes: Sequence[int], count_tokens: Callable[[int], int], *, max_length: int, budget: int
) -> Iterator[Slice]:
    """Yield slices that cover all inputs, shortest first. `count_tokens` takes an input's index.

    The order comes from `sizes`, the inputs' numbers of characters. Tokens are counted only as the
    slices are taken, so a long list never holds up other requests while it is tokenized."""
    current, total = Slice([], [], 0), 0
    for index in sorted(range(len(sizes)), key=sizes.__getitem__):
        length = count_tokens(index)
        read = min(length, max_length)
        padded = (len(current.indexes) + 1) * max(current.width, read)
        allowed = min(budget, (total + read) * (1 + _PADDING_SHARE) + _FREE_PADDING)
        if current.indexes and padded > allowed:
            yield current
            current, total = Slice([], [], 0), 0
        current.indexes.append(index)
        current.lengths.append(length)
        current, total = current._replace(width=max(current.width, read)), total + read
    yield current
