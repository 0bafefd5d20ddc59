"""Records a forward's operators once, and replays them without Python, as a CUDA graph does.

Views cost nothing in a replay, because their addresses are known. Common arithmetic becomes native
instructions, and any other operator is called through torch between two runs of those."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ...nested import leaves, map_leaves
from .library import RECORDER, Instruction, Kernel, encode, run

aten = torch.ops.aten
_ALLOCATIONS = (aten.empty, aten.new_empty, aten.empty_like, aten.empty_strided)
_UNPREDICTABLE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class _Call(NamedTuple):
    """A call of a torch operator or, if `operator` is None, a native instruction."""

    operator: Any
    args: Any
    kwargs: dict[str, Any]
    created: list[Tensor]  # The outputs that have memory of their own.


class _Recorder(TorchDispatchMode):
    """Lists the calls that write to memory. It keeps every tensor, so addresses stay unique."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[_Call] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func._can_decompose():  # Only its parts show whether it copies, or reads a value.
            with self:
                return func.decompose(*args, **kwargs or {})
        output = func(*args, **kwargs or {})
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return output
        given = leaves((args, kwargs), Tensor)
        by_position = func is aten.index.Tensor and all(t.dtype != torch.bool for t in given)
        if types or not (by_position or _UNPREDICTABLE.isdisjoint(func.tags)):
            raise RuntimeError(f"{func} cannot be recorded")
        known = set(map(_address, given))
        created = [each for each in leaves(output, Tensor) if _address(each) not in known]
        if created or func._schema.is_mutable:
            # Aliases, because the model may change a tensor's shape in place.
            own = map_leaves((args, kwargs or {}, created), aten.alias.default, Tensor)
            self.calls.append(_Call(func, *own))
        return output

    def add_instruction(self, instruction: Instruction) -> None:
        self.calls.append(_Call(None, map_leaves(instruction, Tensor.detach, Tensor), {}, []))


def capture(step: Callable[[], Tensor], rows: int) -> Callable[[int], Tensor]:
    """Record `step`, a forward of `rows` tokens, and return a function that replays it.

    The function takes the number of rows that matter, and skips the costly work for the rest."""
    recorder = _Recorder()
    token = RECORDER.set(recorder.add_instruction)
    try:
        with recorder:
            result = step()
    finally:
        RECORDER.reset(token)
    calls = _reusing_memory(recorder.calls, result := result.detach())
    lowered = [each for call in calls for each in _lowered(call, rows)]
    segments: list[Callable[[int], None]] = []
    for in_python, parts in groupby(lowered, lambda each: isinstance(each, _Call)):
        if in_python:
            segments += [partial(_call_again, call) for call in parts]
        else:
            segments.append(partial(run, b"".join(map(encode, parts))))

    def replay(live_rows: int, keep_alive: object = lowered) -> Tensor:
        for segment in segments:
            segment(live_rows)
        return result

    return replay


def _reusing_memory(calls: list[_Call], result: Tensor) -> list[_Call]:
    """Move each created tensor into the memory of one that is no longer read.

    A step then works within the CPU's cache. The recorded tensors are changed in place."""
    tensors = [[(each, _address(each)) for each in leaves(call[1:], Tensor)] for call in calls]
    last_use = {address: at for at, own in enumerate(tensors) for _, address in own}
    homes: dict[int, Any] = {}
    free: dict[int, list[Any]] = defaultdict(list)  # Storages, by size.
    for at, call in enumerate(calls):
        for storage in map(Tensor.untyped_storage, call.created):
            if storage.data_ptr() not in (0, _address(result)):
                homes[storage.data_ptr()] = (free[len(storage)] or [storage]).pop()
        for each, address in tensors[at]:
            if address in homes:
                each.set_(homes[address], each.storage_offset(), each.shape, each.stride())
        for address in {address for _, address in tensors[at]} & homes.keys():
            if last_use[address] == at:
                free[len(homes[address])].append(homes.pop(address))
    return calls


def _lowered(call: _Call, rows: int) -> list[Any]:
    """Return the instructions that do a call's work, or else the call itself."""
    if call.operator is None:
        kernel, y, *fields = call.args
        if kernel == Kernel.ATTENTION or y.shape[:-1] == (1, rows):
            fields[0] = True  # `padded`
        return [(kernel, y, *fields)]
    if call.operator.overloadpacket in _ALLOCATIONS:
        return []
    plain = all(t.dtype == torch.float32 and t.ndim <= 4 for t in leaves(call[1:], Tensor))
    return (plain and call.created and list(_arithmetic(call))) or [call]


def _arithmetic(call: _Call) -> Iterator[Instruction]:
    y = call.created[0]
    match call.operator.overloadpacket, *call.args:
        case aten.add, a, b if not call.kwargs:
            yield _elementwise(Kernel.ADD, y, a, b)
        case aten.mul, a, b:
            yield _elementwise(Kernel.MUL, y, a, b)
        case aten.neg, a:
            yield _elementwise(Kernel.MUL, y, a, -1)
        case aten.pow, a, int(2) | float(2):
            yield _elementwise(Kernel.MUL, y, a, a)
        case aten.rsqrt, a:
            yield _elementwise(Kernel.RSQRT, y, a, a)
        case aten.silu, a:
            yield _elementwise(Kernel.SILU, y, a, a)
        case aten.mean, a, [-1], True:
            yield _elementwise(Kernel.MEAN, y.expand_as(a), a, a)
        case aten.clone, a:
            yield _elementwise(Kernel.COPY, y, a, a)
        case aten.cat, parts, dim if all(part.ndim == y.ndim for part in parts):
            for target, part in zip(
                y.split([p.shape[dim] for p in parts], dim), parts, strict=True
            ):
                yield _elementwise(Kernel.COPY, target, part, part)


def _elementwise(kernel: Kernel, y: Tensor, a: Tensor | float, b: Tensor | float) -> Instruction:
    shape = (1,) * (4 - y.ndim) + y.shape
    operands = [torch.as_tensor(each, dtype=y.dtype).expand(shape) for each in (y, a, b)]
    return kernel, *operands, *shape, *(stride for each in operands for stride in each.stride())


def _call_again(call: _Call, _live_rows: int) -> None:
    output = call.operator(*call.args, **call.kwargs)
    for target, new in zip(call.created, leaves(output, Tensor), strict=False):
        target.copy_(new)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
