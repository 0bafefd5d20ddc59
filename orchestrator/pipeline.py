"""A running pipeline: its stages from start to close, and the entry point of its requests."""

import asyncio
import inspect
import logging
import signal
from collections.abc import Awaitable, Callable

import anyio
from msgspec import structs

from ..stages.launch.start import prepare
from ..stages.options.common import StageOptions
from ..transport.calls import Sleep
from ..transport.errors import (
    Aborted,
    ConfigError,
    InvalidRequest,
    OmniError,
    Overloaded,
    a_stage,
    renamed,
    unknown,
)
from ..transport.messages import Ready
from .cache.results import ResultCache
from .cache.store import Store
from .config.arguments import RequestChecker, TurnOptions
from .config.schema import Config
from .pool.group import PoolGroup
from .pool.hooks import hook_options
from .pool.pool import PoolUser, StagePool
from .pool.stage_request import StageRequest
from .request.admission import Admission
from .request.runner import RequestRunner
from .request.state import Subscription
from .results import Failure, Outcome, ReplicaHealth, Request
from .signals import Signals
from .timeline import Timeline

log = logging.getLogger("omnistage")
OnChange = Callable[[str, Failure | None], None]


class Pipeline:
    """Owns a pool for each stage, and the admission control in front of them.

    `state` is new, starting, running or closed. `hooks` has the hidden pools that run the
    functions of `when`, `unless` and `each`, under the name of the stage that they guard."""

    def __init__(self, config: Config, group: PoolGroup) -> None:
        self.config = config
        self.state = "new"
        self.admission: Admission[RequestRunner] = Admission(config.max_requests, config.max_active)
        self.timeline: Timeline | None = None
        self.signals = Signals()
        self.failure_callbacks: list[Callable[[Failure], object]] = []
        self.close_callbacks: list[Callable[[Aborted], None]] = []
        self.pools: dict[str, StagePool] = {}
        self.hooks: dict[str, StagePool] = {}
        self._group = group
        folder = config.result_cache
        self._cache = ResultCache(Store(folder, config.result_cache_size)) if folder else None
        self.users: dict[str, PoolUser] = {}  # By stage. A hook's pool is under "STAGE.hooks".
        self._all_pools: dict[PoolUser, StagePool] = {}
        called = set[str]().union(*config.graph.callees.values())
        for name, options in config.stages.items():
            followed = bool(config.graph.after[name] or options.callees or name in called)
            self.pools[name] = self._join(name, options, followed, self._on_change)
            if hooks := hook_options(options):
                self.hooks[name] = self._join(f"{name}.hooks", hooks, True, self._on_hooks_change)
        self._checker = RequestChecker(config)
        self._tasks: set[asyncio.Task[None]] = set()

    def _join(
        self, stage: str, options: StageOptions, followed: bool, on_change: OnChange
    ) -> StagePool:
        user = PoolUser(
            stage=stage,
            followed=followed,
            reuses=self._cache is not None and options.reusable,
            requests=self.admission.requests,
            on_change=on_change,
        )
        pool = self._group.join(user, options, taken=self._all_pools.values())
        self.users[stage], self._all_pools[user] = user, pool
        return pool

    # Requests.

    def submit(
        self,
        request: Request,
        on_end: Callable[[Outcome], None],
        *,
        subscription: Subscription | None = None,
        subgraph: Config | None = None,
        turn: TurnOptions | None = None,
    ) -> RequestRunner:
        """Check a request and queue it. `on_end` gets its outcome, perhaps before this returns."""
        if self.state != "running":
            self.check_running()
        config, admission = subgraph or self.config, self.admission
        # An observer's requests come from the server, which never changes their values.
        copies = not (subscription and subscription.observing)
        checked = self._checker.check(request, config, admission.requests, copies=copies)
        if turn:
            checked.turn = turn
        if len(admission.requests) >= config.max_requests and not admission.has_room(
            checked.tenant
        ):
            raise Overloaded(f"{config.max_requests} requests are running, which is max_requests")
        for name, params in checked.params.items():
            # Only the stages that must run can refuse it now. The rest are asked when they start.
            pool = self.pools[name]
            if not config.stages[name].optional and name not in config.graph.skippable:
                try:
                    pool.check_accepts(checked.number, params)
                except InvalidRequest as error:
                    raise renamed(error, pool.name, name) from None
        runner = RequestRunner(checked, self, subscription, on_end)
        admission.add(runner)
        return runner

    def send(self, call: StageRequest) -> None:
        """Give a stage request to its pool, or to the result cache in front of that."""
        if self._cache and self.users[call.stage].reuses:
            self._cache.submit(self.pools[call.stage], self.config.stages[call.stage], call)
        else:
            self.pools[call.stage].submit(call)

    async def wait_for_room(self, tenant: str | None) -> None:
        while not self.admission.has_room(tenant) and self.state != "closed":
            await self._next_change()
        self.check_running()

    async def _next_change(self) -> None:
        self.admission.changed.clear()
        await self.admission.changed.wait()

    def check_running(self) -> None:
        if self.state == "closed":
            raise self._closed()
        if self.state != "running":
            raise RuntimeError("the orchestrator has not started: enter it with `async with`")

    def pool(self, stage: str) -> StagePool:
        """Return the pool of the stage that a caller has named."""
        self.check_running()
        if not isinstance(stage, str) or stage not in self.pools:
            raise InvalidRequest(unknown("stage", stage, self.pools))
        return self.pools[stage]

    def ready(self, stage: str) -> Ready:
        return self.pools[stage].ready

    @property
    def capacity(self) -> int:
        return sum(pool.capacity for pool in self.pools.values())

    # Starting.

    async def start(self, *, handle_signals: bool) -> None:
        if self.state != "new" and self.signals.received:
            raise self._closed()
        if self.state != "new":
            raise RuntimeError("an orchestrator starts only once")
        loop = asyncio.get_running_loop()
        if handle_signals:
            self.catch_signals(loop)
        self.state = "starting"
        self._loaded: asyncio.Future[None] = loop.create_future()
        try:
            self._open_cache()
            await prepare(self.config.stages.values())
            if self.state == "starting":
                self._group.start(self._all_pools.values())
                self._catch_up()
            await self._loaded
            if self.state != "starting":
                raise self._closed()
        except BaseException:
            await self.close(self.config.drain_timeout)
            raise
        self.state = "running"

    def _open_cache(self) -> None:
        try:
            if self._cache:
                self._cache.store.create()
        except (OSError, ValueError) as error:
            problem = f"{self.config.result_cache}: {getattr(error, 'strerror', None) or error}"
            raise ConfigError(f"{self.config.origin}: result_cache: {problem}") from None

    def _catch_up(self) -> None:
        """Learn of the replicas that another pipeline had started, and that have loaded or not."""
        for user, pool in self._all_pools.items():
            for replica in pool.replicas:
                if replica.ready and replica.state == "ready":
                    user.on_change(user.stage, None)
                elif replica.state == "failed":
                    self._on_loaded(replica.last_error)

    def _on_change(self, stage: str, failure: Failure | None) -> None:
        """Follow a replica that is ready, was removed, or has died."""
        if self.state == "new":
            return
        pool = self.pools[stage]
        if failure is not None:
            error = renamed(failure.error, pool.name, stage)
            failure = structs.replace(failure, stage=stage, error=error)
            for callback in self.failure_callbacks:
                self._spawn(_notify(callback, failure))
            if failure.restart_in is None:
                self._on_loaded(failure.error)
            return
        self._checker.set_signature(stage, pool.signature)
        self.admission.resize(self.capacity)
        try:
            if not self._loaded.done():
                self.config.check_signature(stage, pool.signature)
                self._check_can_sleep(stage)
                self._on_loaded(None)
        except OmniError as error:
            self._on_loaded(error)

    def _check_can_sleep(self, stage: str) -> None:
        pool = self.pools[stage]
        if pool.keep_awake and Sleep.method not in pool.ready.controls:
            problem = f"idle_timeout: {a_stage(pool.options.type)} cannot sleep"
            raise ConfigError(f"{self.config.origin}: stages.{stage}.{problem}", stage=stage)

    def _on_hooks_change(self, name: str, failure: Failure | None) -> None:
        if self.state == "new":
            return
        stage = name.removesuffix(".hooks")
        error = failure.error if failure and failure.restart_in is None else None
        if isinstance(error, ConfigError):  # name the option in the config, not the hidden stage
            problem = str(error).partition("failed to load: ")[2] or str(error)
            error = ConfigError(f"{self.config.origin}: stages.{stage}.{problem}", stage=stage)
        self._on_loaded(error)

    def _on_loaded(self, error: OmniError | None) -> None:
        """End the wait in `start` once all replicas have loaded, or one has failed to."""
        if self._loaded.done():
            return
        if error is not None:
            self._loaded.set_exception(error)
        elif all(map(_has_loaded, self._all_pools.values())):
            self._loaded.set_result(None)

    def health(self) -> dict[str, list[ReplicaHealth]]:
        health = {}
        for name, pool in self.pools.items():
            health[name] = pool.replica_set.health()
            if reason := self.hook_failure(name):  # no request can reach the stage
                health[name] = [
                    structs.replace(each, state="failed", reason=reason) for each in health[name]
                ]
        return health

    def hook_failure(self, stage: str) -> str:
        """Return why a stage's hooks cannot run, or an empty string if they can."""
        replicas = self.hooks[stage].replicas if stage in self.hooks else ()
        failed = (replica for replica in replicas if replica.state == "failed")
        return "".join(f"its hooks cannot run: {replica.last_error}" for replica in failed)

    # Closing.

    async def close(self, drain_s: float) -> None:
        self._refuse_requests()
        try:
            with anyio.move_on_after(drain_s):
                while self.admission.requests:
                    await self._next_change()
            self._stop()
            await self._exited()
        except asyncio.CancelledError:
            self.kill()
            await self._exited()
            raise
        finally:
            self.signals.restore()

    def kill(self) -> None:
        self._refuse_requests()
        self._stop()
        for pool in self._closed_pools():
            for replica in pool.replicas:
                replica.client.kill("was killed")

    def _refuse_requests(self) -> None:
        if self.state == "starting" and not self._loaded.done():
            self._loaded.set_result(None)
        self.state = "closed"
        self.admission.changed.set()

    def _stop(self) -> None:
        self.admission.close()
        for user, pool in self._all_pools.items():
            self._group.leave(user, pool)
        for runner in list(self.admission.requests.values()):
            runner.fail(self._closed())
        for callback in self.close_callbacks:
            callback(self._closed())

    def _closed_pools(self) -> list[StagePool]:
        """Return the pools that no other pipeline still uses."""
        return [pool for pool in self._all_pools.values() if not pool.users]

    async def _exited(self) -> None:
        with anyio.CancelScope(shield=True):
            for pool in self._closed_pools():
                await pool.replica_set.exited()

    def catch_signals(self, loop: asyncio.AbstractEventLoop) -> None:
        self.signals.install(lambda: loop.call_soon_threadsafe(self._on_signal))

    def _on_signal(self) -> None:
        if self.admission.requests:
            message = "closing: running requests have %g s to end, or until a second signal"
            log.warning(message, self.config.drain_timeout)
        self._spawn(self.close(self.config.drain_timeout))

    def _closed(self) -> Aborted:
        number = self.signals.received
        cause = f" by {signal.Signals(number).name}" if number else ""
        return Aborted(f"the orchestrator was closed{cause}")

    def _spawn(self, work: Awaitable[None]) -> None:
        """Run a background task. Closing does not cancel it, as it may be the one that closes."""
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _has_loaded(pool: StagePool) -> bool:
    return bool(pool.replicas) and all(replica.ready for replica in pool.replicas)


async def _notify(callback: Callable[[Failure], object], failure: Failure) -> None:
    try:
        if inspect.isawaitable(answer := callback(failure)):
            await answer
    except Exception:
        log.exception("a failure callback raised")
