"""A stage's main loop: receive messages, schedule a batch, step the engine, report the results.

A request is opened by `_open`, advanced by `_step` as often as its engine needs, and answered by
`_finish`. After each step, `_report` decides whether the request steps again or is finished.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ...stages.options.common import StageOptions
from ...transport.calls import Control, Rpc
from ...transport.channel import Channel
from ...transport.codec import EncodeError
from ...transport.messages import (
    Abort,
    CallEmit,
    CallRaised,
    CallReturned,
    Credit,
    Done,
    Dropped,
    Failed,
    InputChunks,
    Load,
    Message,
    Preempt,
    Shutdown,
    StageStats,
    Stepped,
    Submit,
    Threads,
)
from ..checkpoints import pins
from .calls.dispatch import CallDispatcher
from .device.errors import check_device
from .device.memory import free_cached_memory, is_out_of_memory, peak_memory_mb
from .engine import Engine, Job
from .faults import fault_of
from .finite import NonFiniteOutput, require_finite
from .outlet import StreamDiverged
from .scheduler import Entry, Scheduler
from .threads import ThreadCount
from .transforms import Transforms
from .watchdog import Watchdog

log = logging.getLogger(__name__)


class Worker:
    """Drives one engine on one thread. Each request is a `Job` from its `Submit` to its end.

    Messages come before steps, so requests join and leave the batch after every step. Every call
    into the engine runs under the watchdog, which enforces `step_timeout`."""

    def __init__(self, channel: Channel, engine: Engine[Any], load: Load) -> None:
        options: StageOptions = load.options
        engine.on_loaded()
        pins.check_local_files(options)  # The files may have been overwritten while they loaded.
        channel.codec.check_audio = lambda audio: require_finite(audio.samples, "the audio")
        self._channel = channel
        self._engine = engine
        self._options = options
        self._jobs: dict[int, Job[Any]] = {}
        self._scheduler = Scheduler(engine.limits, lambda id: self._handle(Preempt(id)))
        self._watchdog = Watchdog(None if options.inline else options.step_timeout)
        self._transforms = Transforms(options, self._watchdog)
        self._threads = ThreadCount()
        self._calls = CallDispatcher(
            channel, engine, load, watchdog=self._watchdog, jobs=self._jobs
        )
        self._serving = True

    def identify(self, identity: Callable[[Engine[Any]], str]) -> None:
        """Work out the `identity` that `Ready` reports. Call this before `serve`."""
        self._calls.identity = identity(self._engine)

    def serve(self) -> None:
        """Serve requests until `Shutdown` arrives."""
        while self._serving:
            self._calls.announce()
            self._advance()
        for job in list(self._jobs.values()):
            self._close(job)
        self._calls.close()
        self._engine.shut_down()

    def _advance(self) -> None:
        """Handle the messages that have arrived, or else take a step, or else wait."""
        self._channel.flush()
        idle = not (self._jobs or self._engine.has_own_work())
        if idle:
            self._watchdog.disarm()
        if (messages := self._channel.receive(block=idle)) is not None:
            for message in messages:
                self._handle(message)
        elif batch := self._scheduler.next():
            self._run(batch)
        else:
            self._wait()

    def _handle(self, message: Message) -> None:
        """Act on one message. `Submit` comes before the `match`, whose class patterns are slow."""
        if type(message) is Submit:
            self._open(Job(message, self._channel))
            return
        match message:
            case CallReturned(id) | CallEmit(id) | CallRaised(id) if id in self._jobs:
                self._engine.on_answer(self._jobs[id], message)
            case InputChunks(id) if id in self._jobs:
                self._feed(self._jobs[id], message)
            case Credit(id, cost) if (job := self._jobs.get(id)) and job.outlet:
                was_full = job.outlet.full
                job.outlet.take_credit(cost)
                if was_full and not job.outlet.full:
                    job.step_began = time.perf_counter()
                    with self._resuming(job):
                        self._engine.unpause(job)
            case Abort(id) if id in self._jobs:
                self._close(self._jobs[id])
                self._channel.send(Dropped(id))
            case Preempt(id):
                with self._resuming(job := self._jobs[id]):
                    self._engine.preempt(job)
            case Threads(count):
                self._threads.set_share(count)
            case Rpc() | Control():
                self._calls.handle(message, message.deadline - time.time())
            case Shutdown():
                self._serving = False

    def _open(self, job: Job[Any]) -> None:
        """Let the engine check a new request, and queue it in the scheduler."""
        try:
            if not job.submit.called:
                job.inputs = self._transforms.apply_all(job.inputs, job.submit.inlet)
            self._watchdog.start(self._options.init_timeout if self._engine.may_warm_up else 0)
            self._engine.open(job)
        except Exception as error:
            self._fail(job, error)
        else:
            self._jobs[job.id] = job
            entry = Entry(
                job.id,
                job.need,
                priority=job.submit.priority,
                alone=job.submit.oom_batch_size > 0,
                adapters=job.adapters,
                tenant=job.tenant,
            )
            self._scheduler.add(entry)
        self._watchdog.stop()

    def _feed(self, job: Job[Any], more: InputChunks) -> None:
        """Give a job more of its streamed input."""
        assert job.inlet is not None and job.submit.inlet is not None
        if job.inlet.starved:
            job.step_began = time.perf_counter()
        with self._resuming(job):
            chunks = [self._transforms.apply(job.submit.inlet, chunk) for chunk in more.chunks]
            job.inlet.put(chunks, more.ended)
            self._engine.on_input(job)

    @contextmanager
    def _resuming(self, job: Job[Any]) -> Iterator[None]:
        """Run the block under the watchdog, and report on the job. An error fails only this job."""
        self._watchdog.start()
        try:
            yield
        except Exception as error:
            job.error = error
        self._watchdog.stop()
        self._report([job])

    def _run(self, batch: list[int]) -> None:
        """Take the step that the scheduler picked. With several ranks, all of them take it."""
        self._threads.before_step()
        self._step([self._jobs[id] for id in batch])

    def _step(self, jobs: list[Job[Any]]) -> int:
        """Step a batch, and report on its jobs.

        After an error, each job steps again alone, so that only the cause fails. After running out
        of memory, each half of the batch steps again. The return value is the size of the largest
        batch that fitted, or 0 if one job was too large even alone."""
        error = self._try_step(jobs)
        if error is None or len(jobs) == 1:
            jobs[0].error = jobs[0].error or error
            self._report(jobs)
            return 0 if jobs[0].error and is_out_of_memory(jobs[0].error) else len(jobs)
        if not is_out_of_memory(error):
            return min([self._step([job]) for job in jobs])
        del error  # Its traceback holds the step's tensors.
        free_cached_memory()
        middle = len(jobs) // 2
        halves = [self._step(jobs[:middle]), self._step(jobs[middle:])]
        fitted = max(halves) if all(halves) else 0
        if fitted:
            self._shrink(len(jobs), fitted)
        return fitted

    def _try_step(self, jobs: list[Job[Any]]) -> Exception | None:
        """Call the engine's `step` once, and return what it raised."""
        began, timed = time.perf_counter(), False
        for job in jobs:
            job.started = job.started or began
            job.step_began = began
            timed |= job.submit.timed
        batch_size = 1 if jobs[0].need and jobs[0].need.minor else len(jobs)
        self._watchdog.start()
        try:
            if annotate := self._calls.profiler.annotate:
                with annotate(len(jobs)):
                    self._engine.step(jobs)
            else:
                self._engine.step(jobs)
        except Exception as error:
            check_device(error)
            return error
        finally:
            self._watchdog.stop()
            if timed:
                self._channel.send(Stepped([job.id for job in jobs], began, time.perf_counter()))
        for job in jobs:
            job.largest_batch = max(job.largest_batch, batch_size)
        return None

    def _shrink(self, too_many: int, fitted: int) -> None:
        """Lower the batch size after running out of memory."""
        log.warning("out of memory with %d requests at once; going on with %d", too_many, fitted)
        self._scheduler.shrink(fitted)

    def _wait(self) -> None:
        """Block until a message arrives, or a job that runs in the background moves on."""
        jobs = self._jobs.values()
        self._watchdog.start_from_oldest(
            job.step_began for job in jobs if job.need is None and not job.waits_for_others
        )
        moved = self._engine.wait(self._channel.fd)
        self._watchdog.stop()
        self._report(moved)

    def _report(self, jobs: list[Job[Any]]) -> None:
        """Schedule each job's next step, or end the job if it has an output or an error."""
        oom = [job for job in jobs if job.error and is_out_of_memory(job.error)]
        running = sum(job.started is not None for job in self._jobs.values()) if oom else 0
        for job in jobs:
            if job.error is None and job.output is None:
                self._scheduler.update(job.id, job.next_need)
            elif running > 1 and job in oom and self._options.retries and not job.inlet:
                # The other jobs may hold the memory, so the orchestrator submits this one again.
                self._close(job)
                self._channel.send(Dropped(job.id, running))
            else:
                self._finish(job)
        for job in jobs:
            if error := job.error:  # Its tracebacks hold the job and its tensors in a cycle.
                error.__traceback__ = error.__context__ = error.__cause__ = None
        if oom:
            free_cached_memory()

    def _finish(self, job: Job[Any]) -> None:
        """Send the job's output or its error, and close it."""
        if job.error is None and job.output is not None:
            started = job.started or job.arrived
            queue_s, run_s = started - job.arrived, time.perf_counter() - started
            peak = self._engine.device_peak_mb() or peak_memory_mb()
            stats = StageStats(queue_s, run_s, job.largest_batch, peak, job.seconds, job.counts)
            done = Done(job.id, job.output, stats, job.settled_params, job.warnings, job.used_seed)
            try:
                if job.outlet:
                    job.outlet.check_complete()
                self._channel.send(done)
            except (EncodeError, StreamDiverged, MemoryError, NonFiniteOutput) as error:
                job.error = error
            if too_many := job.submit.oom_batch_size:  # The job fitted alone, but not in a batch.
                self._shrink(too_many, too_many // 2)
        if job.error is not None:
            self._fail(job, job.error)
        self._close(job)

    def _fail(self, job: Job[Any], error: BaseException) -> None:
        """Send the job's error. If the device is unusable after it, end the process instead."""
        check_device(error)
        self._channel.send(Failed(job.id, fault_of(error)))

    def _close(self, job: Job[Any]) -> None:
        """Free the job's batch slot, and whatever the engine holds for it."""
        del self._jobs[job.id]
        self._threads.request_left = bool(self._jobs)
        self._scheduler.remove(job.id)
        self._watchdog.start()
        self._engine.close(job)
        self._watchdog.stop()
        del job.state
