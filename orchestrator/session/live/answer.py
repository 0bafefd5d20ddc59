"""One answer of a live conversation: passes its request's text and sound on, and ends it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from ....stages.types.tools import ToolCall, assistant_message
from ....transport.errors import OmniError, StageError
from ....transport.values.audio import Audio
from ....transport.values.references import dereference
from ...observe.timings import ObservedRequest, total_usage
from ...pool.faults import reported
from ...results import ItemBegan, StageBegan
from ...routes.answers import Answer
from ..history import History, Item, new_id
from ..plans import Plan
from .events import AnswerAudio, AnswerDone, AnswerText, Sink, Status
from .requests import Attempt
from .spoken import Spoken
from .utterance import Utterance


class LiveAnswer:
    """An answer from its start to its `AnswerDone`. Without a `history`, it leaves no trace."""

    def __init__(
        self,
        sink: Sink,
        history: History | None,
        *,
        speaks: bool,
        on_end: Callable[["LiveAnswer"], None],
    ) -> None:
        self.id, self.item = new_id("resp"), Spoken(speaks)
        self.call_items: list[Item] = []
        self.status: Status | None = None
        self._sink, self._history, self._on_end = sink, history, on_end
        self._attempt: Attempt | None = None
        self._plays_until = 0.0  # When a player that starts each clip at once would fall silent.

    def start(self, attempt: Callable[[], Awaitable[Attempt]]) -> None:
        self._task = asyncio.create_task(self._run(attempt))

    def stop(self, status: Status) -> None:
        """Abort the request. Unless the item is cut already, the clock says how much was heard."""
        if self.status is None:
            self._task.cancel()
            if not self.item.is_cut:
                self.item.cut(self.item.seconds - max(0, self._plays_until - time.monotonic()))
            self._end(status, [])

    async def _run(self, attempt: Callable[[], Awaitable[Attempt]]) -> None:
        try:
            plan, run, items = self._attempt = await attempt()
            words = Answer(plan.roles.writer, run)
            await self._pass_on(plan, run, words)
            self.item.is_whole = True
            if self._history:
                self._history.drop(items, plan.dropped(run.outputs))
        except Exception as error:
            self._end("failed", [], reported(error))
        else:
            status: Status = "length" if words.finish_reason == "length" else "completed"
            self._end(status, plan.calls(run.outputs))

    async def _pass_on(self, plan: Plan, run: ObservedRequest, words: Answer) -> None:
        roles, item = plan.roles, self.item
        voice = roles.voice if item.has_sound else None
        sound, clauses = voice and Answer(voice, run), dict[int | None, Any]()
        async for event in run.joined():
            if isinstance(event, StageBegan) and event.stage == roles.writer.stage:
                self._on_read()
            if voice and isinstance(event, ItemBegan) and event.stage == voice.stage:
                clauses[event.item] = event.inputs.get(
                    roles.ready(voice.stage).signature.text_argument or ""
                )
            if text := words.text_in(event):
                item.text += text
                await self._sink.send(AnswerText(self.id, text))
            for clip in map(dereference, sound.chunks_in(event)) if sound else ():
                if not isinstance(clip, Audio):
                    raise StageError(f"the voice gave a {type(clip).__name__}, not an Audio")
                if clip.seconds:
                    clause = clauses.pop(getattr(event, "item", None), None)
                    item.add_sound(clip.seconds, clause if isinstance(clause, str) else None)
                    self._plays_until = max(self._plays_until, time.monotonic()) + clip.seconds
                    await self._sink.send(AnswerAudio(self.id, clip))

    def _on_read(self) -> None:
        """Keep the user's message as the language model got it, so that its KV can be reused."""
        assert self._attempt is not None
        plan, run, items = self._attempt
        if self._history and items and (question := items[-1]).unread:
            question.replace(plan.question(run.outputs))
            question.unread = False
            if isinstance(question, Utterance):
                question.forget_sound()

    def _end(self, status: Status, calls: list[ToolCall], error: OmniError | None = None) -> None:
        self.status, history, item = status, self._history, self.item
        usage, warnings = None, []
        if self._attempt:
            (run := self._attempt.run).abort()
            usage, warnings = total_usage(run.usage.values()) if run.usage else None, run.warnings
        self._attempt = None
        item.settle()
        self.call_items = [Item(assistant_message("", [call])) for call in calls]
        if history and item in history.items:
            at = history.items.index(item)
            history.items[at : at + 1] = [item] * bool(item.text or item.seconds) + self.call_items
            warnings = [*warnings, *history.take_warnings()]
        self._sink.put(AnswerDone(self.id, status, item.text, calls, usage, warnings, error))
        self._on_end(self)
