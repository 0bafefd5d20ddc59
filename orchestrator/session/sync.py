"""The blocking forms of a session and of its live audio. Any thread may call them."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Self

from ...transport.values.audio import Audio
from ..loop_thread import LoopThread
from ..results import Event, Inputs, Outputs, Params, Result, SeedLike
from .detection.endpoints import TurnDetection
from .live.events import LiveEvent
from .live.live import Live
from .session import DETECTION, Session


class SyncSession:
    """Has the methods of Session, without `await`."""

    def __init__(self, session: Session, loop: LoopThread) -> None:
        self._session, self._loop = session, loop

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._loop.closed:
            self._loop.run(self._session.close)

    @property
    def history(self) -> list[dict[str, Any]]:
        if self._loop.closed:
            return self._session.history
        return self._loop.run(lambda: self._session.history)

    def generate(
        self,
        request: Inputs,
        *,
        seed: SeedLike | None = None,
        params: Params | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
        priority: int = 0,
        outputs: Outputs | None = None,
    ) -> Result:
        turn = partial(
            self._session.generate,
            request,
            seed=seed,
            params=params,
            request_id=request_id,
            timeout=timeout,
            priority=priority,
            outputs=outputs,
        )
        return self._loop.call(turn)

    def stream(
        self,
        request: Inputs,
        *,
        seed: SeedLike | None = None,
        params: Params | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
        priority: int = 0,
        keep_items: bool = False,
        outputs: Outputs | None = None,
    ) -> AbstractContextManager[Iterator[Event]]:
        block = self._session.stream(
            request,
            seed=seed,
            params=params,
            request_id=request_id,
            timeout=timeout,
            priority=priority,
            keep_items=keep_items,
            outputs=outputs,
        )
        return self._loop.iterating(block)

    @contextmanager
    def listen(
        self,
        *,
        turn_detection: TurnDetection | None = DETECTION,
        speak: bool = True,
        inputs: Mapping[str, Any] | None = None,
        seed: int | None = None,
        params: Params | None = None,
        priority: int = 0,
    ) -> Iterator["SyncLive"]:
        block = self._session.listen(
            turn_detection=turn_detection,
            speak=speak,
            inputs=inputs,
            seed=seed,
            params=params,
            priority=priority,
        )
        with self._loop.entering(block) as live:
            yield SyncLive(live, self._loop)


class SyncLive:
    """Has the methods of Live, without `await`. A sound card's callback may call `send`."""

    def __init__(self, live: Live, loop: LoopThread) -> None:
        self._live, self._loop = live, loop

    def __iter__(self) -> Iterator[LiveEvent]:
        return self._loop.items_of(self._live)

    def send(self, audio: Audio) -> None:
        self._loop.run(self._live.send, audio)

    def played(self, seconds: float) -> None:
        self._loop.run(self._live.played, seconds)

    def interrupt(self) -> None:
        self._loop.run(self._live.interrupt)

    def commit(self) -> None:
        self._loop.call(self._live.commit)

    def add(self, message: str | Mapping[str, Any]) -> None:
        self._loop.run(self._live.add, message)

    def answer(self) -> None:
        self._loop.run(self._live.answer)

    def finish(self) -> None:
        self._loop.run(self._live.finish)
