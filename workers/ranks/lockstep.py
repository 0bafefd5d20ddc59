"""Every rank runs the same worker on the same requests. Rank 0 alone reads the channel and
schedules; it broadcasts each message and each step before it takes it."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, cast

import torch.distributed as dist
from msgspec import structs

from ...stages.options.common import ModelOptions, StageOptions
from ...transport.channel import Channel
from ...transport.codec import Codec
from ...transport.messages import Call, Dropped, Failed, Load, Message, Ready, Reply, Step, Submit
from ..runtime.engine import Engine, Job, fault_of
from ..runtime.loop import Worker
from ..runtime.transforms import Transforms
from .process_group import Diverged, ProcessGroup, broadcast_bytes, peer_lost, world
from .rendezvous import join, own_device

_IDLE = timedelta(days=20 * 365)  # gloo has no "never"


def load_rank(
    channel: Channel,
    load: Load,
    options: StageOptions,
    kind: Callable[[Any, int], Engine[Any]],
    next_message: Callable[[], Message | None],
) -> Worker:
    assert isinstance(options, ModelOptions)
    device = own_device(options)
    join(channel, load.rank, options, device, next_message)
    engine = kind(structs.replace(options, device=str(device)), load.threads)
    if load.rank == 0:
        return Leader(channel, engine, options, load)
    return Follower(cast(Channel, _AnswersOnly(channel)), engine, options, load)


class _Rank(Worker):
    def __init__(
        self, channel: Channel, engine: Engine[Any], options: StageOptions, load: Load
    ) -> None:
        super().__init__(channel, engine, options, load.stage, load.replica, load.rank)
        self._commands = dist.new_group(timeout=_IDLE, backend="gloo")
        self._codec = Codec(local=False)
        self._codec.max_bytes = 2**63  # it has passed the channel's limit
        # A transform need not give the same twice, so rank 0 runs it before it broadcasts.
        self._transform = self._transforms.of_inputs
        self._transforms = Transforms(structs.replace(options, inputs=None))
        # What the loop does about an error, it must do on all ranks or on none.
        stock_open, stock_step = engine.open, engine.step

        def open(job: Job[Any]) -> None:
            with world().together():
                stock_open(job)

        def step(jobs: list[Job[Any]]) -> None:
            began = time.monotonic()
            with world().together():
                stock_step(jobs)
            for job in jobs:
                if job.error:
                    world().confirm(job.error, -1 - job.id, began)

        vars(engine).update(open=open, step=step)

    def _broadcast(self, frame: bytes | bytearray) -> bytearray:
        ProcessGroup.sections = 0
        try:
            return broadcast_bytes(frame, 0, self._commands)
        except RuntimeError as error:
            peer_lost(error)

    def _marks(self, ids: list[int]) -> list[int]:
        return [self._engine.mark(self._jobs[id]) if id in self._jobs else -1 for id in ids]

    def _call(self, call: Call, left: float) -> None:
        super()._call(call, left)
        self._channel.flush()
        self._watchdog.start(max(left, 0))
        try:
            dist.barrier(self._commands)  # none starts a step while another is still at the call
        except RuntimeError as error:
            peer_lost(error)
        self._watchdog.stop()

    def _leave(self) -> None:
        super()._leave()
        raise SystemExit  # at once: torch's own exit would wait for ranks that have gone


class Leader(_Rank):
    def _tell(self, message: Message) -> None:
        self._broadcast(self._codec.frame([self._codec.encode(message)]))

    def _handle(self, message: Message) -> None:
        if isinstance(message, Call):  # by its clock alone, so all run it or none does
            left = message.deadline - time.time()
            self._tell(structs.replace(message, deadline=left))
            self._call(message, left)
        elif isinstance(message, Submit):
            self._submit(message)
        else:
            self._tell(message)
            super()._handle(message)

    def _submit(self, submit: Submit) -> None:
        self._watchdog.start()
        try:
            submit = structs.replace(submit, inputs=self._transform(submit.inputs, None))
            frame = self._codec.frame([self._codec.encode(submit)])
        except Exception as error:
            self._channel.send(Failed(submit.id, fault_of(error)))
            return
        finally:
            self._watchdog.stop()
        super()._handle(self._codec.decode(self._broadcast(frame))[0])  # as the others get it

    def _run(self, batch: list[int]) -> None:
        self._tell(Step(batch, self._marks(batch)))
        super()._run(batch)


class Follower(_Rank):
    def serve(self) -> None:
        while self._serving:
            self._announce()
            self._channel.flush()
            self._watchdog.rest()
            match self._codec.decode(self._broadcast(b""))[0]:
                case Step(ids, marks):
                    if self._marks(ids) != marks:
                        raise Diverged("its requests have taken another course than rank 0's")
                    self._run(ids)
                case Call() as call:
                    cast(_AnswersOnly, self._channel).call = call.id
                    self._call(call, call.deadline)
                case message:
                    self._handle(message)
        self._leave()


class _AnswersOnly:
    """A follower's channel: what becomes of requests is for rank 0 to report."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._unflushed = False
        self.codec = channel.codec
        self.call: int | None = None

    def send(self, message: Message) -> None:
        answers = isinstance(message, Reply | Failed | Dropped) and message.id == self.call
        if answers or isinstance(message, Ready):
            self._channel.send(message)
            self._unflushed, self.call = True, None if answers else self.call

    def flush(self) -> None:
        if self._unflushed:
            self._unflushed = False
            self._channel.flush()
            while self._channel.receive() is not None:  # takes back its shared memory
                pass
