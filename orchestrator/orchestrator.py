"""The async API. Each method checks its arguments and delegates to the part that does the work."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from ..stages.options.common import MAX_REPLICAS
from ..stages.options.lora import Lora
from ..transport.calls import Rpc
from ..transport.errors import InvalidRequest
from .config.arguments import (
    checked_integer,
    checked_label,
    checked_seconds,
    copied,
    optional_seconds,
)
from .config.loading import ConfigLike
from .config.schema import load_config
from .control import adapters, model, profiling, rpc
from .control.weights import WeightSource
from .pipeline import Pipeline
from .pool.change import Change
from .pool.group import PoolGroup
from .request.mailbox import Mailbox
from .request.many import Requests, submit_many
from .request.state import Subscription
from .results import (
    Event,
    Failure,
    Inputs,
    Outcome,
    Outputs,
    Params,
    PipelineSwap,
    ReplicaHealth,
    Request,
    Result,
    SeedLike,
    SleepAck,
    WeightUpdate,
)
from .session.history import checked_messages
from .session.session import Session
from .session.state import Sessions

OnFailure = TypeVar("OnFailure", bound=Callable[[Failure], object])
SAFE_POINT_S = 600


class Orchestrator:
    """Runs a pipeline. Use it with `async with`, or call `start` and `close`, on one event loop."""

    def __init__(
        self, config: ConfigLike, *, handle_signals: bool = False, _group: PoolGroup | None = None
    ) -> None:
        self.config = load_config(config)
        self._pipeline = Pipeline(self.config, _group or PoolGroup())
        self._sessions = Sessions(self._pipeline)
        self._handle_signals = handle_signals
        self._tenant_numbers = itertools.count()

    # Starting and closing.

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def start(self) -> None:
        """Load all stages side by side. If one fails, the others are stopped."""
        await self._pipeline.start(handle_signals=self._handle_signals)

    async def close(self, drain: float | None = None) -> None:
        """Take no more requests, give the running ones `drain` seconds, and abort the rest.

        `drain` defaults to the config's `drain_timeout`. Returns once every process has exited."""
        seconds = self.config.drain_timeout if drain is None else checked_seconds("drain", drain)
        await self._pipeline.close(seconds)

    def kill(self) -> None:
        """Abort every request and kill every stage, without waiting."""
        self._pipeline.kill()

    @property
    def signal(self) -> int | None:
        """The signal that closed the orchestrator, with `handle_signals`."""
        return self._pipeline.signals.received

    # Requests.

    async def generate(
        self,
        request: Inputs,
        *,
        seed: SeedLike | None = None,
        params: Params | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
        priority: int = 0,
        outputs: Outputs | None = None,
        tenant: str | None = None,
        cache_salt: str | None = None,
    ) -> Result:
        """Run one request and return its result. Cancelling the calling task aborts it."""
        result: asyncio.Future[Result] = asyncio.Future()
        whole = Request(
            request, seed, params, request_id, timeout, priority, outputs, tenant, cache_salt
        )
        runner = self._pipeline.submit(whole, partial(_settle, result))
        try:
            return await result
        except asyncio.CancelledError:
            runner.abort()
            raise

    @asynccontextmanager
    async def stream(
        self,
        request: Inputs,
        *,
        seed: SeedLike | None = None,
        params: Params | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
        priority: int = 0,
        keep_items: bool = False,
        outputs: Outputs | None = None,
        tenant: str | None = None,
        cache_salt: str | None = None,
    ) -> AsyncIterator[AsyncIterator[Event]]:
        """Yield a request's events, the last being its Result. Leaving the block aborts it."""
        events: Mailbox[Event] = Mailbox()
        whole = Request(
            request, seed, params, request_id, timeout, priority, outputs, tenant, cache_salt
        )
        subscription = Subscription(events.put, self.config.stages, keep_items)
        runner = self._pipeline.submit(whole, events.finish, subscription=subscription)
        try:
            yield events
        finally:
            runner.abort()

    @asynccontextmanager
    async def generate_many(
        self,
        requests: Requests,
        *,
        seed: SeedLike | None = None,
        params: Params | None = None,
        concurrency: int | None = None,
        priority: int = 0,
        outputs: Outputs | None = None,
        tenant: str | None = None,
        cache_salt: str | None = None,
    ) -> AsyncIterator[AsyncIterator[tuple[int, Outcome]]]:
        """Yield (index, Result or OmniError) as each request ends.

        At most `concurrency` requests are running or unread. The other keywords apply to requests
        without their own. Without a `tenant`, the call is a tenant of its own."""
        if isinstance(requests, str | Mapping):
            raise InvalidRequest("generate_many takes an iterable of requests, not one request")
        if concurrency is not None and concurrency < 1:
            raise InvalidRequest("concurrency: expected at least 1")
        defaults = Request(
            {},
            seed=seed,
            params=copied("params", params),
            priority=priority,
            outputs=outputs,
            tenant=checked_label("tenant", tenant) or f"generate_many-{next(self._tenant_numbers)}",
            cache_salt=cache_salt,
        )
        async with submit_many(
            requests,
            defaults,
            concurrency=concurrency or self.concurrency,
            submit=self._pipeline.submit,
            wait_for_room=self._pipeline.wait_for_room,
        ) as outcomes:
            yield outcomes

    def session(
        self,
        history: Sequence[Mapping[str, Any]] = (),
        *,
        params: Params | None = None,
        tenant: str | None = None,
        cache_salt: str | None = None,
    ) -> Session:
        """Open a conversation that goes on from `history`. Use it with `async with`.

        The other keywords apply to each of its turns."""
        self._pipeline.check_running()
        self._sessions.roles.check_params(params := copied("params", params or {}))
        defaults = Request(
            {},
            params=params,
            tenant=checked_label("tenant", tenant),
            cache_salt=checked_label("cache_salt", cache_salt),
        )
        return Session(self._sessions.start(checked_messages("history", history)), defaults)

    @property
    def concurrency(self) -> int:
        """The number of requests at once that keeps every stage's batches full."""
        return min(self.config.max_requests, self._pipeline.capacity)

    async def abort(self, request_id: str) -> bool:
        """Stop a request at its next step. Returns False if no such request is running."""
        if runner := self._pipeline.admission.requests.get(request_id):
            runner.abort()
        return runner is not None

    # Replicas.

    def health(self) -> dict[str, list[ReplicaHealth]]:
        """Return the state of every replica, by stage."""
        return self._pipeline.health()

    def on_failure(self, callback: OnFailure) -> OnFailure:
        """Call `callback`, plain or async, whenever a replica dies or fails to load."""
        if not callable(callback):
            raise InvalidRequest(f"on_failure: expected a function, got {callback!r}")
        self._pipeline.failure_callbacks.append(callback)
        return callback

    async def scale(self, stage: str, replicas: int, *, drain: float | None = None) -> None:
        """Add or remove replicas. Returns once they are ready, or have drained and exited."""
        count = checked_integer("replicas", replicas, 1, MAX_REPLICAS)
        drain = optional_seconds("drain", drain)
        await self._pipeline.pool(stage).replica_set.scale(count, drain)

    async def restart(self, stage: str, *, drain: float | None = None) -> None:
        """Drain and restart a stage's replicas one at a time, failed ones included."""
        drain = optional_seconds("drain", drain)
        await self._pipeline.pool(stage).replica_set.restart(drain)
        if self._pipeline.hook_failure(stage):
            await self._pipeline.hooks[stage].replica_set.restart(drain)

    # Calls to a stage. Each returns one answer for each replica that is up; the others get the same
    # state before they serve again. For a change, `timeout` bounds the wait for a safe point, and
    # nothing changes if it passes.

    def _change(self, stage: str, timeout: float) -> Change:
        return Change(self._pipeline.pool(stage), stage, timeout)

    async def rpc(
        self, stage: str, method: str, /, *args: Any, timeout: float = 60, **kwargs: Any
    ) -> list[Any]:
        """Call a method on each replica, between two steps. All ranks run it; rank 0 answers."""
        return await rpc.rpc(self._change(stage, timeout), self, Rpc(method, list(args), kwargs))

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
        """Like `rpc`, on every rank or only on `rank`. A replica's answer is the list of its ranks'
        answers, unless `rank` or `answer_from` names the one that is wanted."""
        return await rpc.collective_rpc(
            self._change(stage, timeout),
            method,
            args,
            kwargs=kwargs,
            rank=rank,
            answer_from=answer_from,
        )

    async def add_lora(
        self,
        stage: str,
        name: str,
        path: str | PathLike[str],
        *,
        pin: bool = False,
        replace: bool = False,
        load_kwargs: Mapping[str, Any] | None = None,
        timeout: float = SAFE_POINT_S,
    ) -> list[Lora]:
        """Add an adapter from a file, folder or hub id. `load_kwargs` go to the stock loader."""
        return await adapters.add_lora(
            self._change(stage, timeout),
            name,
            path,
            pin=pin,
            replace=replace,
            load_kwargs=load_kwargs,
        )

    async def remove_lora(
        self, stage: str, name: str, *, timeout: float = SAFE_POINT_S
    ) -> list[None]:
        """Remove an adapter, once the requests that have asked for it have passed the stage."""
        return await adapters.remove_lora(self._change(stage, timeout), name)

    async def pin_lora(
        self, stage: str, name: str, pinned: bool = True, *, timeout: float = SAFE_POINT_S
    ) -> list[Lora]:
        """Keep an adapter loaded, or with `pinned=False` let it be evicted again."""
        return await adapters.pin_lora(self._change(stage, timeout), name, pinned)

    async def list_loras(self, stage: str, *, timeout: float = 60) -> list[dict[str, Lora]]:
        """Return each replica's adapters, by name."""
        return await adapters.list_loras(self._change(stage, timeout))

    async def sleep(
        self, stage: str, level: int = 1, *, timeout: float = SAFE_POINT_S
    ) -> list[SleepAck]:
        """Finish the requests made so far, refuse later ones, and free the stage's device.

        Level 1 moves the weights to the CPU, and level 2 discards them."""
        return await model.sleep(self._change(stage, timeout), level)

    async def wake_up(
        self, stage: str, tags: Iterable[str] | None = None, *, timeout: float = SAFE_POINT_S
    ) -> list[SleepAck]:
        """Restore "weights", "kv_cache" or both. The stage serves once neither is asleep."""
        return await model.wake_up(self._change(stage, timeout), tags)

    async def update_weights(
        self,
        stage: str,
        weights: WeightSource,
        *,
        component: str | None = None,
        version: int | str | None = None,
        timeout: float = SAFE_POINT_S,
    ) -> list[WeightUpdate]:
        """Load weights from a safetensors file, a folder of them, or tensors by name.

        Running requests finish on the old weights, and waiting ones get the new."""
        return await model.update_weights(
            self._change(stage, timeout), weights, component=component, version=version
        )

    async def swap_pipeline(
        self,
        stage: str,
        pipeline_class: str,
        *,
        warmup: str | Mapping[str, Any] | None = None,
        timeout: float = SAFE_POINT_S,
    ) -> list[PipelineSwap]:
        """Serve the loaded components through another class: diffusers', or ./file.py:Name."""
        return await model.swap_pipeline(
            self._change(stage, timeout), pipeline_class, warmup=warmup
        )

    # Profiling.

    async def start_profile(
        self,
        stage: str,
        folder: str | PathLike[str] | None = None,
        *,
        profiler: Literal["torch", "cuda"] = "torch",
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        timeout: float = 60,
    ) -> list[None]:
        """Profile a stage. torch's traces go into `folder`, by default ./traces, and CUDA's go to
        Nsight."""
        flags = {
            "record_shapes": record_shapes,
            "profile_memory": profile_memory,
            "with_stack": with_stack,
        }
        return await profiling.start_profile(
            self._change(stage, timeout), folder, profiler=profiler, flags=flags
        )

    async def stop_profile(self, stage: str, *, timeout: float = 600) -> list[Path | None]:
        """Return the trace of each rank of each replica. It is None after CUDA's profiler, and for
        a replica that started later."""
        return await profiling.stop_profile(self._change(stage, timeout))

    async def start_timeline(self) -> None:
        """Record the requests that are made from now on."""
        await profiling.start_timeline(self._pipeline)

    async def stop_timeline(self, path: str | PathLike[str]) -> Path:
        """Write the timeline as a Chrome trace, which ui.perfetto.dev opens. If the file cannot be
        written, the recording goes on."""
        return await profiling.stop_timeline(self._pipeline, path)


def _settle(result: asyncio.Future[Result], outcome: Outcome) -> None:
    if result.done():
        return
    if isinstance(outcome, Result):
        result.set_result(outcome)
    else:
        result.set_exception(outcome)
