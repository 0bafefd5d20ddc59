"""The orchestrator's end of one replica, wherever that runs: its messages and its calls."""

import asyncio
import itertools
import time
from collections.abc import Callable
from typing import Any, Protocol

import anyio

from ..transport.codec import EncodeError
from ..transport.errors import (
    Aborted,
    DeadlineExceeded,
    InvalidRequest,
    OmniError,
    Overloaded,
    StageDied,
    copy_of,
)
from ..transport.messages import (
    Call,
    Done,
    Dropped,
    Emit,
    Failed,
    Fault,
    Message,
    Ready,
    Reply,
    Stepped,
    Taken,
)
from ..transport.rpc import Calls
from ..transport.values.references import opened
from .launch.attached import Claim
from .launch.link import LEAVE_S, TERMINATE_S, error_of
from .launch.process import log
from .launch.start import launch
from .options.common import StageOptions

KILL_S = 5.0  # from SIGKILL to giving up: a process that waits on a driver cannot be ended
GONE_S = LEAVE_S + TERMINATE_S + KILL_S  # from Shutdown to giving up
MAX_CALLS = 10_000  # that one replica has yet to answer

ids = itertools.count()  # requests and calls share one sequence, as Failed answers both
Report = Emit | Taken | Stepped | Done | Failed | Dropped
OnChange = Callable[[bool], None]  # a call changed the stage's state; did it also raise?
_OF_REQUESTS = (Done, Emit, Stepped, Taken)


class Listener(Protocol):
    def on_ready(self, ready: Ready) -> None: ...

    def on_message(self, message: Report) -> None: ...

    def on_death(self, error: OmniError) -> None:
        """Called once, whatever the cause, unless the client was closed first."""


class StageClient:
    def __init__(
        self,
        name: str,
        replica: int,
        options: StageOptions,
        threads: int,
        listener: Listener,
        claim: Claim = Claim(),  # noqa: B008
        pins: dict[str, str] | None = None,
    ) -> None:
        self._name = name
        self._label = f"stage {name!r} (replica {replica})"
        self._listener = listener
        self._calls = Calls()
        # Calls, also those that nobody waits for any more, each with its `on_change`.
        self._unanswered: dict[int, OnChange | None] = {}
        self._running = False
        self.exited = asyncio.Event()
        self._link = launch(name, replica, options, threads, self, claim, pins)
        self.codec = self._link.codec

    @property
    def serving(self) -> bool:
        """It has loaded, and there is no sign of its death."""
        return self._link.serving

    @property
    def pids(self) -> list[int]:
        """Of its ranks, on their machines; 0 for one that is not known yet."""
        return self._link.pids

    @property
    def pid(self) -> int:
        return self._link.pids[0]

    def send(self, message: Message) -> None:
        try:
            self._link.send(message)
        except EncodeError as error:
            raise InvalidRequest(f"stage {self._name!r}: {error}", stage=self._name) from None

    def flush(self) -> None:
        self._link.flush()

    async def call(
        self,
        method: str,
        args: list[Any],
        kwargs: Any,
        timeout: float,
        on_change: OnChange | None = None,
        **how: Any,
    ) -> Any:
        """`how` has the optional fields of `Call`."""
        if not self._running:
            raise StageDied(f"{self._label} is not running", stage=self._name)
        if len(self._unanswered) >= MAX_CALLS:
            raise Overloaded(f"{self._label} has {MAX_CALLS} calls to answer", stage=self._name)
        id = next(ids)
        self.send(Call(id, method, args, kwargs, time.time() + timeout, **how))
        self._unanswered[id] = on_change
        try:
            return opened(await self._calls.wait(id, timeout))
        except TimeoutError:
            message = f"{self._label} did not answer {method!r} within {timeout:g} s"
            raise DeadlineExceeded(message, stage=self._name) from None

    def close(self) -> None:
        self._link.close()
        self._end(Aborted("the orchestrator was closed", stage=self._name))

    def kill(self, why: str) -> None:
        """Unless the client was closed, this counts as a death."""
        self._link.kill(why)

    async def wait_for_exit(self) -> None:
        """After `close` or a death."""
        with anyio.move_on_after(GONE_S) as waiting:
            await self.exited.wait()
        if waiting.cancelled_caught:
            log.error("%s, process %d, has outlived SIGKILL", self._label, self.pid)

    def error(self, fault: Fault) -> OmniError:
        return error_of(fault, self._name)

    def on_message(self, message: Message) -> None:
        if isinstance(message, _OF_REQUESTS):
            self._listener.on_message(message)
            return
        match message:
            case Failed(id) | Dropped(id) if id not in self._unanswered:
                self._listener.on_message(message)
            case Reply(id) | Failed(id) | Dropped(id):
                on_change = self._unanswered.pop(id, None)
                if on_change and not isinstance(message, Dropped) and message.changed:
                    on_change(isinstance(message, Failed))
                if isinstance(message, Reply):
                    self._calls.answer(id, message.value)
                elif isinstance(message, Failed):
                    self._calls.fail(id, self.error(message.fault))
            case Ready():
                self._running = True
                self._listener.on_ready(message)

    def on_death(self, error: OmniError) -> None:
        self._end(error)
        self._listener.on_death(error)

    def on_exit(self) -> None:
        self.exited.set()

    def _end(self, error: OmniError) -> None:
        self._running = False
        self._calls.fail_all(lambda: copy_of(error))
