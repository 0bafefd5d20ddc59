"""The hidden function stage in which a stage's `when.call`, `unless.call` and `each` functions
run. In the orchestrator's process, a busy one would hold up every request."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from ...stages.options.common import StageOptions
from ...stages.types.function import FunctionOptions
from ...transport.errors import ConfigError, DeadlineExceeded, OmniError
from ...transport.messages import Done, StageEvent
from ..config.schema import Config
from ..pool.pool import StagePool
from ..pool.stage_request import StageRequest
from ..replicas.threads import ThreadShares
from ..results import Failure
from .streams import OnRead

CALLS_AT_ONCE = 256
# A call that outruns `step_timeout` fails alone. The process ends only if it then stays
# unresponsive for this long, as when the call holds the GIL.
GRACE_S = 5.0


class HookStage:
    def __init__(
        self, name: str, options: StageOptions, calls: dict[str, str], threads: ThreadShares
    ) -> None:
        self.name = name
        self.timeout = options.step_timeout
        own = FunctionOptions(
            call="omnistage.workers.function.hooks:Hooks",
            init_kwargs={"calls": calls, "inline": options.inline},
            max_batch_size=CALLS_AT_ONCE,
            inline=options.inline,
            init_timeout=options.init_timeout,
            step_timeout=self.timeout and self.timeout + GRACE_S,
            heartbeat_timeout=options.heartbeat_timeout,
            max_payload=options.max_payload,
        )
        self.stage = StagePool(f"{name}.hooks", own, threads, True, (), self._on_change)
        self._on_loaded: Callable[[OmniError | None], None] | None = None

    def start(self, origin: str, on_loaded: Callable[[OmniError | None], None]) -> None:
        """`origin` names the config, for the error if a function cannot be imported."""
        self._origin, self._on_loaded = origin, on_loaded
        self.stage.replica_set.start()

    def _on_change(self, stage: StagePool, failure: Failure | None) -> None:
        on_loaded, self._on_loaded = self._on_loaded, None
        if on_loaded is None:
            return
        error = failure.error if failure else None
        if isinstance(error, ConfigError):
            problem = str(error).partition("failed to load: ")[2] or str(error)
            error = ConfigError(f"{self._origin}: stages.{self.name}.{problem}", stage=self.name)
        on_loaded(error)

    def problem(self) -> str:
        """What to add to the health of the stage that these functions guard."""
        failed = (replica for replica in self.stage.replicas if replica.state == "failed")
        return "".join(f"its hooks cannot run: {replica.last_error}" for replica in failed)


def hook_stages(config: Config, threads: ThreadShares) -> dict[str, HookStage]:
    """One for each stage that names any such function."""
    stages = {}
    for name, options in config.stages.items():
        named: dict[str, Any] = {f"{key}.call": c.call for key, c in options.conditions.items()}
        named |= {f"inputs.{key}.each": edge.each for key, edge in options.edges.items()}
        if calls := {option: call for option, call in named.items() if isinstance(call, str)}:
            stages[name] = HookStage(name, options, calls, threads)
    return stages


class HookCall:
    """One call. `then` gets its value or its error, unless it is cancelled first."""

    def __init__(
        self, hooks: HookStage, option: str, value: Any, then: Callable[[Any], None]
    ) -> None:
        self._hooks, self._option = hooks, option
        self._then: Callable[[Any], None] | None = then
        self._visit = StageRequest(
            self,
            {"option": option, "value": value},
            params={},
            stream=False,
            priority=0,
            keep_items=True,
            arrived=time.perf_counter(),
        )
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        if limit := self._hooks.timeout:
            self._timer = asyncio.get_running_loop().call_later(limit, self._on_timeout)
        self._hooks.stage.submit(self._visit)

    def cancel(self) -> None:
        if self._end():
            self._hooks.stage.cancel(self._visit)

    def _end(self) -> Callable[[Any], None] | None:
        if self._timer:
            self._timer.cancel()
        then, self._then = self._then, None
        self._visit.inputs = {}
        return then

    def _on_timeout(self) -> None:
        then, name = self._then, self._hooks.name
        self.cancel()
        late = f"{self._option} outran the step_timeout of {self._hooks.timeout:g} s"
        if then:
            then(DeadlineExceeded(f"stage {name!r}: {late}", stage=name))

    def on_done(self, name: str, done: Done) -> None:
        if then := self._end():
            then(done.output["value"])

    def on_error(self, name: str, error: OmniError) -> None:
        own = self._hooks.name
        message = f"stage {own!r}: {str(error).removeprefix(f'stage {name!r}: ')}"
        if then := self._end():
            then(type(error)(message, stage=own, traceback=error.traceback))

    def on_event(self, name: str, event: StageEvent, on_read: OnRead | None) -> None:
        """Hooks do not stream."""
