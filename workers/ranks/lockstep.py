"""Keeps a replica's ranks in step. Every rank runs the same worker on the same requests.

Only rank 0 receives requests and schedules. It broadcasts each message and each step to the other
ranks before it takes them itself. Each rank answers calls on its own channel."""

import time
from collections.abc import Callable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, cast

import torch.distributed as dist
from msgspec import structs

from ...transport.calls import Call
from ...transport.channel import Channel
from ...transport.codec import Codec
from ...transport.messages import Failed, Load, Message, Step, Submit
from ..runtime.engine import Engine, Job
from ..runtime.faults import fault_of
from ..runtime.loop import Worker
from ..runtime.transforms import Transforms
from .process_group import Diverged, ProcessGroup, broadcast_bytes, peer_lost, world
from .rendezvous import join, own_device

_NO_TIMEOUT = timedelta(days=20 * 365)  # gloo cannot wait for ever.


def load_rank(channel: Channel, load: Load, engine_class: Callable[..., Engine[Any]]) -> Worker:
    """Join the process group, build this rank's engine, and return its worker."""
    device = own_device(load.options)
    join(channel, load, device)
    engine = engine_class(structs.replace(load.options, device=str(device)), load.threads)
    return (Follower if load.rank else Leader)(channel, engine, load)


class _RankWorker(Worker):
    """What the leader and the followers share.

    A call's `deadline` reaches `_handle` as the seconds that were left by rank 0's clock, so that
    all ranks run the call or none does."""

    def __init__(self, channel: Channel, engine: Engine[Any], load: Load) -> None:
        super().__init__(channel, engine, load)
        self._own_channel = channel
        if load.rank:  # Only rank 0 reports what becomes of requests.
            muted = SimpleNamespace(codec=channel.codec, send=lambda _: None, flush=lambda: None)
            self._channel = cast(Channel, muted)
        self._group = dist.new_group(timeout=_NO_TIMEOUT, backend="gloo")
        self._codec = Codec(local=False)
        self._codec.max_bytes = 2**63  # Every message has passed the channel's limit already.
        # A transform may not be deterministic, so rank 0 runs it before it broadcasts.
        self._transform_inputs = self._transforms.apply_all
        self._transforms = Transforms(structs.replace(load.options, inputs=None), self._watchdog)
        # The loop's response to an error must be the same on all ranks, so they agree on errors.
        engine_open, engine_step = engine.open, engine.step

        def open(job: Job[Any]) -> None:
            with world().together():
                engine_open(job)

        def step(jobs: list[Job[Any]]) -> None:
            began = time.monotonic()
            with world().together():
                engine_step(jobs)
            for job in jobs:
                if job.error:
                    world().confirm(job.error, -1 - job.id, began)

        vars(engine).update(open=open, step=step)

    def serve(self) -> None:
        super().serve()
        raise SystemExit  # Exit at once: torch's own exit would wait for ranks that have gone.

    def _handle(self, message: Message) -> None:
        if not isinstance(message, Call):
            super()._handle(message)
            return
        self._calls.handle(message, message.deadline)
        self._own_channel.flush()
        self._watchdog.start(max(message.deadline, 0))
        try:
            dist.barrier(self._group)  # No rank starts a step while another is still in the call.
        except RuntimeError as error:
            peer_lost(error)
        self._watchdog.stop()

    def _encode(self, message: Message) -> bytearray:
        return self._codec.frame([self._codec.encode(message)])

    def _broadcast(self, frame: bytes | bytearray) -> bytearray:
        """Return rank 0's frame, on every rank."""
        ProcessGroup.sections = 0
        try:
            return broadcast_bytes(frame, 0, self._group)
        except RuntimeError as error:
            peer_lost(error)

    def _marks(self, ids: list[int]) -> list[int]:
        return [self._engine.mark(self._jobs[id]) if id in self._jobs else -1 for id in ids]


class Leader(_RankWorker):
    """The worker of rank 0."""

    def _handle(self, message: Message) -> None:
        if isinstance(message, Submit):
            self._submit(message)
            return
        if isinstance(message, Call):
            message = structs.replace(message, deadline=message.deadline - time.time())
        self._broadcast(self._encode(message))
        super()._handle(message)

    def _submit(self, submit: Submit) -> None:
        self._watchdog.start()
        try:
            inputs = submit.inputs if submit.called else self._transform_inputs(submit.inputs, None)
            frame = self._encode(structs.replace(submit, inputs=inputs))
        except Exception as error:
            self._channel.send(Failed(submit.id, fault_of(error)))
            return
        finally:
            self._watchdog.stop()
        # Rank 0 decodes the frame too, so that its inputs have the same types as the others'.
        super()._handle(self._codec.decode(self._broadcast(frame))[0])

    def _run(self, batch: list[int]) -> None:
        self._broadcast(self._encode(Step(batch, self._marks(batch))))
        super()._run(batch)


class Follower(_RankWorker):
    """The worker of any other rank. It does what rank 0 broadcasts."""

    def _advance(self) -> None:
        self._own_channel.flush()
        while self._own_channel.receive() is not None:  # Takes back its answers' shared memory.
            pass
        self._watchdog.disarm()
        match self._codec.decode(self._broadcast(b""))[0]:
            case Step(ids, marks):
                if self._marks(ids) != marks:
                    raise Diverged("its requests have taken another course than rank 0's")
                self._run(ids)
            case message:
                self._handle(message)
