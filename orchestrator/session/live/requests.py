"""Starts the requests of a live conversation, early ones included."""

import operator
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, NamedTuple

from ....transport.errors import OmniError
from ....transport.values.audio import Audio
from ...config.arguments import TurnOptions
from ...config.schema import Config
from ...observe.timings import ObservedRequest
from ...results import Request
from ..history import Item
from ..plans import Plan, for_messages, for_prefix, for_transcript
from ..state import SessionState
from .settings import Settings
from .utterance import Utterance

# Starts a request, whose named stages stream. The server adds its limits and metrics here.
Submit = Callable[[Request, Config, Collection[str], TurnOptions], ObservedRequest]


class Attempt(NamedTuple):
    """An answer's request, and the items that its language model is given."""

    plan: Plan
    run: ObservedRequest
    items: list[Item]


class Requests:
    """Submits one conversation's transcriptions, history reads, drafts and answers.

    An `early` request holds back the stages that may have side effects, until its runner's
    `release`. A refused read or draft is ignored; the answer reports an error that lasts."""

    def __init__(self, state: SessionState, submit: Submit) -> None:
        self._state, self._roles, self._submit = state, state.roles, submit
        self._reading: ObservedRequest | None = None
        self._draft: Attempt | None = None
        self._draft_depends_on: list[Any] = []

    @property
    def may_guess(self) -> bool:
        """Whether the pipeline has room for work that may turn out to be useless."""
        return not self._state.pipeline.admission.queued

    def transcribe(self, clip: Audio, settings: Settings, *, early: bool) -> ObservedRequest:
        return self._start(for_transcript(self._roles, settings.request, clip), (), early=early)

    def read(self, items: list[Item], settings: Settings) -> None:
        """Have the language model read the history, so that only the next question is new to it.

        Its cache may lack the instructions, or have the last answer in other tokens."""
        messages = settings.messages(items)
        is_cached = self._roles.keeps_prefixes and not any(item.files for item in items)
        if messages and is_cached and self.may_guess:
            self._stop_reading()
            with suppress(OmniError):
                plan = for_prefix(self._roles, settings.request, messages)
                self._reading = self._start(plan, (), early=False)

    def draft(self, items: list[Item], settings: Settings) -> None:
        """Start on an answer before it is certain that it will be wanted."""
        if self._draft is None:
            with suppress(OmniError):
                self._draft = self._answer(items, settings, early=True)
                self._draft_depends_on = _dependencies(items, settings)

    def answer(self, items: list[Item], settings: Settings) -> Attempt:
        """Start an answer, or go on with the draft if nothing has changed since."""
        then, now = self._draft_depends_on, _dependencies(items, settings)
        if self._draft and len(then) == len(now) and all(map(operator.is_, then, now)):
            attempt, self._draft = self._draft, None
            attempt.run.runner.release()
            return attempt
        self.drop_draft()
        return self._answer(items, settings, early=False)

    def drop_draft(self) -> None:
        draft, self._draft = self._draft, None
        if draft:
            draft.run.abort()

    def close(self) -> None:
        self.drop_draft()
        self._stop_reading()

    def _stop_reading(self) -> None:
        reading, self._reading = self._reading, None
        if reading:
            reading.abort()

    def _answer(self, items: list[Item], settings: Settings, *, early: bool) -> Attempt:
        roles, last = self._roles, items[-1] if items else None
        plan = for_messages(
            roles,
            settings.request,
            settings.messages(items),
            "speech" if settings.speak else "text",
            unread=last is not None and last.unread,
            heard=last.heard if isinstance(last, Utterance) else None,
        )
        voices = (roles.voice.stage, roles.voice.output.origin) if roles.voice else ()
        streamed = {roles.writer.output.origin, *voices}
        return Attempt(plan, self._start(plan, streamed, early=early), items)

    def _start(self, plan: Plan, streamed: Collection[str], *, early: bool) -> ObservedRequest:
        held = self._roles.with_side_effects if early else frozenset()
        turn = TurnOptions(self._state.affinity, plan.known, held)
        return self._submit(plan.request, plan.subgraph, streamed, turn)


def _dependencies(items: list[Item], settings: Settings) -> list[Any]:
    """Return the objects that decide an answer. A change replaces one of them."""
    return [settings, *(item.message for item in items)]
