"""The handles through which a function calls the stages in its `calls`.

A call goes to the orchestrator, which queues it at the callee like any other request.
orchestrator/pool/calls.py is the other end."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from ...stages.options.outputs import rebuilt
from ...transport import errors
from ...transport.codec import EncodeError
from ...transport.errors import Aborted, InvalidRequest, OmniError, StageError
from ...transport.messages import (
    CALL_WINDOW,
    CallCredit,
    CallEmit,
    CallRaised,
    CancelCall,
    StageDone,
    StageEvent,
    StartCall,
    ToCaller,
)
from ..runtime.engine import Job

_numbers = itertools.count()  # Unique in the process, because a retry keeps its job's id.


class JobCalls:
    """One job's open calls, each with a queue of the messages that have come for it.

    `wake` makes the worker send what has been queued. The worker's watchdog counts from
    `job.step_began`. While the job awaits a call, that is kept `grace_s` ahead of the present."""

    def __init__(self, job: Job[Any], wake: Callable[[], None], grace_s: float) -> None:
        self._job: Job[Any] | None = job
        self._wake = wake
        self._grace_s = grace_s
        self._loop = asyncio.get_event_loop()
        self._open: dict[int, asyncio.Queue[ToCaller | None]] = {}
        self._waiters = 0

    def start(self, stage: str, arguments: dict[str, Any], *, stream: bool) -> int:
        """Send a call, and return its number."""
        job, number, digest = self._running_job(), next(_numbers), 0
        if asyncio.get_running_loop() is not self._loop:
            raise StageError(f"the handle of {stage!r} works only on the function's own event loop")
        if stage in job.submit.seeded_calls:
            _, digest = job.channel.codec.measure(sorted(arguments.items()), 0)
        try:
            job.channel.send(StartCall(job.id, number, stage, arguments, stream, digest))
        except EncodeError as error:
            raise InvalidRequest(f"stage {stage!r}: {error}", stage=stage) from None
        self._open[number] = asyncio.Queue()
        self._wake()
        return number

    def put(self, message: ToCaller) -> None:
        if queue := self._open.get(message.call):
            queue.put_nowait(message)

    async def next(self, number: int) -> CallEmit | StageDone:
        """Wait for a call's next event or its end, and raise its error."""
        job = self._running_job()
        self._waiters += 1
        self.excuse()
        try:
            message = await self._open[number].get()
        finally:
            self._waiters -= 1
            job.step_began = time.perf_counter() + (self._grace_s if self._waiters else 0)
        if message is None:
            raise asyncio.CancelledError
        if isinstance(message, CallEmit):
            return message
        self._open.pop(number, None)
        if isinstance(message, CallRaised):
            fault = message.fault
            kind: type[OmniError] = getattr(errors, fault.kind)
            raise kind(fault.message, stage=message.stage, traceback=fault.traceback)
        output = rebuilt(message.shape, message.output)
        return StageDone(message.stage, output, message.stats, message.params)

    async def events(self, number: int) -> AsyncIterator[StageEvent | StageDone]:
        credit = 0
        while isinstance(message := await self.next(number), CallEmit):
            if message.cost - credit >= CALL_WINDOW // 2:
                credit, job = message.cost, self._running_job()
                job.channel.send(CallCredit(job.id, number, credit))
                self._wake()
            yield message.event
        yield message

    def cancel(self, number: int) -> None:
        """Stop a call, unless it has ended."""
        if (queue := self._open.pop(number, None)) and self._job:
            queue.put_nowait(None)
            self._job.channel.send(CancelCall(self._job.id, number))
            self._wake()

    def excuse(self) -> None:
        """Restart the job's `step_timeout` if it is waiting for a call."""
        if self._waiters and self._job:
            self._job.step_began = time.perf_counter() + self._grace_s

    def close(self) -> None:
        """Cancel the tasks that still wait for a call. The orchestrator stops the calls."""
        self._job = None
        while self._open:
            self._open.popitem()[1].put_nowait(None)

    def _running_job(self) -> Job[Any]:
        if self._job is None:
            raise Aborted("a handle was used after its request had ended")
        return self._job


@dataclass(frozen=True)
class Handle:
    """A `StageHandle`: calls one stage, on behalf of one request."""

    stage: str
    _calls: JobCalls

    async def __call__(self, /, **arguments: Any) -> Any:
        number = self._calls.start(self.stage, arguments, stream=False)
        try:
            done = await self._calls.next(number)
        finally:
            self._calls.cancel(number)
        assert isinstance(done, StageDone)
        return done.output

    @asynccontextmanager
    async def stream(
        self, /, **arguments: Any
    ) -> AsyncIterator[AsyncIterator[StageEvent | StageDone]]:
        number = self._calls.start(self.stage, arguments, stream=True)
        try:
            yield self._calls.events(number)
        finally:
            self._calls.cancel(number)
