"""Collectives over a group of ranks, and the rules for an error that only some of them raise."""

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from msgspec import msgpack
from torch import Tensor

from ...transport.errors import StageError
from ..runtime.device.memory import is_out_of_memory

# A rank that raised waits this long for the others to raise too, plus the time that it took itself.
GRACE_S = 5.0
# A death or an error ends the wait for a collective much sooner than this.
TIMEOUT = timedelta(minutes=30)
_PEER_LOST_DELAY_S = 5.0
_HEAD_BYTES = 256  # Most messages fit, and then take a single collective.

Operation = Callable[[Tensor, int, Any], Any]  # `dist.broadcast`, `dist.send` or `dist.recv`


class Diverged(BaseException):
    """This rank is no longer in step with the others.

    Nothing may catch it. The others could be waiting in a collective, and would mistake this rank's
    next collective for that one."""


def peer_lost(error: Exception) -> NoReturn:
    """Raise `Diverged` after a delay, so that the parent blames the rank that died first."""
    time.sleep(_PEER_LOST_DELAY_S)
    raise Diverged(f"it lost the other ranks: {error}") from error


class ProcessGroup:
    """The ranks that take part in the same collectives as this one.

    `partition` divides all of the replica's ranks into such groups. Creating a group is itself a
    collective, so every rank must create it, with the same partition. A `member` argument is an
    index into `members`, as `rank` is."""

    # How many `together` blocks this rank has entered since rank 0's last broadcast, in any group.
    sections = 0

    def __init__(self, partition: list[list[int]]) -> None:
        (self.members,) = (ranks for ranks in partition if dist.get_rank() in ranks)
        self.size, self.rank = len(self.members), self.members.index(dist.get_rank())
        if self.size > 1:
            self.group, _ = dist.new_subgroups_by_enumeration(partition, TIMEOUT)
            # Errors are compared on a second group, as the others may be waiting on the first.
            self._errors, _ = dist.new_subgroups_by_enumeration(partition, TIMEOUT, "gloo")

    @contextmanager
    def together(self) -> Iterator[None]:
        """Let an error out of the block only if all members raise in it. Success sends nothing."""
        ProcessGroup.sections += 1
        section, began = ProcessGroup.sections, time.monotonic()
        try:
            yield
        except Exception as error:
            self.confirm(error, section, began)
            raise

    def confirm(self, error: BaseException, section: int, began: float) -> None:
        """Raise `Diverged` unless all members failed in `section`, all or none out of memory."""
        if self.size == 1:
            return
        report = torch.tensor([section, is_out_of_memory(error)])
        reports = [torch.empty_like(report) for _ in self.members]
        gathering = dist.all_gather(reports, report, self._errors, async_op=True)
        try:
            gathering.wait(timedelta(seconds=GRACE_S + time.monotonic() - began))
            if all(other.equal(report) for other in reports):
                return
        except RuntimeError as cause:
            # A broken connection completes the collective, and a timeout leaves it pending.
            if gathering.is_completed():
                peer_lost(cause)
        raise Diverged(f"it alone raised {type(error).__name__}: {error}") from error

    def raise_any(self, error: Exception | None) -> None:
        """Raise the first failed member's error on all members, after work with no collective."""
        if not self.all_reduce_max(error is not None):
            return
        report = error and (is_out_of_memory(error), f"{type(error).__name__}: {error}")
        for member, rank in enumerate(self.members):
            data = msgpack.encode(report) if member == self.rank else b""
            if failure := msgpack.decode(broadcast_bytes(data, rank, self.group)):
                out_of_memory, text = failure
                kind = MemoryError if out_of_memory else StageError
                raise kind(f"rank {rank}: {text}") from error

    def all_reduce_max(self, value: float) -> float:
        tensor = torch.tensor(value, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.group)
        return tensor.item()

    def all_gather(self, tensor: Tensor) -> list[Tensor]:
        """Return every member's tensor. All must have the same shape."""
        tensor = tensor.contiguous()
        tensors = [torch.empty_like(tensor) for _ in self.members]
        dist.all_gather(tensors, tensor, self.group)
        return tensors

    def broadcast(self, tensor: Tensor, member: int) -> Tensor:
        """Return `member`'s tensor. The others pass one of the same shape, to be overwritten."""
        tensor = tensor.contiguous()
        dist.broadcast(tensor, self.members[member], self.group)
        return tensor

    def transfer(
        self, operation: Operation, member: int, tensors: list[Tensor], device: torch.device
    ) -> list[Tensor]:
        """Broadcast, send or receive tensors whose shapes only the sender knows.

        `member` is the source of a broadcast, and otherwise the peer. A receiver's `tensors` are
        ignored, and it gets the sender's on `device`."""
        peer = self.members[member]
        if operation is dist.send or member == self.rank:
            tensors = [tensor.contiguous() for tensor in tensors]
            specs = [(list(x.shape), str(x.dtype).removeprefix("torch.")) for x in tensors]
            broadcast_bytes(msgpack.encode(specs), peer, self.group, operation)
        else:
            specs = msgpack.decode(broadcast_bytes(b"", peer, self.group, operation))
            tensors = [torch.empty(s, dtype=getattr(torch, d), device=device) for s, d in specs]
        for tensor in tensors:
            operation(tensor, peer, self.group)
        return tensors


@functools.cache
def world() -> ProcessGroup:
    """Return the group of all of the replica's ranks."""
    return ProcessGroup([list(range(dist.get_world_size()))])


def agreed(value: float) -> float:
    """Return the largest of all ranks' measurements, so that all ranks decide the same from it."""
    return world().all_reduce_max(value) if world.cache_info().currsize else value


def broadcast_bytes(
    data: bytes | bytearray, peer: int, group: Any, operation: Operation = dist.broadcast
) -> bytearray:
    """Return the sender's `data`, of any length. A receiver passes no bytes.

    `peer` is a global rank: the source of a broadcast, or the other end of a send or a receive."""
    buffer = bytearray(len(data).to_bytes(8) + data).ljust(_HEAD_BYTES)
    operation(torch.frombuffer(buffer, dtype=torch.uint8, count=_HEAD_BYTES), peer, group)
    end = 8 + int.from_bytes(buffer[:8])
    if end > _HEAD_BYTES:
        buffer = buffer.ljust(end)
        operation(torch.frombuffer(buffer, dtype=torch.uint8, offset=_HEAD_BYTES), peer, group)
    return buffer[8:end]
