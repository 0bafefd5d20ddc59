"""The blocking API. Its event loop has a thread of its own, so it also works in a notebook."""

import asyncio
import atexit
import inspect
import threading
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import AbstractContextManager, ExitStack
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import anyio.to_thread
from anyio.from_thread import start_blocking_portal

from .config.arguments import optional_seconds
from .config.loading import ConfigLike
from .loop_thread import END, LoopThread
from .orchestrator import OnFailure, Orchestrator
from .results import (
    Event,
    Failure,
    Inputs,
    Outcome,
    Outputs,
    Params,
    ReplicaHealth,
    Request,
    SeedLike,
)
from .session.sync import SyncSession

T = TypeVar("T")
P = ParamSpec("P")


def _blocking(
    method: Callable[Concatenate[Orchestrator, P], Awaitable[T]],
) -> Callable[Concatenate["SyncOrchestrator", P], T]:
    """Return the blocking form of one of Orchestrator's methods."""

    @wraps(method)
    def call(self: "SyncOrchestrator", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._loop.call(partial(method, self._omni, *args, **kwargs))

    return call


class SyncOrchestrator:
    """Has the methods of Orchestrator, without `await`. Any thread may call them."""

    def __init__(self, config: ConfigLike, *, handle_signals: bool = False) -> None:
        self._handle_signals = handle_signals
        self._omni = Orchestrator(config)
        self.config = self._omni.config
        self._stack = ExitStack()
        self._loop = LoopThread()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> None:
        if self._loop.portal is not None or self._loop.closed:
            raise RuntimeError("an orchestrator starts only once")
        portal = start_blocking_portal(backend_options={"use_uvloop": True})
        self._loop.portal = self._stack.enter_context(portal)
        # If the garbage collector closed the portal at exit, it would wait for a frozen thread.
        abandon = atexit.register(partial(self.close, 0))
        self._stack.callback(atexit.unregister, abandon)
        try:
            if self._handle_signals:  # only the main thread can, and the loop runs on another
                self._omni._pipeline.catch_signals(self._loop.portal.call(asyncio.get_running_loop))
                self._stack.callback(self._omni._pipeline.signals.restore)
            self._loop.call(self._omni.start)
        except BaseException:
            self.close()
            raise

    def close(self, drain: float | None = None) -> None:
        limit = optional_seconds("drain", drain)
        with self._stack:
            try:
                if self._loop.portal is not None and not self._loop.closed:
                    self._loop.call(partial(self._omni.close, limit))
            except KeyboardInterrupt:
                self.kill()
                raise
            finally:
                self._loop.closed = True

    def kill(self) -> None:
        if self._loop.portal is not None and not self._loop.closed:
            self._loop.portal.call(self._omni.kill)

    @property
    def signal(self) -> int | None:
        return self._omni.signal

    def on_failure(self, callback: OnFailure) -> OnFailure:
        """Call `callback` whenever a replica dies or fails to load.

        A plain function runs on a new thread, so that it can call this orchestrator."""

        def on_a_thread(failure: Failure) -> None:
            threading.Thread(target=callback, args=[failure], daemon=True).start()

        plain = callable(callback) and not inspect.iscoroutinefunction(callback)
        self._omni.on_failure(on_a_thread if plain else callback)
        return callback

    def stream(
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
    ) -> AbstractContextManager[Iterator[Event]]:
        """Yield a request's events, the last being its Result. Leaving the block aborts it."""
        block = self._omni.stream(
            request,
            seed=seed,
            params=params,
            request_id=request_id,
            timeout=timeout,
            priority=priority,
            keep_items=keep_items,
            outputs=outputs,
            tenant=tenant,
            cache_salt=cache_salt,
        )
        return self._loop.iterating(block)

    def generate_many(
        self,
        requests: Iterable[Inputs | Request],
        *,
        seed: SeedLike | None = None,
        params: Params | None = None,
        concurrency: int | None = None,
        priority: int = 0,
        outputs: Outputs | None = None,
        tenant: str | None = None,
        cache_salt: str | None = None,
    ) -> AbstractContextManager[Iterator[tuple[int, Outcome]]]:
        """Yield (index, Result or OmniError) as each request ends."""
        items = requests if isinstance(requests, Sequence | dict) else _off_loop(iter(requests))
        block = self._omni.generate_many(
            items,
            seed=seed,
            params=params,
            concurrency=concurrency,
            priority=priority,
            outputs=outputs,
            tenant=tenant,
            cache_salt=cache_salt,
        )
        return self._loop.iterating(block)

    def session(
        self,
        history: Sequence[Mapping[str, Any]] = (),
        *,
        params: Params | None = None,
        tenant: str | None = None,
        cache_salt: str | None = None,
    ) -> SyncSession:
        """Open a conversation that goes on from `history`. Use it with `with`."""
        options = {"params": params, "tenant": tenant, "cache_salt": cache_salt}
        return SyncSession(self._loop.run(self._omni.session, history, **options), self._loop)

    @property
    def concurrency(self) -> int:
        return self._omni.concurrency

    generate = _blocking(Orchestrator.generate)
    abort = _blocking(Orchestrator.abort)
    scale = _blocking(Orchestrator.scale)
    restart = _blocking(Orchestrator.restart)
    rpc = _blocking(Orchestrator.rpc)
    collective_rpc = _blocking(Orchestrator.collective_rpc)
    add_lora = _blocking(Orchestrator.add_lora)
    remove_lora = _blocking(Orchestrator.remove_lora)
    pin_lora = _blocking(Orchestrator.pin_lora)
    list_loras = _blocking(Orchestrator.list_loras)
    sleep = _blocking(Orchestrator.sleep)
    wake_up = _blocking(Orchestrator.wake_up)
    update_weights = _blocking(Orchestrator.update_weights)
    swap_pipeline = _blocking(Orchestrator.swap_pipeline)
    start_profile = _blocking(Orchestrator.start_profile)
    stop_profile = _blocking(Orchestrator.stop_profile)
    start_timeline = _blocking(Orchestrator.start_timeline)
    stop_timeline = _blocking(Orchestrator.stop_timeline)

    def health(self) -> dict[str, list[ReplicaHealth]]:
        if self._loop.portal is None or self._loop.closed:
            return self._omni.health()
        return self._loop.portal.call(self._omni.health)


async def _off_loop(items: Iterator[T]) -> AsyncIterator[T]:
    """Iterate on a thread: a user's generator may wait for an outcome that the loop delivers."""
    take = partial(anyio.to_thread.run_sync, next, items, END, abandon_on_cancel=True)
    while (item := await take()) is not END:
        yield item
