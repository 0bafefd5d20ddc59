"""The orchestrator's end of one stage process: sends it messages, and routes what comes back."""

import asyncio
import itertools
import time
from collections.abc import Callable
from typing import Any, Protocol

import anyio
from msgspec import structs

from ..transport.calls import Call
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
from ..transport.messages import Dropped, Failed, Fault, Message, Ready, Reply, Report
from ..transport.values.references import dereference
from .launch.link import LEAVE_S, TERMINATE_S, Link, Watcher, error_of
from .launch.process import log
from .launch.ranks import RankGroup

KILL_S = 5.0  # From SIGKILL to giving up. A process that waits on a driver cannot be ended.
GONE_S = LEAVE_S + TERMINATE_S + KILL_S  # From Shutdown to giving up.
MAX_CALLS = 10_000  # Unanswered calls at one replica.

ids = itertools.count()  # Requests and calls share one sequence, because `Failed` answers both.
OnChange = Callable[[bool], None]  # Hears that a call changed the stage, and whether it raised.


class Listener(Protocol):
    """Hears what a client's process reports."""

    on_report: Callable[[Report], None]

    def on_ready(self, ready: Ready) -> None: ...

    def on_death(self, error: OmniError) -> None:
        """Called once, whatever the cause, unless the client was closed first."""


class StageClient:
    """Talks to one process of a replica, wherever that runs. A restart makes a new client.

    Reports about requests go to the listener, and answers to calls go to whoever awaits `call`."""

    def __init__(
        self,
        name: str,
        label: str,
        launch: Callable[[Watcher], Link | RankGroup],
        listener: Listener,
    ) -> None:
        self._name = name
        self._label = label
        self._listener = listener
        # A call stays here after its caller has given up: its answer may still report a change.
        self._calls: dict[int, tuple[asyncio.Future[Any], OnChange | None]] = {}
        self._running = False
        self.exited = asyncio.Event()
        self.link = launch(self)
        self.codec = self.link.codec
        self.flush = self.link.flush
        self.kill = self.link.kill  # Counts as a death, unless the client was closed.

    def send(self, message: Message) -> None:
        """Queue a message. All that are sent in one turn of the event loop leave in one frame."""
        try:
            self.link.send(message)
        except EncodeError as error:
            raise InvalidRequest(f"stage {self._name!r}: {error}", stage=self._name) from None

    def on_message(self, message: Message) -> None:
        match message:
            case Reply(id) | Failed(id) | Dropped(id) if id in self._calls:
                self._on_answer(message)
            case Ready():
                self._running = True
                self._listener.on_ready(message)
            case _ if isinstance(message, Report):
                self._listener.on_report(message)

    async def call(self, call: Call, timeout: float, on_change: OnChange | None = None) -> Any:
        """Send a call, and return its answer or raise its error."""
        if not self._running:
            raise StageDied(f"{self._label} is not running", stage=self._name)
        if len(self._calls) >= MAX_CALLS:
            raise Overloaded(f"{self._label} has {MAX_CALLS} calls to answer", stage=self._name)
        id, answer = next(ids), asyncio.get_running_loop().create_future()
        self.send(structs.replace(call, id=id, deadline=time.time() + timeout))
        self._calls[id] = answer, on_change
        with anyio.move_on_after(timeout):
            return dereference(await answer)
        message = f"{self._label} did not answer {call.method!r} within {timeout:g} s"
        raise DeadlineExceeded(message, stage=self._name)

    def _on_answer(self, message: Reply | Failed | Dropped) -> None:
        answer, on_change = self._calls.pop(message.id)
        if isinstance(message, Dropped):  # The call had expired, so its caller times out.
            return
        if on_change and message.changed:
            on_change(isinstance(message, Failed))
        if answer.done():
            return
        if isinstance(message, Reply):
            answer.set_result(message.value)
        else:
            answer.set_exception(self.error(message.fault))

    def error(self, fault: Fault) -> OmniError:
        """Return the exception for a fault that this stage reported."""
        return error_of(fault, self._name)

    def close(self) -> None:
        """End the process, and fail the calls that wait for it."""
        self.link.close()
        self._fail_calls(Aborted("the orchestrator was closed", stage=self._name))

    def on_death(self, error: OmniError) -> None:
        self._fail_calls(error)
        self._listener.on_death(error)

    def _fail_calls(self, error: OmniError) -> None:
        self._running = False
        for answer, _ in self._calls.values():
            if not answer.done():
                answer.set_exception(copy_of(error))

    def on_exit(self) -> None:
        self.exited.set()

    async def wait_for_exit(self) -> None:
        """Wait until the process is gone, after `close` or a death."""
        with anyio.move_on_after(GONE_S):
            await self.exited.wait()
            return
        log.error("%s, process %d, has outlived SIGKILL", self._label, self.link.pids[0])
