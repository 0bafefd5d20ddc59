"""A stage's loop: receive, schedule, step, report."""

import logging
import os
import time
from collections.abc import Callable
from typing import Any

from msgspec import structs

from ...stages.options.common import StageOptions
from ...transport.channel import Channel
from ...transport.codec import EncodeError
from ...transport.errors import ConfigError, InvalidRequest, unknown
from ...transport.messages import (
    Abort,
    Call,
    Credit,
    Done,
    Dropped,
    Failed,
    InputChunks,
    Message,
    Ready,
    Reply,
    Shutdown,
    StageStats,
    Stepped,
    Submit,
    Threads,
)
from ..checkpoints import pins
from .calls.extension import extend
from .calls.file_sync import FileStore
from .calls.profiler import Profiler
from .calls.state_digest import state_digest
from .device.errors import check_device
from .device.memory import PeakMemory, give_back, is_out_of_memory
from .engine import Engine, Job, fault_of
from .finite import NonFiniteOutput, require_finite
from .outlet import Contradiction
from .scheduler import Scheduler
from .threads import ThreadCount
from .transforms import Transforms
from .watchdog import Watchdog

log = logging.getLogger(__name__)


class Worker:
    def __init__(
        self,
        channel: Channel,
        engine: Engine[Any],
        options: StageOptions,
        stage: str = "",
        replica: int = 0,
        rank: int = 0,
    ) -> None:
        engine.on_loaded()
        pins.check_local_files(options)  # they may have been written while they loaded
        channel.codec.check_audio = lambda audio: require_finite(audio.samples, "the audio")
        self._channel = channel
        self._engine = engine
        self._rank = rank
        self._options = options
        self._scheduler = Scheduler(engine.limits)
        self._watchdog = Watchdog(None if options.inline else options.step_timeout)
        self._jobs: dict[int, Job[Any]] = {}
        self._transforms = Transforms(options)
        self._memory = PeakMemory()
        self._threads = ThreadCount()
        self._announced: Ready | None = None
        self._serving = True
        self._profiler = Profiler(stage, replica, rank)
        self._depot = FileStore()
        self._controls = {**self._profiler.controls, **self._depot.controls, **engine.controls}
        self._methods = {"jobs": lambda: len(self._jobs), **engine.methods}
        self._drains = dict.fromkeys(self._methods, False)
        self._changeable = dict.fromkeys(engine.methods, engine.rpc_state())  # by each method
        if options.worker_extension:
            taken = self._methods.keys() | self._controls.keys()
            for name, method, drain, extension in extend(options, engine, stage, replica, rank):
                if name in taken:
                    raise ConfigError(f"worker_extension: the stage has a method {name!r} already")
                self._methods[name], self._drains[name] = method, drain
                self._changeable[name] = None if drain else extension

    def serve(self) -> None:
        while self._serving:
            self._announce()
            self._channel.flush()
            idle = not (self._jobs or self._engine.has_own_work())
            if idle:
                self._watchdog.rest()
            if (messages := self._channel.receive(idle)) is not None:
                for message in messages:
                    self._handle(message)
            elif batch := self._scheduler.next():
                self._run(batch)
            else:
                self._wait()
        self._leave()

    def _run(self, batch: list[int]) -> None:
        if self._threads.share:
            self._threads.before_step()
        self._step([self._jobs[id] for id in batch])

    def _leave(self) -> None:
        for job in list(self._jobs.values()):
            self._close(job)
        self._profiler.stop()
        self._depot.close()
        self._engine.shut_down()

    def _announce(self) -> None:
        if self._announced is not self._engine.ready:
            ready = self._announced = self._engine.ready
            completed = structs.replace(
                ready,
                methods=self._drains,
                controls=frozenset(self._controls),
                ranks=[(os.getpid(), ready.weight_bytes)],
                pins=pins.current(),
            )
            self._channel.send(completed)

    def _handle(self, message: Message) -> None:
        if isinstance(message, Submit):
            self._open(Job(message, self._channel))
            return
        match message:
            case InputChunks(id) if id in self._jobs:
                self._supply(self._jobs[id], message)
            case Credit(id, cost) if (job := self._jobs.get(id)) and job.outlet:
                was_full = job.outlet.full
                job.outlet.take_credit(cost)
                if was_full and not job.outlet.full:
                    job.step_began = time.perf_counter()
                    self._engine.unpause(job)
                    self._scheduler.update(id, job.need)
            case Abort(id) if id in self._jobs:
                self._close(self._jobs[id])
                self._channel.send(Dropped(id))
            case Call():
                self._call(message, message.deadline - time.time())
            case Threads(count):
                self._threads.set_share(count)
            case Shutdown():
                self._serving = False

    def _open(self, job: Job[Any]) -> None:
        self._watchdog.start(self._options.init_timeout)  # a first request may be the warm-up
        try:
            job.inputs = self._transforms.of_inputs(job.inputs, job.submit.inlet)
            self._engine.open(job)
        except Exception as error:
            check_device(error)
            self._channel.send(Failed(job.id, fault_of(error)))
        else:
            self._jobs[job.id] = job
            priority, alone = job.submit.priority, job.crowd > 0
            self._scheduler.add(
                job.id,
                job.need,
                job.size,
                priority,
                alone=alone,
                adapters=job.adapters,
                tenant=job.tenant,
            )
        self._watchdog.stop()

    def _supply(self, job: Job[Any], more: InputChunks) -> None:
        assert job.inlet is not None and job.submit.inlet is not None
        if job.inlet.starved:
            job.step_began = time.perf_counter()
        self._watchdog.start()
        try:
            pieces = [self._transforms.of(job.submit.inlet, piece) for piece in more.pieces]
            job.inlet.put(pieces, more.ended)
            self._engine.on_input(job)
        except Exception as error:
            job.error = error
        self._watchdog.stop()
        self._report([job])

    def _step(self, jobs: list[Job[Any]]) -> int:
        """Returns the most of these jobs that took the step together; 0 if one was too large even
        by itself, which says nothing of the others."""
        now, timed = time.perf_counter(), False
        for job in jobs:
            job.started = job.started or now
            job.step_began = now
            timed |= job.submit.timed
        shared = 1 if jobs[0].need and jobs[0].need.minor else len(jobs)
        self._watchdog.start()
        try:
            with self._profiler.mark(len(jobs)):
                self._engine.step(jobs)
            failure = None
        except Exception as error:
            check_device(error)
            failure = error
        self._watchdog.stop()
        if timed:
            self._channel.send(Stepped([job.id for job in jobs], now, time.perf_counter()))
        if failure is None or len(jobs) == 1:
            for job in jobs:
                job.error = job.error or failure
                job.largest_batch = max(job.largest_batch, shared)
            self._report(jobs)
            return 0 if jobs[0].error and is_out_of_memory(jobs[0].error) else len(jobs)
        if not is_out_of_memory(failure):
            return min([self._step([job]) for job in jobs])  # find out whose fault it was
        del failure  # its traceback holds the step's tensors
        give_back()
        middle = len(jobs) // 2
        halves = [self._step(jobs[:middle]), self._step(jobs[middle:])]
        fit = min(halves) and max(halves)
        if fit:
            self._shrink(len(jobs), fit)
        return fit

    def _shrink(self, crowd: int, fit: int) -> None:
        log.warning("out of memory with %d requests at once; going on with %d", crowd, fit)
        self._scheduler.shrink(fit)

    def _wait(self) -> None:
        jobs = self._jobs.values()
        self._watchdog.start_from_oldest(
            job.step_began for job in jobs if job.need is None and not job.waits_for_others
        )
        moved = self._engine.wait(self._channel.fd)
        self._watchdog.stop()
        self._report(moved)

    def _report(self, jobs: list[Job[Any]]) -> None:
        short = [job for job in jobs if job.error and is_out_of_memory(job.error)]
        crowd = sum(job.started is not None for job in self._jobs.values()) if short else 0
        for job in jobs:
            if job.error is None and job.output is None:
                self._scheduler.update(job.id, job.next_need)
            elif crowd > 1 and job in short and self._options.retries and not job.inlet:
                self._close(job)  # the memory may be what the others hold
                self._channel.send(Dropped(job.id, crowd))
            else:
                self._finish(job)
        for job in short:
            job.error = MemoryError()  # in place of one that holds tensors
        if short:
            give_back()

    def _finish(self, job: Job[Any]) -> None:
        if job.error is None and job.output is not None:
            started = job.started or job.arrived
            peak = self._engine.device_peak_mb() or self._memory.megabytes()
            run_s = time.perf_counter() - started
            stats = StageStats(
                started - job.arrived, run_s, job.largest_batch, peak, job.seconds, job.counts
            )
            try:
                if job.outlet:
                    job.outlet.check_complete()
                self._channel.send(
                    Done(job.id, job.output, stats, job.settled_params, job.warnings)
                )
            except (EncodeError, Contradiction, MemoryError, NonFiniteOutput) as error:
                job.error = error
            if job.crowd:
                self._shrink(job.crowd, job.crowd // 2)
        if job.error is not None:
            check_device(job.error)
            self._channel.send(Failed(job.id, fault_of(job.error)))
        self._close(job)

    def _close(self, job: Job[Any]) -> None:
        del self._jobs[job.id]
        self._threads.handed_on = bool(self._jobs)
        self._scheduler.remove(job.id)
        self._watchdog.start()
        self._engine.close(job)
        self._watchdog.stop()
        del job.state

    def _call(self, call: Call, left: float) -> None:
        if left <= 0:
            self._channel.send(Dropped(call.id))
            return
        methods = self._controls if call.control else self._methods
        if call.control and not call.method.startswith("_"):  # new weights have all arrived
            self._channel.codec.borrower.close()  # or their shared memory would stay mapped
        self._watchdog.start(left)
        owner = None if call.control else self._changeable.get(call.method)
        before = state_digest(owner)

        def changed() -> bool:
            declared = not call.control and self._drains.get(call.method, False)
            return declared or state_digest(owner) != before

        try:
            if call.method not in methods:
                public = (name for name in self._controls if not name.startswith("_"))
                raise InvalidRequest(unknown("method", call.method, {*methods, *public}))
            answer = self._answer(call, methods[call.method])
            self._announce()  # the caller may rely on what its call has changed
            self._channel.send(Reply(call.id, answer, changed()))
        except Exception as error:
            check_device(error)
            self._channel.send(Failed(call.id, fault_of(error), changed()))
        self._watchdog.stop()

    def _answer(self, call: Call, method: Callable[..., Any]) -> Any:
        if call.rank not in (None, self._rank):
            if self._drains.get(call.method):  # what one rank's caches drop, all must
                with self._engine.changing():
                    pass
            return None
        answer = method(*self._depot.found(call.args) if call.carried else call.args, **call.kwargs)
        if call.answer_from is None:
            return [answer]
        return answer if call.answer_from == self._rank else None
