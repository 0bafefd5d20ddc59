"""A stage's loop: receive, schedule, step, report."""

import faulthandler
import signal
import sys
import time
from typing import Any

from ..transport.channel import Channel
from ..transport.codec import EncodeError
from ..transport.errors import InvalidRequest, unknown
from ..transport.messages import (
    Abort,
    Call,
    Done,
    Failed,
    Message,
    Ready,
    Reply,
    Shutdown,
    StageStats,
    Submit,
    Threads,
)
from .engine import Engine, Job, fault_of
from .memory import PeakMemory
from .scheduler import Scheduler


class Worker:
    def __init__(self, channel: Channel, engine: Engine[Any], step_timeout: float | None) -> None:
        self._channel = channel
        self._engine = engine
        self._scheduler = Scheduler(engine.limits)
        self._jobs: dict[int, Job[Any]] = {}
        self._memory = PeakMemory()
        self._announced: Ready | None = None
        self._step_timeout = step_timeout
        if step_timeout:
            # SIGALRM prints where the step is stuck, then ends the process: no GIL is needed.
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            faulthandler.register(signal.SIGALRM, chain=True)

    def serve(self) -> None:
        while True:
            if self._announced is not self._engine.ready:
                self._announced = self._engine.ready
                self._channel.send(self._announced)
            self._channel.flush()
            if (messages := self._channel.receive()) is not None:
                for message in messages:
                    self._handle(message)
            elif batch := self._scheduler.next():
                self._step([self._jobs[id] for id in batch])
            else:
                self._wait()

    def _handle(self, message: Message) -> None:
        match message:
            case Submit():
                self._open(Job(message, self._channel))
            case Abort(id) if id in self._jobs:
                self._close(self._jobs[id])
            case Call() if time.time() < message.deadline:
                self._call(message)
            case Threads(count) if torch := sys.modules.get("torch"):
                torch.set_num_threads(count)
            case Shutdown():
                for job in list(self._jobs.values()):
                    self._close(job)
                sys.exit()

    def _open(self, job: Job[Any]) -> None:
        try:
            self._engine.open(job)
        except Exception as error:
            self._channel.send(Failed(job.id, fault_of(error)))
        else:
            self._jobs[job.id] = job
            self._scheduler.add(job.id, job.need, job.size)

    def _step(self, jobs: list[Job[Any]]) -> None:
        now = time.perf_counter()
        for job in jobs:
            job.started = job.started or now
            job.step_began = now
        self._set_alarm(now)
        try:
            self._engine.step(jobs)
            failure = None
        except Exception as error:
            failure = error
        self._set_alarm(None)
        if failure is not None and len(jobs) > 1:
            for job in jobs:  # find out whose fault it was
                self._step([job])
            return
        for job in jobs:
            job.error = job.error or failure
            job.largest_batch = max(job.largest_batch, len(jobs))
            self._report(job)

    def _wait(self) -> None:
        if self._step_timeout:
            awaiting = (job.step_began for job in self._jobs.values() if job.need is None)
            self._set_alarm(min(awaiting, default=None))
        moved = self._engine.wait(self._channel.fd)
        self._set_alarm(None)
        for job in moved:
            self._report(job)

    def _set_alarm(self, step_began: float | None) -> None:
        if self._step_timeout:
            left = step_began and max(step_began + self._step_timeout - time.perf_counter(), 1e-6)
            signal.setitimer(signal.ITIMER_REAL, left or 0)

    def _report(self, job: Job[Any]) -> None:
        if job.error is None and job.output is None:
            self._scheduler.update(job.id, job.need)
            return
        if job.error is None and job.output is not None:
            started = job.started or job.arrived
            peak = self._engine.device_peak_mb() or self._memory.megabytes()
            run_s = time.perf_counter() - started
            stats = StageStats(started - job.arrived, run_s, job.largest_batch, peak)
            try:
                self._channel.send(
                    Done(job.id, job.output, stats, job.settled_params, job.warnings)
                )
            except EncodeError as error:
                job.error = error
        if job.error is not None:
            self._channel.send(Failed(job.id, fault_of(job.error)))
        self._close(job)

    def _close(self, job: Job[Any]) -> None:
        del self._jobs[job.id]
        self._scheduler.remove(job.id)
        self._engine.close(job)

    def _call(self, call: Call) -> None:
        methods = {"jobs": lambda: len(self._jobs), **self._engine.methods}
        try:
            if call.method not in methods:
                raise InvalidRequest(unknown("method", call.method, methods))
            self._channel.send(Reply(call.id, methods[call.method](*call.args, **call.kwargs)))
        except Exception as error:
            self._channel.send(Failed(call.id, fault_of(error)))
