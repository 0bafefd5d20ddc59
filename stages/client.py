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
from ..transport.messages import Dropped, Failed, Fault, Load, Message, Ready, Reply, Report
from ..transport.values.references import dereference
from .launch.link import KILL_S, LEAVE_S, TERMINATE_S, error_of
from .launch.process import log
from .launch.standby import Standby
from .launch.start import launch

GONE_S = LEAVE_S + TERMINATE_S + KILL_S  # From Shutdown to giving up.
MAX_CALLS = 10_000  # Unanswered calls at one replica.
_ANSWERS = frozenset({Reply, Failed, Dropped})  # The last two can also end a request.

ids = itertools.count()  # Requests and calls share one sequence, because `Failed` answers both.
# Called if a call has changed the stage's state. The argument says whether the call also raised.
OnChange = Callable[[bool], None]


class Listener(Protocol):
    """Receives what a client's process reports. The replica's supervisor implements this."""

    on_report: Callable[[Report], None]

    def on_ready(self, ready: Ready) -> None: ...

    def on_death(self, error: OmniError) -> None:
        """Called once, whatever the cause, unless the client was closed first."""


class StageClient:
    """Starts one process of a replica, wherever that runs, and talks to it.

    A request goes out through `send`, and the reports about it go to the listener. A call is
    awaited with `call`. When the process dies, the replica's supervisor makes a new client."""

    def __init__(self, load: Load, listener: Listener, standby: Standby) -> None:
        self._name = load.stage
        self._label = f"stage {load.stage!r} (replica {load.replica})"
        self._listener = listener
        # A call stays here after its caller has given up: its answer may still report a change.
        self._calls: dict[int, tuple[asyncio.Future[Any], OnChange | None]] = {}
        self._running = False
        self.link = launch(load, self._on_message, self._on_death, standby)
        self.codec = self.link.codec
        self.flush = self.link.flush  # Writes the queued messages now.
        self.kill = self.link.kill  # Counts as a death, unless the client was closed.

    def send(self, message: Message) -> None:
        """Queue a message. All that are sent in one turn of the event loop leave in one frame."""
        try:
            self.link.send(message)
        except EncodeError as error:
            raise InvalidRequest(f"stage {self._name!r}: {error}", stage=self._name) from None

    def _on_message(self, message: Any) -> None:
        """Route a message from the process. Most are reports about requests."""
        kind = type(message)  # `match` would cost 3% of a no-op request, as it is slow to miss.
        if kind is Ready:
            self._running = True
            self._listener.on_ready(message)
        elif kind in _ANSWERS and message.id in self._calls:
            self._on_answer(message)
        else:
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

    def _on_death(self, error: OmniError) -> None:
        self._fail_calls(error)
        self._listener.on_death(error)

    def _fail_calls(self, error: OmniError) -> None:
        self._running = False
        for answer, _ in self._calls.values():
            if not answer.done():
                answer.set_exception(copy_of(error))

    async def wait_for_exit(self) -> None:
        """Wait until the process is gone, after `close` or a death."""
        await asyncio.wait([self.link.exited], timeout=GONE_S)
        if not self.link.exited.done():
            log.error("%s, process %d, has outlived SIGKILL", self._label, self.link.pids[0])
