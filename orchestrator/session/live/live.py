"""The public class of live audio."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import asynccontextmanager
from typing import Any, Self

from ....transport.errors import OmniError
from ....transport.values.audio import Audio
from ...config.arguments import TurnOptions, checked_seconds
from ...config.schema import Config
from ...observe.timings import ObservedRequest
from ...request.mailbox import Mailbox
from ...results import Request
from ..history import Item, checked_messages
from ..state import SessionState
from .answer import LiveAnswer
from .conversation import Conversation
from .events import AnswerAudio, AnswerStarted, AnswerText, LiveEvent, SpeechStarted
from .settings import Settings
from .spoken import Spoken


class Live:
    """A session that listens, from `Session.listen`. Iterate over it for its events."""

    def __init__(self, state: SessionState, settings: Settings) -> None:
        self._state = state
        interrupts = bool(settings.turn_detection and settings.turn_detection.interrupt)
        self._events: _Reader = _Reader(lambda: self._conversation.last, interrupts)
        self._conversation = Conversation(state, settings, self._events, self._submit)
        self._finishing: asyncio.Task[None] | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> LiveEvent:
        return await self._events.take()

    def send(self, audio: Audio) -> asyncio.Future[None]:
        """Add the next piece of the user's sound, of any length and sample rate.

        This returns at once. To read a file no faster than it is examined, await the result."""
        return self._conversation.hear(audio)

    def played(self, seconds: float) -> None:
        """Say how much of the last answer's sound was heard, before or after an interruption."""
        self._events.played(checked_seconds("seconds", seconds))

    def interrupt(self) -> None:
        """Stop the answer, as the user's speech would."""
        self._events.cut()
        if answer := self._conversation.last:
            answer.stop("cancelled")

    async def commit(self) -> None:
        """End the user's turn now, and answer it if it has words. This is for push-to-talk."""
        await self._conversation.caught_up()
        self._conversation.commit(answers=True)

    def add(self, message: str | Mapping[str, Any]) -> None:
        """Add typed text, or any message such as a tool's result, without answering it."""
        message = {"role": "user", "content": message} if isinstance(message, str) else message
        (checked,) = checked_messages("message", [message])
        self._conversation.add(Item(checked, unread=checked["role"] == "user"))

    def answer(self) -> None:
        """Answer the history as it stands."""
        self._events.put(AnswerStarted(self._conversation.answer().id))

    def finish(self) -> None:
        """Say that no more audio will come. The events then end after the last answer."""

        async def finish() -> None:
            try:
                await self._conversation.finish()
            except OmniError:  # The session has closed, and has said why.
                return
            self._conversation.close()
            self._events.close(None)

        self._finishing = self._finishing or asyncio.create_task(finish())

    @asynccontextmanager
    async def _running(self) -> AsyncIterator[None]:
        try:
            await self._state.sessions.detector.load()
            yield
        finally:
            if self._finishing:
                self._finishing.cancel()
            self._conversation.close()
            self._events.close(None)

    def _submit(
        self, request: Request, subgraph: Config, streamed: Collection[str], turn: TurnOptions
    ) -> ObservedRequest:
        pipeline = self._state.pipeline
        return ObservedRequest(None).submit(
            pipeline, request, streamed, subgraph=subgraph, turn=turn
        )


class _Reader:
    """The sink of a `Live`. An answer goes on only as fast as the caller takes its parts."""

    def __init__(self, latest: Callable[[], LiveAnswer | None], interrupts: bool) -> None:
        self._mailbox: Mailbox[tuple[LiveEvent, LiveAnswer | None]] = Mailbox()
        self._latest, self._interrupts = latest, interrupts
        self._playing: Spoken | None = None  # The answer whose sound the caller took last.
        self._played_s: float | None = None
        self._spoken_over = self._closed = False

    async def take(self) -> LiveEvent:
        """Return the next event, but no sound of an answer that has been stopped meanwhile."""
        while True:
            event, answer = await anext(self._mailbox)
            if not (answer and isinstance(event, AnswerAudio)):
                return event
            if answer.status is None:
                if answer.item is not self._playing:
                    self._playing, self._played_s, self._spoken_over = answer.item, None, False
                return event

    def played(self, seconds: float) -> None:
        self._played_s = seconds
        if self._spoken_over:
            self.cut()

    def cut(self) -> None:
        self._spoken_over = True
        if self._playing and self._played_s is not None:
            self._playing.cut(self._played_s)

    def put(self, event: LiveEvent) -> None:
        if isinstance(event, SpeechStarted) and self._interrupts:
            self.cut()
        self._mailbox.put((event, None))

    async def send(self, event: AnswerText | AnswerAudio) -> None:
        taken = asyncio.Event()
        self._mailbox.put((event, self._latest()), taken.set)
        await taken.wait()

    def close(self, error: OmniError | None) -> None:
        if not self._closed:
            self._closed = True
            self._mailbox.close(error)
