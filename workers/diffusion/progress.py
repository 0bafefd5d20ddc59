"""Counts a run's steps by standing in for the tqdm bars that its pipeline draws.

Nothing else can count them: not every pipeline has a callback, and a step may take several
forwards."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from ..model.parking import ParkedCall


class CountingCall(ParkedCall):
    """A call that knows its `step` and its `total` of steps from its latest bar."""

    step = total = 0
    on_progress: Callable[[], None] | None = None


def counting_bar(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Wrap `tqdm`. A caller that is not a `CountingCall` gets the usual bar."""
    call = CountingCall.current()
    return _ProgressBar(call, *args, **kwargs) if call else stock(*args, **kwargs)


class _ProgressBar(AbstractContextManager["_ProgressBar"]):
    """Takes tqdm's arguments, and keeps its count on the call."""

    def __init__(
        self, call: CountingCall, iterable: Any = None, desc: Any = None, total: int = 0, **_: Any
    ) -> None:
        self._call = call
        self._items = [] if iterable is None else list(iterable)
        call.step, call.total = 0, total or len(self._items)

    def __iter__(self) -> Iterator[Any]:
        for item in self._items:
            yield item
            self.update()

    def __exit__(self, *_: object) -> None:
        """There is no bar to close."""

    def update(self, n: int = 1) -> None:
        self._call.step += n
        if self._call.on_progress:
            self._call.on_progress()

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args, **kwargs: None  # The rest of tqdm only draws.
