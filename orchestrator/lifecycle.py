"""A pipeline from its start to its close: its stages, its health, and who hears of failures."""

import asyncio
import inspect
import logging
import signal
from collections.abc import Awaitable, Callable
from typing import Self, TypeVar

import anyio
from msgspec import structs

from ..stages.launch.start import prepare
from ..stages.options.common import MAX_REPLICAS
from ..transport.errors import Aborted, InvalidRequest, OmniError, unknown
from ..transport.messages import Signature
from .config.arguments import Precedents, checked_integer, checked_seconds, optional_seconds
from .config.loading import ConfigLike
from .config.schema import load_config
from .pool.pool import StagePool
from .replicas.threads import ThreadShares
from .request.admission import Admission
from .request.conditions import deciders
from .request.hooks import hook_stages
from .request.runner import RequestRunner
from .results import Failure, ReplicaHealth
from .signals import Signals

log = logging.getLogger("omnistage")
OnFailure = TypeVar("OnFailure", bound=Callable[[Failure], object])


class Lifecycle:
    """The part of Orchestrator that runs the stages."""

    def __init__(self, config: ConfigLike, *, handle_signals: bool = False) -> None:
        self.config = load_config(config)
        threads = ThreadShares(self.config.stages.values())
        self._entrance = Admission(self.config.max_active)
        after = self.config.graph.after
        self._stages = {
            name: StagePool(
                name, options, threads, bool(after[name]), self._entrance, self._on_change
            )
            for name, options in self.config.stages.items()
        }
        self._hooks = hook_stages(self.config, threads)
        self._deciders = deciders(self.config, self._hooks)
        self._all_stages = [*self._stages.values(), *(each.stage for each in self._hooks.values())]
        self._signatures: dict[str, Signature] = {}
        self._precedents = Precedents(self.config)
        self._flights: dict[str, RequestRunner] = {}
        self._state = "new"
        self._room = asyncio.Event()  # set whenever a flight ends
        self._callbacks: list[Callable[[Failure], object]] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._handle_signals = handle_signals
        self._signals = Signals()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def start(self) -> None:
        """Loads all stages side by side. If one fails, the others are stopped."""
        if self._state != "new":
            raise (
                self._closed() if self.signal else RuntimeError("an orchestrator starts only once")
            )
        loop = asyncio.get_running_loop()
        if self._handle_signals:
            self._catch_signals(loop)
        self._state = "starting"
        self._loaded: asyncio.Future[None] = loop.create_future()
        try:
            await prepare(self.config.stages.values())
            if self._state == "starting":
                for stage in self._stages.values():
                    stage.replica_set.start()
                for hooks in self._hooks.values():
                    hooks.start(self.config.origin, self._on_loaded)
            await self._loaded
            if self._state != "starting":
                raise self._closed()
        except BaseException:
            await self.close()
            raise
        self._state = "running"

    def _on_change(self, stage: StagePool, failure: Failure | None) -> None:
        """A replica is ready, was removed, or has died."""
        if failure is None:
            self._signatures[stage.name] = stage.signature
            self._precedents = Precedents(self.config)
            self._entrance.resize(sum(each.capacity for each in self._stages.values()))
        else:
            for callback in self._callbacks:
                self._spawn(self._tell(callback, failure))
        if self._loaded.done():
            return
        try:
            if failure is None:
                self.config.check_signature(stage.name, stage.signature)
            elif failure.restart_in is None:
                raise failure.error
        except OmniError as error:
            self._on_loaded(error)
        else:
            self._on_loaded(None)

    def _on_loaded(self, error: OmniError | None) -> None:
        """One more process has loaded, or has failed to."""
        if self._loaded.done():
            return
        if error is not None:
            self._loaded.set_exception(error)
        elif all(replica.ready for stage in self._all_stages for replica in stage.replicas):
            self._loaded.set_result(None)

    async def close(self, drain: float | None = None) -> None:
        """Takes no more requests, gives those it has `drain` seconds (default: the config's
        `drain_timeout`), aborts the rest, and returns once every stage's process has gone."""
        limit = self.config.drain_timeout if drain is None else checked_seconds("drain", drain)
        self._refuse_more()
        try:
            with anyio.move_on_after(limit):
                while self._flights:
                    self._room.clear()
                    await self._room.wait()
            self._stop()
            await self._exited()
        except asyncio.CancelledError:
            self.kill()
            await self._exited()
            raise
        finally:
            self._signals.restore()

    async def _exited(self) -> None:
        with anyio.CancelScope(shield=True):
            for stage in self._all_stages:
                await stage.replica_set.exited()

    def kill(self) -> None:
        """Aborts every request and kills every stage, without waiting."""
        self._refuse_more()
        self._stop()
        for stage in self._all_stages:
            for replica in stage.replicas:
                replica.client.kill("was killed")

    def _refuse_more(self) -> None:
        if self._state == "starting" and not self._loaded.done():
            self._loaded.set_result(None)
        self._state = "closed"
        self._room.set()

    def _stop(self) -> None:
        self._entrance.close()
        for stage in self._all_stages:
            stage.close()
        for flight in list(self._flights.values()):
            flight.fail(self._closed())

    @property
    def signal(self) -> int | None:
        """The signal that closed it, with `handle_signals`."""
        return self._signals.received

    def _catch_signals(self, loop: asyncio.AbstractEventLoop) -> None:
        self._signals.install(lambda: loop.call_soon_threadsafe(self._on_signal))

    def _on_signal(self) -> None:
        if self._flights:
            message = "closing: running requests have %g s to end, or until a second signal"
            log.warning(message, self.config.drain_timeout)
        self._spawn(self.close())

    def _closed(self) -> Aborted:
        cause = f" by {signal.Signals(self.signal).name}" if self.signal else ""
        return Aborted(f"the orchestrator was closed{cause}")

    def _check_running(self) -> None:
        if self._state == "closed":
            raise self._closed()
        if self._state != "running":
            raise RuntimeError("the orchestrator has not started: enter it with `async with`")

    def on_failure(self, callback: OnFailure) -> OnFailure:
        """Calls `callback`, plain or async, whenever a replica dies or fails to load."""
        if not callable(callback):
            raise InvalidRequest(f"on_failure: expected a function, got {callback!r}")
        self._callbacks.append(callback)
        return callback

    async def _tell(self, callback: Callable[[Failure], object], failure: Failure) -> None:
        try:
            if inspect.isawaitable(answer := callback(failure)):
                await answer
        except Exception:
            log.exception("a failure callback raised")

    def _spawn(self, work: Awaitable[None]) -> None:
        """Closing does not cancel these: any of them may be the one that closes."""
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def scale(self, stage: str, replicas: int, *, drain: float | None = None) -> None:
        """Returns once the new replicas are ready, or the spare ones have drained and gone."""
        count = checked_integer("replicas", replicas, 1, MAX_REPLICAS)
        limit = optional_seconds("drain", drain)
        await self._stage(stage).replica_set.scale(count, limit)

    async def restart(self, stage: str, *, drain: float | None = None) -> None:
        """Drains and restarts a stage's replicas one at a time, failed ones included."""
        limit = optional_seconds("drain", drain)
        await self._stage(stage).replica_set.restart(limit)
        if (hooks := self._hooks.get(stage)) and hooks.problem():
            await hooks.stage.replica_set.restart(limit)

    def health(self) -> dict[str, list[ReplicaHealth]]:
        health = {name: [r.health() for r in each.replicas] for name, each in self._stages.items()}
        for name, hooks in self._hooks.items():
            if problem := hooks.problem():  # no request can reach the stage
                health[name] = [
                    structs.replace(each, state="failed", reason=problem) for each in health[name]
                ]
        return health

    def _stage(self, name: str) -> StagePool:
        self._check_running()
        if not isinstance(name, str) or name not in self._stages:
            raise InvalidRequest(unknown("stage", name, self._stages))
        return self._stages[name]
