"""Ranks that take part in the same collectives, and what they do when one of them raises."""

import functools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from msgspec import msgpack
from torch import Tensor

from ...transport.errors import StageError
from ..runtime.device.memory import is_out_of_memory

GRACE_S = 5.0  # for the others to raise too, on top of the time that this rank took to
PATIENCE = timedelta(minutes=30)  # of a collective; deaths and errors end the wait much sooner
_BLAME_S = 5.0


class Diverged(BaseException):
    """This rank is no longer in step with the others. Nothing may catch it: they could be waiting
    in a collective, and would take its next one for that."""


def peer_lost(error: Exception) -> NoReturn:
    """The parent is about to end all ranks, and should name the one that went first."""
    time.sleep(_BLAME_S)
    raise Diverged(f"it lost the other ranks: {error}") from error


class ProcessGroup:
    """Every rank of the replica must make each team, with the same partition of all ranks."""

    sections = 0  # that this rank has entered since its last command, in any team

    def __init__(self, partition: list[list[int]]) -> None:
        (self.members,) = (each for each in partition if dist.get_rank() in each)
        self.size, self.rank = len(self.members), self.members.index(dist.get_rank())
        if self.size > 1:
            self.group, _ = dist.new_subgroups_by_enumeration(partition, PATIENCE)
            self._failures, _ = dist.new_subgroups_by_enumeration(partition, PATIENCE, "gloo")

    @contextmanager
    def together(self) -> Iterator[None]:
        """An error gets out only if all members raise here. Success costs no message."""
        ProcessGroup.sections += 1
        section, began = ProcessGroup.sections, time.monotonic()
        try:
            yield
        except Exception as error:
            self.confirm(error, section, began)
            raise

    def confirm(self, error: BaseException, what: int, began: float) -> None:
        if self.size == 1:
            return
        own = torch.tensor([what, is_out_of_memory(error)])
        each = [torch.empty_like(own) for _ in self.members]
        wait_s = GRACE_S + (now := time.monotonic()) - began
        try:
            dist.all_gather(each, own, self._failures, async_op=True).wait(
                timedelta(seconds=wait_s)
            )
        except RuntimeError as trouble:
            if time.monotonic() - now < wait_s:
                peer_lost(trouble)
        else:
            if all(other.equal(own) for other in each):
                return
        raise Diverged(f"it alone raised {type(error).__name__}: {error}") from error

    def raise_any(self, error: Exception | None) -> None:
        """After work that needed no collective: if any member has an error, all raise the same."""
        if not self.most(error is not None):
            return
        own = error and (is_out_of_memory(error), f"{type(error).__name__}: {error}")
        said = [self.share_data(own, member) for member in range(self.size)]
        member, (short, text) = next((n, each) for n, each in enumerate(said) if each)
        raise (MemoryError if short else StageError)(
            f"rank {self.members[member]}: {text}"
        ) from error

    def most(self, value: float) -> float:
        own = torch.tensor(value, dtype=torch.float64)
        dist.all_reduce(own, dist.ReduceOp.MAX, self.group)
        return own.item()

    def gather(self, own: Tensor) -> list[Tensor]:
        """Every member's, all of one shape."""
        own = own.contiguous()
        each = [torch.empty_like(own) for _ in self.members]
        dist.all_gather(each, own, self.group)
        return each

    def share(self, tensor: Tensor, member: int) -> Tensor:
        """That member's, in place of the others' own of the same shape."""
        tensor = tensor.contiguous()
        dist.broadcast(tensor, self.members[member], self.group)
        return tensor

    def share_data(self, value: Any, member: int) -> Any:
        data = msgpack.encode(value) if member == self.rank else b""
        return msgpack.decode(broadcast_bytes(data, self.members[member], self.group))

    def share_tensors(self, own: list[Tensor], member: int, device: torch.device) -> list[Tensor]:
        """That member's, of shapes that the others do not know."""
        forms = self.share_data(_forms(own), member)
        return [
            self.share(x, member) for x in (own if member == self.rank else _empty(forms, device))
        ]

    def send(self, tensors: list[Tensor], member: int) -> None:
        head = torch.frombuffer(bytearray(msgpack.encode(_forms(tensors))), dtype=torch.uint8)
        for each in (torch.tensor(len(head)), head, *tensors):
            dist.send(each.contiguous(), self.members[member], self.group)

    def receive(self, member: int, device: torch.device) -> list[Tensor]:
        def filled(empty: Tensor) -> Tensor:
            dist.recv(empty, self.members[member], self.group)
            return empty

        head = filled(torch.empty(int(filled(torch.tensor(0))), dtype=torch.uint8))
        return [filled(each) for each in _empty(msgpack.decode(head.numpy().data), device)]


@functools.cache
def world() -> ProcessGroup:
    return ProcessGroup([list(range(dist.get_world_size()))])


def agreed(value: float) -> float:
    """A measurement that a decision rests on: the largest of all ranks', if there are several."""
    return world().most(value) if world.cache_info().currsize else value


_HEAD = 256  # most messages fit, and then take one collective


def broadcast_bytes(data: bytes | bytearray, source: int, group: Any) -> bytearray:
    """`data` is read on `source` only."""
    whole = bytearray(len(data).to_bytes(8) + data).ljust(_HEAD)
    dist.broadcast(torch.frombuffer(whole, dtype=torch.uint8, count=_HEAD), source, group)
    end = 8 + int.from_bytes(whole[:8])
    if end > _HEAD:
        whole = whole.ljust(end)
        dist.broadcast(torch.frombuffer(whole, dtype=torch.uint8, offset=_HEAD), source, group)
    return whole[8:end]


def _forms(tensors: list[Tensor]) -> list[tuple[list[int], str]]:
    return [(list(each.shape), str(each.dtype).removeprefix("torch.")) for each in tensors]


def _empty(forms: list[Any], device: torch.device) -> list[Tensor]:
    return [torch.empty(shape, dtype=getattr(torch, kind), device=device) for shape, kind in forms]
