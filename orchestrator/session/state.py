"""What a session holds between its turns, and the limits on the number and age of sessions."""

import asyncio
import itertools
from collections.abc import Callable
from functools import cached_property

from ...stages.types.history import Message
from ...transport.errors import (
    Aborted,
    DeadlineExceeded,
    InvalidRequest,
    OmniError,
    Overloaded,
    copy_of,
)
from ..pipeline import Pipeline
from .detection.detector import Detector
from .history import History, Item
from .roles import Roles


class Sessions:
    """The open sessions of one pipeline, and what they share."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.options = pipeline.config.sessions
        self.open: set[SessionState] = set()
        self.detector = Detector()
        self._numbers = itertools.count()
        pipeline.close_callbacks.append(self._close)

    @cached_property
    def roles(self) -> Roles:
        return Roles(self.pipeline.config, self.pipeline.ready)

    def start(self, messages: list[Message]) -> "SessionState":
        if not (self.roles.can_write or self.roles.listener):
            raise InvalidRequest(
                "a session needs a language model or a transcriber, and this pipeline has neither; "
                "`serve.routes.chat` can name another stage"
            )
        if len(self.open) >= (limit := self.options.max_sessions):
            raise Overloaded(f"{limit} sessions are open, which is sessions.max_sessions")
        history, number = History(int(self.options.max_history)), next(self._numbers)
        history.add(map(Item, messages))
        # New sessions take turns among the replicas. By load, all would pick the first idle one.
        pools = self.pipeline.pools.items()
        affinity = {s: number % len(pool.replicas) for s, pool in pools if pool.options.makes_text}
        self.open.add(state := SessionState(self, history, affinity))
        return state

    def _close(self, error: OmniError) -> None:
        for state in list(self.open):
            state.close(error)
        self.detector.close()


class SessionState:
    """One session. `on_close` stops the turn or the live audio that is under way, if any."""

    def __init__(self, sessions: Sessions, history: History, affinity: dict[str, int]) -> None:
        self.sessions, self.roles, self.pipeline = sessions, sessions.roles, sessions.pipeline
        self.history = history
        self.affinity = affinity
        self.on_close: Callable[[OmniError], None] | None = None
        self.running = 0  # Its requests. While there are any, the session is not idle.
        self._closed: OmniError | None = None
        self._loop = asyncio.get_running_loop()
        self._used_at = self._loop.time()
        self._timer = self._loop.call_later(sessions.options.max_idle_seconds, self._check_idle)

    def check_open(self) -> None:
        """Raise if the session has closed. Otherwise, it counts as used."""
        if self._closed:
            raise copy_of(self._closed)
        self._used_at = self._loop.time()

    def count_request(self, change: int) -> None:
        self.running += change
        self._used_at = self._loop.time()

    def close(self, error: OmniError | None = None) -> None:
        if not self._closed:
            self._closed = error or Aborted("the session was closed")
            self._timer.cancel()
            self.sessions.open.discard(self)
            if self.on_close:
                self.on_close(copy_of(self._closed))

    def _check_idle(self) -> None:
        limit = self.sessions.options.max_idle_seconds
        left = limit if self.running else self._used_at + limit - self._loop.time()
        if left > 0:
            self._timer = self._loop.call_later(left, self._check_idle)
        else:
            why = f"it was idle for sessions.max_idle_seconds, which is {limit:g}"
            self.close(DeadlineExceeded(f"the session was closed, as {why}"))
