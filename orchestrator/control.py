"""The calls that change a running stage: adapters, sleep, weights and its pipeline."""

import inspect
import math
import os
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import anyio.to_thread

from ..stages.lora import Lora
from ..stages.options import located_code, located_model
from ..transport.errors import ConfigError, InvalidRequest, StageAsleep, unknown
from .arguments import checked_integer, checked_seconds
from .change import Change
from .flight import Flight, numbers
from .profiling import Profiling
from .record import TAGS, AddedLora
from .results import PipelineSwap, SleepAck, WeightUpdate
from .spool import copy_adapter
from .stage import Stage
from .weights import WeightSource, spool_weights

T = TypeVar("T")
SAFE_POINT_S = 600
MAX_NAME = 256


class Control(Profiling):
    """Each returns one answer for each replica that is up. The others get the same state before
    they serve again. `timeout` bounds the wait for a safe point; if it passes, nothing changes."""

    async def rpc(
        self, stage: str, method: str, /, *args: Any, timeout: float = 60, **kwargs: Any
    ) -> list[Any]:
        """Calls a method on each of a stage's replicas, between two of its steps. All of a
        replica's ranks run it, and rank 0 answers."""
        own = self._stage(stage)
        timeout = checked_seconds("timeout", timeout)
        if _is_typed(own, method):
            typed: Callable[..., Awaitable[list[Any]]] = getattr(self, method)
            try:
                inspect.signature(typed).bind(stage, *args, timeout=timeout, **kwargs)
            except TypeError as error:
                raise InvalidRequest(f"{method}: {error}") from None
            return await typed(stage, *args, timeout=timeout, **kwargs)
        return await self._call(own, method, list(args), kwargs, timeout)

    async def collective_rpc(
        self,
        stage: str,
        method: str,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        rank: int | None = None,
        answer_from: int | None = None,
        timeout: float = 60,
    ) -> list[Any]:
        """As `rpc`, on every rank or only on `rank`. A replica's answer is the list of its ranks'
        answers, unless `rank` or `answer_from` names the one that is wanted."""
        own = self._stage(stage)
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
        return await self._call(own, method, list(args), dict(kwargs or {}), timeout, **how)

    async def _call(
        self, own: Stage, method: str, args: list[Any], kwargs: Any, timeout: float, **how: Any
    ) -> list[Any]:
        if not own.ready.methods.get(method):
            return await own.fleet.call(method, args, kwargs, timeout, **how)

        async def drained(change: Change) -> list[Any]:
            _check_awake(own, method)
            async with change.safe_point(drain=True) as replicas:
                own.record.epoch += 1
                return await own.fleet.call(method, args, kwargs, timeout, replicas, **how)

        return await self._in_turn(own, timeout, drained)

    async def add_lora(
        self,
        stage: str,
        name: str,
        path: str | os.PathLike[str],
        *,
        pin: bool = False,
        replace: bool = False,
        load_kwargs: Mapping[str, Any] | None = None,
        timeout: float = SAFE_POINT_S,
    ) -> list[Lora]:
        """`path` is a file, a folder or a hub id; `load_kwargs` go to the stock loader."""
        own = self._offering(stage, "add_lora")
        record, kwargs = own.record, dict(load_kwargs or {})
        if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME:
            raise InvalidRequest(f"name: expected 1 to {MAX_NAME} characters, got {name!r}")
        found = _located_adapter(path, kwargs)

        async def work(change: Change) -> list[Lora]:
            _check_awake(own, "add_lora")
            if name in record.loras and not replace:
                raise InvalidRequest(
                    f"there is an adapter {name!r}; pass replace=True to change it"
                )
            with ExitStack() as stack:
                added = AddedLora(found, found, kwargs, None)
                if os.path.isabs(found):
                    added.copy = stack.enter_context(record.spool.folder())
                    file = await anyio.to_thread.run_sync(copy_adapter, Path(found), added.copy)
                    added.source = str(file)
                pinned = bool(pin) or name in record.pinned

                def commit() -> None:
                    record.set_lora(name, added)
                    record.pinned.update([name] * pinned)

                args = [name, added.source, found, kwargs, pinned, False]
                answers = await change.apply("add_lora", args, commit, drain=name in record.loras)
            return [Lora(**each) for each in answers.values()]

        return await self._in_turn(own, timeout, work)

    async def remove_lora(
        self, stage: str, name: str, *, timeout: float = SAFE_POINT_S
    ) -> list[None]:
        """Once the requests that have already asked for it are through the stage."""
        own = self._offering(stage, "remove_lora")
        own.check_lora(name)

        async def work(change: Change) -> list[None]:
            own.check_lora(name)
            answers = await change.apply(
                "remove_lora", [name], lambda: own.record.set_lora(name, None)
            )
            return list(answers.values())

        change = Change(own, checked_seconds("timeout", timeout))
        await self._passed(own, change, [f for f in self._flights.values() if f.uses(stage, name)])
        return await own.fleet.in_turn(work(change), change.waiting)

    async def pin_lora(
        self, stage: str, name: str, pinned: bool = True, *, timeout: float = SAFE_POINT_S
    ) -> list[Lora]:
        """A pinned adapter stays loaded."""
        own = self._offering(stage, "pin_lora")

        async def work(change: Change) -> list[Lora]:
            own.check_lora(name)
            _check_awake(own, "pin_lora")
            commit = own.record.pinned.add if pinned else own.record.pinned.discard
            answers = await change.apply("pin_lora", [name, bool(pinned)], lambda: commit(name))
            return [Lora(**each) for each in answers.values()]

        return await self._in_turn(own, timeout, work)

    async def list_loras(self, stage: str, *, timeout: float = 60) -> list[dict[str, Lora]]:
        answers = await self._ask(self._offering(stage, "list_loras"), "list_loras", [], timeout)
        return [{name: Lora(**each) for name, each in own.items()} for own in answers]

    async def sleep(
        self, stage: str, level: int = 1, *, timeout: float = SAFE_POINT_S
    ) -> list[SleepAck]:
        """Finishes the requests that were made before it, and refuses later ones. Level 1 moves
        the weights to the CPU, and level 2 discards them."""
        own = self._offering(stage, "sleep")
        record, asked = own.record, checked_integer("level", level, 1, 2)

        async def work(change: Change) -> list[SleepAck]:
            level = max(asked, record.level) if "weights" in record.asleep else asked

            def commit() -> None:
                record.level = level
                record.asleep = set(TAGS if "kv_cache_bytes" in own.ready.methods else TAGS[:1])

            record.refuses_from = min(record.refuses_from, next(numbers))
            try:
                await self._passed(own, change, list(self._flights.values()))
                answers = await change.apply(
                    "sleep", [level], commit, drain=True, can_tear=True, answer_from=None
                )
            finally:
                if not record.asleep:
                    record.refuses_from = math.inf
            return _acks(own, answers)

        return await self._in_turn(own, timeout, work)

    async def wake_up(
        self, stage: str, tags: Iterable[str] | None = None, *, timeout: float = SAFE_POINT_S
    ) -> list[SleepAck]:
        """`tags` are of "weights" and "kv_cache"; the stage serves once neither sleeps."""
        own = self._offering(stage, "wake_up")
        record = own.record
        wanted = TAGS if tags is None else list(tags) if _is_many(tags) else [tags]
        for tag in wanted or [None]:
            if tag not in TAGS:
                raise InvalidRequest(f"tags: {unknown('tag', tag, TAGS)}")

        def commit() -> None:
            record.asleep.difference_update(wanted)
            if not record.asleep:
                record.refuses_from = math.inf

        async def work(change: Change) -> list[SleepAck]:
            due = [tag for tag in TAGS if tag in wanted and tag in record.asleep]
            return _acks(own, await change.apply("wake_up", [due], commit, answer_from=None))

        return await self._in_turn(own, timeout, work)

    async def update_weights(
        self,
        stage: str,
        weights: WeightSource,
        *,
        component: str | None = None,
        version: int | str | None = None,
        timeout: float = SAFE_POINT_S,
    ) -> list[WeightUpdate]:
        """`weights` is a safetensors file, a folder of them, or tensors by name. Running requests
        finish on the old weights, and waiting ones get the new."""
        own = self._offering(stage, "update_weights")
        record, max_payload = own.record, int(own.options.max_payload)
        if version is not None and not isinstance(version, str):
            version = checked_integer("version", version, 0, 2**63 - 1)
        if not isinstance(component, str | None):
            raise InvalidRequest(f"component: expected a name, got {component!r}")

        async def work(change: Change) -> list[WeightUpdate]:
            last = record.version if isinstance(record.version, int) else record.updates
            new = last + 1 if version is None else version
            with record.spool.folder() as folder:
                names, files = await spool_weights(change, weights, component, folder, max_payload)
                answers = await change.apply(
                    "update_weights",
                    [files, new],
                    lambda: record.set_weights(files, new),
                    drain=True,
                    can_tear=True,
                )
            return [WeightUpdate(stage, replica, new, names) for replica in answers]

        return await self._in_turn(own, timeout, work)

    async def swap_pipeline(
        self,
        stage: str,
        pipeline_class: str,
        *,
        warmup: str | Mapping[str, Any] | None = None,
        timeout: float = SAFE_POINT_S,
    ) -> list[PipelineSwap]:
        """Serves the loaded components through another class: diffusers', or ./file.py:Name."""
        own = self._offering(stage, "swap_pipeline")
        if not isinstance(pipeline_class, str) or not isinstance(warmup, str | Mapping | None):
            raise InvalidRequest("expected a class's name, and as `warmup` a request")
        if not pipeline_class.isidentifier():
            pipeline_class = _as_request(located_code, "pipeline_class", pipeline_class, Path.cwd())
        args = [pipeline_class, warmup]

        def commit() -> None:
            own.record.pipeline = args

        async def work(change: Change) -> list[PipelineSwap]:
            _check_awake(own, "swap_pipeline")
            answers = await change.apply("swap_pipeline", args, commit, drain=True)
            return [PipelineSwap(stage, replica, **each) for replica, each in answers.items()]

        return await self._in_turn(own, timeout, work)

    async def _in_turn(
        self, stage: Stage, timeout: float, work: Callable[[Change], Coroutine[Any, Any, T]]
    ) -> T:
        change = Change(stage, checked_seconds("timeout", timeout))
        return await stage.fleet.in_turn(work(change), change.waiting)

    async def _passed(self, stage: Stage, change: Change, flights: list[Flight]) -> None:
        for flight in flights:
            with change.waiting("the requests that were made before"):
                await flight.passed(stage.name)


def _is_typed(stage: Stage, method: Any) -> bool:
    """Whether the orchestrator has a method of its own for it."""
    if not isinstance(method, str):
        raise InvalidRequest("method: expected a name")
    return method in stage.ready.controls - stage.ready.methods.keys() and method[0] != "_"


def _is_many(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)


def _check_awake(stage: Stage, method: str) -> None:
    if "weights" in stage.record.asleep:
        message = f"stage {stage.name!r} is asleep, and {method} needs its weights: call wake_up"
        raise StageAsleep(message, stage=stage.name)


def _acks(stage: Stage, answers: dict[int, Any]) -> list[SleepAck]:
    asleep = [tag for tag in TAGS if tag in stage.record.asleep]
    acks = []
    for index, ranks in answers.items():
        device = ",".join(dict.fromkeys(each.pop("device") for each in ranks))
        sums = {name: sum(each[name] for each in ranks) for name in ranks[0]}
        acks.append(SleepAck(stage.name, index, device, asleep=asleep, **sums))
    return acks


def _located_adapter(path: Any, load_kwargs: dict[str, Any]) -> str:
    """An absolute path, which takes the place of the loader's ways to name a file; or a hub id."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidRequest(f"path: expected a file, a folder or a hub id, got {path!r}")
    found = _as_request(located_model, "path", os.fspath(path), Path.cwd(), True)
    if os.path.isdir(found):
        inner = [str(load_kwargs.pop(key, None) or "") for key in ("subfolder", "weight_name")]
        found = _as_request(located_model, "path", os.path.join(found, *inner), Path.cwd(), True)
    return found


def _as_request(locate: Callable[..., str], *args: Any) -> str:
    try:
        return locate(*args)
    except ConfigError as error:
        raise InvalidRequest(str(error)) from None
