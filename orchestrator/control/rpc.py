"""Calls a user's own method, by name, on each of a stage's replicas."""

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from ...transport.calls import Rpc
from ...transport.errors import InvalidRequest
from ..config.arguments import checked_integer
from ..pool.change import Change
from ..pool.pool import StagePool


async def rpc(change: Change, api: object, call: Rpc) -> list[Any]:
    """Call a method on all ranks, and return rank 0's answer for each replica.

    The name of a control call, such as "sleep", stands for that method of `api`."""
    if not _is_control(change.pool, call.method):
        return await _send(change, call)
    method: Callable[..., Awaitable[list[Any]]] = getattr(api, call.method)
    args, kwargs = [change.stage, *call.args], call.kwargs | {"timeout": change.timeout}
    try:
        inspect.signature(method).bind(*args, **kwargs)
    except TypeError as error:
        raise InvalidRequest(f"{call.method}: {error}") from None
    return await method(*args, **kwargs)


async def collective_rpc(
    change: Change,
    method: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    *,
    rank: int | None,
    answer_from: int | None,
) -> list[Any]:
    """Call a method on all ranks or on one, and return the answers of all or of one."""
    if _is_control(change.pool, method):
        raise InvalidRequest(f"{method}: reaches every rank by the method of that name")
    if not isinstance(args, list | tuple) or not isinstance(kwargs, Mapping | None):
        raise InvalidRequest("expected a list as `args`, and a mapping as `kwargs`")
    if not all(isinstance(name, str) for name in kwargs or ()):
        raise InvalidRequest("kwargs: its keys are names, so they must be strings")
    last = len(change.pool.ready.ranks) - 1
    if answer_from is not None:
        answer_from = checked_integer("answer_from", answer_from, 0, last)
    if rank is not None:
        rank = checked_integer("rank", rank, 0, last)
        if answer_from not in (None, rank):
            raise InvalidRequest(f"answer_from: only rank {rank} would run the method")
        answer_from = rank
    call = Rpc(method, list(args), dict(kwargs or {}), rank=rank, answer_from=answer_from)
    return await _send(change, call)


async def _send(change: Change, call: Rpc) -> list[Any]:
    """Send an RPC, after draining the stage if its method asks for that."""
    pool, timeout = change.pool, change.timeout
    if not pool.ready.methods.get(call.method):
        await change.wake_if_idle()
        return await pool.replica_set.call(call, timeout)

    async def work() -> list[Any]:
        change.check_awake(call.method)
        async with change.safe_point(drain=True) as replicas:
            pool.desired.model_changes += 1
            return await pool.replica_set.call(call, timeout, replicas)

    return await change.in_turn(work)


def _is_control(pool: StagePool, method: Any) -> bool:
    """Return whether a name is that of a control call. A stage's own method takes precedence."""
    if not isinstance(method, str):
        raise InvalidRequest(f"method: expected a name, got {method!r}")
    return method in pool.ready.controls and method not in pool.ready.methods
