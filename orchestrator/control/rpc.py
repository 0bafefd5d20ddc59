"""Calls to a running stage's replicas: RPCs, and what the typed calls have in common."""

import inspect
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from typing import Any, TypeVar

from ...transport.errors import ConfigError, InvalidRequest, StageAsleep, a_stage
from ..config.arguments import checked_integer, checked_seconds
from ..pipeline import Pipeline
from ..pool.pool import StagePool
from ..request.runner import RequestRunner
from .change import Change

T = TypeVar("T")


async def rpc(
    pipeline: Pipeline,
    api: object,
    stage: str,
    method: str,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    timeout: float,
) -> list[Any]:
    """Calls a method on each of a stage's replicas, between two of its steps. All of a
    replica's ranks run it, and rank 0 answers."""
    own = pipeline.pool(stage)
    timeout = checked_seconds("timeout", timeout)
    if _is_typed(own, method):
        typed: Callable[..., Awaitable[list[Any]]] = getattr(api, method)
        try:
            inspect.signature(typed).bind(stage, *args, timeout=timeout, **kwargs)
        except TypeError as error:
            raise InvalidRequest(f"{method}: {error}") from None
        return await typed(stage, *args, timeout=timeout, **kwargs)
    return await call(own, method, list(args), kwargs, timeout)


async def collective_rpc(
    pipeline: Pipeline,
    stage: str,
    method: str,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    rank: int | None = None,
    answer_from: int | None = None,
    timeout: float,
) -> list[Any]:
    """As `rpc`, on every rank or only on `rank`. A replica's answer is the list of its ranks'
    answers, unless `rank` or `answer_from` names the one that is wanted."""
    own = pipeline.pool(stage)
    timeout = checked_seconds("timeout", timeout)
    if _is_typed(own, method):
        raise InvalidRequest(f"{method}: reaches every rank by the method of that name")
    if not isinstance(args, list | tuple) or not isinstance(kwargs, Mapping | None):
        raise InvalidRequest("expected a list as `args`, and a mapping as `kwargs`")
    if not all(isinstance(name, str) for name in kwargs or ()):
        raise InvalidRequest("kwargs: its keys are names")
    last = len(own.ready.ranks) - 1
    if answer_from is not None:
        answer_from = checked_integer("answer_from", answer_from, 0, last)
    if rank is not None:
        rank = checked_integer("rank", rank, 0, last)
        if answer_from not in (None, rank):
            raise InvalidRequest(f"answer_from: only rank {rank} would run the method")
        answer_from = rank
    how = {"rank": rank, "answer_from": answer_from}
    return await call(own, method, list(args), dict(kwargs or {}), timeout, **how)


async def call(
    own: StagePool, method: str, args: list[Any], kwargs: Any, timeout: float, **how: Any
) -> list[Any]:
    if not own.ready.methods.get(method):
        return await own.replica_set.call(method, args, kwargs, timeout, **how)

    async def drained(change: Change) -> list[Any]:
        check_awake(own, method)
        async with change.safe_point(drain=True) as replicas:
            own.desired.epoch += 1
            return await own.replica_set.call(method, args, kwargs, timeout, replicas, **how)

    return await in_turn(own, timeout, drained)


def offering(pipeline: Pipeline, name: str, method: str) -> StagePool:
    stage = pipeline.pool(name)
    if method not in stage.ready.controls:
        message = f"stage {name!r}: {a_stage(stage.options.type)} has no {method}"
        raise InvalidRequest(message, stage=name)
    return stage


async def ask(
    stage: StagePool, method: str, args: list[Any], timeout: float, **how: Any
) -> list[Any]:
    """A control that leaves the model as it is, on the replicas that are up."""
    timeout = checked_seconds("timeout", timeout)
    replicas = await Change(stage, timeout).ready()
    return await stage.replica_set.call(method, args, {}, timeout, replicas, control=True, **how)


async def in_turn(
    stage: StagePool, timeout: float, work: Callable[[Change], Coroutine[Any, Any, T]]
) -> T:
    change = Change(stage, checked_seconds("timeout", timeout))
    return await stage.replica_set.in_turn(work(change), change.waiting)


async def passed(stage: StagePool, change: Change, flights: list[RequestRunner]) -> None:
    for flight in flights:
        with change.waiting("the requests that were made before"):
            await flight.passed(stage.name)


def _is_typed(stage: StagePool, method: Any) -> bool:
    """Whether the orchestrator has a method of its own for it."""
    if not isinstance(method, str):
        raise InvalidRequest("method: expected a name")
    return method in stage.ready.controls - stage.ready.methods.keys() and method[0] != "_"


def check_awake(stage: StagePool, method: str) -> None:
    if "weights" in stage.desired.asleep:
        message = f"stage {stage.name!r} is asleep, and {method} needs its weights: call wake_up"
        raise StageAsleep(message, stage=stage.name)


def as_request(locate: Callable[..., str], *args: Any) -> str:
    """Finds a path as a config's is found, but the fault is the caller's."""
    try:
        return locate(*args)
    except ConfigError as error:
        raise InvalidRequest(str(error)) from None
