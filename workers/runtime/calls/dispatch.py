"""Answers a stage's RPCs and control calls, and tells the orchestrator which ones it has."""

import os
from collections.abc import Callable, Sized
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, get_args

from msgspec import structs

from ....stages.spool import Spool
from ....transport import calls
from ....transport.channel import Channel
from ....transport.errors import ConfigError, InvalidRequest, unknown
from ....transport.messages import Dropped, Failed, Load, Ready, Reply
from ...checkpoints import pins
from ..device.errors import check_device
from ..engine import Engine
from ..faults import fault_of
from ..watchdog import Watchdog
from .extension import extension_methods, load_extension
from .file_sync import get_file, localized, prune_files, put_file
from .profiler import Profiler
from .state_digest import state_digest


class Handler(NamedTuple):
    """What answers one kind of call."""

    function: Callable[..., Any]
    drains: bool = False  # The function may change the model, so no request runs meanwhile.
    state: Any = None  # An object that it may change, which is compared before and after.


class CallDispatcher:
    """Has one table of handlers for RPCs, and one for control calls.

    `jobs` are the worker's running jobs, which the built-in RPC `jobs` counts."""

    def __init__(
        self, channel: Channel, engine: Engine[Any], load: Load, *, watchdog: Watchdog, jobs: Sized
    ) -> None:
        self._channel = channel
        self._engine = engine
        self._watchdog = watchdog
        self._rank = load.rank
        self._announced: Ready | None = None
        self._spool = Spool()
        self.identity = ""
        self.profiler = Profiler(f"{load.stage}-replica{load.replica}-rank{load.rank}")
        controls: dict[type[calls.Control], Callable[[Any], Any]] = {
            calls.StartProfile: self.profiler.start,
            calls.StopProfile: self.profiler.stop,
            calls.PruneFiles: partial(prune_files, self._spool),
            calls.PutFile: put_file,
            calls.GetFile: get_file,
            **engine.controls,
        }
        self._controls = {kind.method: Handler(function) for kind, function in controls.items()}
        self._public = {kind.method for kind in get_args(calls.PublicControl) if kind in controls}

        state = engine.rpc_state()
        self._methods = {"jobs": Handler(lambda: len(jobs))}
        self._methods |= {name: Handler(each, state=state) for name, each in engine.methods.items()}
        if load.options.worker_extension:
            extension = load_extension(engine, load)
            for name, method, drains in extension_methods(extension):
                if name in self._methods or name in self._public:
                    raise ConfigError(f"worker_extension: the stage has a method {name!r} already")
                self._methods[name] = Handler(method, drains, None if drains else extension)

    def announce(self) -> None:
        """Send `Ready` if the engine has replaced its own since the last time."""
        if self._announced is not self._engine.ready:
            ready = self._announced = self._engine.ready
            completed = structs.replace(
                ready,
                methods={name: handler.drains for name, handler in self._methods.items()},
                controls=frozenset(self._public),
                ranks=[(os.getpid(), ready.weight_bytes)],
                pins=pins.current(),
                identity=self.identity,
            )
            self._channel.send(completed)

    def handle(self, call: calls.Call, seconds_left: float) -> None:
        """Run a call and send its answer, unless the call has expired."""
        if seconds_left <= 0:
            self._channel.send(Dropped(call.id))
            return
        table = self._methods if isinstance(call, calls.Rpc) else self._controls
        if (handler := table.get(call.method)) is None:
            problem = unknown("method", call.method, {*table, *self._public})
            self._channel.send(Failed(call.id, fault_of(InvalidRequest(problem))))
            return
        if isinstance(call, calls.PublicControl):
            # Any new weights have all arrived by now. Their shared memory must not stay mapped.
            self._channel.codec.borrower.close()
        self._watchdog.start(seconds_left)
        before = state_digest(handler.state)

        def changed() -> bool:
            return handler.drains or state_digest(handler.state) != before

        try:
            # Ranks that do not run the call enter `changing` too: all must drop the same caches.
            with self._engine.changing() if handler.drains else nullcontext():
                answer = self._run(call, handler) if call.rank in (None, self._rank) else None
            self.announce()  # The caller may rely on what its call has changed.
            self._channel.send(Reply(call.id, answer, changed()))
        except Exception as error:
            check_device(error)
            self._channel.send(Failed(call.id, fault_of(error), changed()))
        self._watchdog.stop()

    def _run(self, call: calls.Call, handler: Handler) -> Any:
        """Run the handler, and return this rank's share of the replica's answer."""
        if isinstance(call, calls.Rpc):
            answer = handler.function(*call.args, **call.kwargs)
        else:
            answer = handler.function(localized(call, self._spool))
        if call.answer_from is None:
            return [answer]
        return answer if call.answer_from == self._rank else None

    def close(self) -> None:
        self.profiler.stop()
        self._spool.close()
