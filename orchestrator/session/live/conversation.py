"""The turn-taking of a live conversation, whoever drives it."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from ....transport.errors import InvalidRequest, OmniError
from ....transport.values.audio import Audio
from ...pool.faults import reported
from ...routes.targets import Target
from ..detection.microphone import Microphone
from ..history import Item, new_id
from ..state import SessionState
from .answer import LiveAnswer
from .events import AnswerStarted, Sink, SpeechStarted, SpeechStopped, Transcript
from .requests import Attempt, Requests, Submit
from .settings import Settings
from .utterance import Utterance

_MAX_TRANSCRIBING, _MAX_UNEXAMINED_S = 8, 2  # Beyond these, `wait_for_room` waits.


class Conversation:
    """Hears turns, transcribes them and answers them.

    Work starts early. The history is read while the user speaks. At a pause, the turn so far is
    transcribed, and its answer is drafted. More speech aborts both. If the turn ends instead, they
    go on as if they had only then begun."""

    def __init__(self, state: SessionState, settings: Settings, sink: Sink, submit: Submit) -> None:
        self.history, self.roles = state.history, state.roles
        self.answers: dict[str, LiveAnswer] = {}  # Those under way.
        self.last: LiveAnswer | None = None  # The last that joined the history.
        self._state, self._sink, self._requests = state, sink, Requests(state, submit)
        sessions = state.sessions
        self._microphone = Microphone(sessions.detector, self, sessions.options.max_speech_seconds)
        self._turn_id = new_id("item")
        self._early: Utterance | None = None  # The turn up to a pause.
        self._transcribing: dict[Utterance, asyncio.Task[None]] = {}
        self._untold: dict[Utterance, bool] = {}  # Ended turns, and whether each gets an answer.
        self._owes_answer = self._closed = False
        self._changed = asyncio.Event()
        self.configure(settings)
        state.on_close = self.close

    @property
    def is_answering(self) -> bool:
        return self.last is not None and self.last.status is None

    @property
    def _answers_turns(self) -> bool:
        detection = self.settings.turn_detection
        return detection is not None and detection.answer and self.roles.can_write

    # What the caller does.

    def configure(self, settings: Settings) -> None:
        self.settings = settings
        self._microphone.detect(settings.turn_detection)
        self.on_resume()
        asyncio.get_running_loop().call_soon(self._advance)  # A turn may have ended with that.

    def hear(self, audio: Audio) -> asyncio.Future[None]:
        self._check_open()
        self._check_can_hear()
        return self._microphone.send(audio)

    async def caught_up(self) -> None:
        """Wait until all the audio so far has been examined."""
        self._check_open()
        await self._microphone.caught_up()
        self._check_open()

    async def wait_for_room(self) -> None:
        """Wait while so much audio is unfinished that more should not be taken."""
        if self._microphone.waiting_s > _MAX_UNEXAMINED_S and not self._closed:
            await self._microphone.caught_up()
        await self._wait_until(lambda: len(self._untold) <= _MAX_TRANSCRIBING)

    def commit(self, *, answers: bool) -> Utterance | None:
        """End the turn now. Return None if there is no audio."""
        self.on_resume()
        if not (clip := self._microphone.take()).seconds:
            return None
        return self._end_turn(clip, answers=answers and self.roles.can_write)

    def clear(self) -> None:
        """Forget the audio of the turn that has not ended."""
        self.on_resume()
        self._microphone.take()
        self._turn_id = new_id("item")
        self._advance()

    def utterance(self, id: str, clip: Audio, others: list[Any]) -> Utterance:
        self._check_can_hear()
        hears = self.roles.writer_reads("audio") and not self.roles.listener_feeds_writer
        return Utterance(id, clip, hears=hears, others=others)

    def add(self, item: Item, at: int | None = None, *, answers: bool = False) -> None:
        """Put an item into the history. An utterance is transcribed first."""
        self._check_open()
        self.history.add([item], at)
        if isinstance(item, Utterance):
            self._untold[item] = answers
            if item.run:
                item.run.runner.release()
            elif item.is_new:
                self._transcribe(item, early=False)
            # The caller announces the item first.
            asyncio.get_running_loop().call_soon(self._advance)

    def answer(
        self,
        settings: Settings | None = None,
        items: list[Item] | None = None,
        *,
        kept: bool = True,
    ) -> LiveAnswer:
        """Answer the history, or else `items`. Unless it is `kept`, the answer leaves no trace."""
        self._check_open()
        settings = settings or self.settings
        if kept and self.is_answering:
            raise InvalidRequest("an answer is under way; wait for it, or interrupt it")
        self.roles.check_can_write()
        speaks = settings.speak and self.roles.voice is not None
        history = self.history if kept else None
        answer = LiveAnswer(self._sink, history, speaks=speaks, on_end=self._on_answered)
        context = list(self.history.items) if items is None else items
        if kept:
            self.history.add([answer.item])
            self.last, self._owes_answer = answer, False
            self._untold = dict.fromkeys(self._untold, False)
        self.answers[answer.id] = answer
        self._state.count_request(1)
        answer.start(partial(self._attempt, context, settings))
        return answer

    async def finish(self) -> None:
        """End the turn that is being spoken, if any, and wait for the last answer."""
        await self.caught_up()
        if self._microphone.speaking:
            at = self._microphone.seconds
            self.on_resume()
            self.on_stop(self._microphone.take(), at)
        await self._wait_until(lambda: not (self._untold or self.answers))

    def close(self, error: OmniError | None = None) -> None:
        """Stop all work. With an `error`, the sink is told that the session has ended."""
        self._state.on_close, self._owes_answer, self._closed = None, False, True
        self._microphone.close()
        self._requests.close()
        self.on_resume()
        for utterance in list(self._transcribing):
            self._abandon(utterance)
        self._untold.clear()
        for answer in list(self.answers.values()):
            answer.stop("cancelled")
        self._changed.set()
        if error:
            self._sink.close(error)

    def _check_open(self) -> None:
        self._state.check_open()
        if self._closed:
            raise InvalidRequest("the session has stopped listening")

    # What the microphone reports.

    def on_start(self, at: float) -> None:
        self._sink.put(SpeechStarted(self._turn_id, at))
        if self.last and (detection := self.settings.turn_detection) and detection.interrupt:
            self.last.stop("interrupted")
        if self._answers_turns:
            self._requests.read(list(self.history), self.settings)

    def on_pause(self, clip: Audio) -> None:
        self.on_resume()
        if self._requests.may_guess:
            self._early = self.utterance(self._turn_id, clip, [])
            self._transcribe(self._early, early=True)
            self._advance()

    def on_resume(self) -> None:
        early, self._early = self._early, None
        if early:
            self._abandon(early)
        self._requests.drop_draft()

    def on_stop(self, clip: Audio, at: float) -> None:
        self._sink.put(SpeechStopped(self._end_turn(clip, answers=self._answers_turns).id, at))
        self._advance()

    def on_error(self, error: OmniError) -> None:
        self._state.close(error)

    # Transcribing.

    def _check_can_hear(self) -> None:
        if not (self.roles.listener or self.roles.writer_reads("audio")):
            raise InvalidRequest("this pipeline has no transcriber, and no model that takes audio")

    def _end_turn(self, clip: Audio, *, answers: bool) -> Utterance:
        if self._early and (self._early.error or self._early.seconds != clip.seconds):
            self.on_resume()
        utterance = self._early or self.utterance(self._turn_id, clip, [])
        self._early, self._turn_id = None, new_id("item")
        self.add(utterance, answers=answers)
        return utterance

    def _transcribe(self, utterance: Utterance, *, early: bool) -> None:
        async def transcribe(listener: Target) -> None:
            try:
                await utterance.transcribe(listener)
            except Exception as error:
                utterance.error = reported(error)
            del self._transcribing[utterance]
            self._advance()

        if not (listener := self.roles.listener):
            utterance.settle()
            return
        try:
            assert utterance.clip is not None
            utterance.run = self._requests.transcribe(utterance.clip, self.settings, early=early)
        except OmniError as error:
            utterance.error = error
        else:
            self._transcribing[utterance] = asyncio.create_task(transcribe(listener))

    def _abandon(self, utterance: Utterance) -> None:
        if task := self._transcribing.pop(utterance, None):
            task.cancel()
        if utterance.run:
            utterance.run.abort()

    # Answering.

    def _advance(self) -> None:
        """Report the finished transcripts in order, then start or draft the answer that is due."""
        self._changed.set()
        for utterance in list(self._untold):
            if utterance in self._transcribing:
                return
            answers = self._untold.pop(utterance)
            if self.roles.listener:
                text = utterance.transcript or ""
                self._sink.put(Transcript(utterance.id, text, utterance.error))
            # A cough gets no answer, unless it has cancelled one of which nothing was heard.
            unheard = self.last and self.last.status == "interrupted" and self.last.item.is_empty
            self._owes_answer |= answers and (not utterance.is_empty or bool(unheard))
            self._forget_sounds(but=utterance)
        if self.is_answering:
            return
        if self._owes_answer and not self._microphone.speaking:
            try:
                self._sink.put(AnswerStarted(self.answer().id))
            except OmniError as error:
                self._state.close(error)
        elif self._early and not self._early.is_empty and self._answers_turns:
            self._requests.draft([*self.history, self._early], self.settings)

    def _forget_sounds(self, but: Utterance) -> None:
        """Free the clips of past turns, since only the last turn is answered from its sound."""
        for item in self.history.items:
            is_past = item.is_empty or (item is not but and not but.is_empty)
            if isinstance(item, Utterance) and item not in self._untold and is_past:
                item.forget_sound()

    async def _attempt(self, context: list[Item], settings: Settings) -> Attempt:
        """Start the request for an answer, or adopt the draft if nothing has changed since."""
        for item in context:
            if isinstance(item, Utterance) and item.is_new:  # It is not from the history.
                self._transcribe(item, early=False)
        await self._wait_until(lambda: self._transcribing.keys().isdisjoint(context))
        if context and isinstance(last := context[-1], Utterance) and last.error:
            raise last.error
        return self._requests.answer([item for item in context if not item.is_empty], settings)

    def _on_answered(self, answer: LiveAnswer) -> None:
        del self.answers[answer.id]
        self._state.count_request(-1)
        self._advance()

    async def _wait_until(self, holds: Callable[[], bool]) -> None:
        while not holds():
            self._changed.clear()
            await self._changed.wait()
