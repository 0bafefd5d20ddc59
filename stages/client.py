"""The parent's end of one stage process, from its start to its death."""

import asyncio
import itertools
import signal
import sys
import time
from collections.abc import Callable
from typing import Any, Protocol

import anyio

from ..transport import errors
from ..transport.channel import Channel, LoopChannel
from ..transport.codec import DecodeError, EncodeError
from ..transport.errors import (
    Aborted,
    ConfigError,
    DeadlineExceeded,
    InvalidRequest,
    OmniError,
    Overloaded,
    StageDied,
    copy_of,
)
from ..transport.messages import (
    Call,
    Died,
    Done,
    Downloading,
    Dropped,
    Emit,
    Failed,
    Fault,
    Hello,
    Load,
    Message,
    Ready,
    Reply,
    Shutdown,
    Stepped,
    Taken,
)
from ..transport.parcels import opened
from ..transport.rpc import Calls
from .callables import name_of
from .environment import environment
from .inline import StageThread
from .options import StageOptions
from .process import StageProcess, ending, log

LEAVE_S = 3.0  # from Shutdown to SIGTERM
TERMINATE_S = 2.0  # from SIGTERM to SIGKILL
KILL_S = 5.0  # from SIGKILL to giving up: a process that waits on a driver cannot be ended
MAX_CALLS = 10_000  # that one replica has yet to answer
_EXIT_S = 1.0  # from a lost link to the exit that would explain it

ids = itertools.count()  # requests and calls share one sequence, as Failed answers both
Report = Emit | Taken | Stepped | Done | Failed | Dropped


class Launcher(Protocol):
    address: str

    def start(self, on_exit: Callable[[int], None]) -> int: ...
    def terminate(self) -> None: ...
    def kill(self) -> None: ...
    def is_stopped(self) -> bool: ...
    def last_output(self) -> str: ...


class Listener(Protocol):
    def on_ready(self, ready: Ready) -> None: ...

    def on_message(self, message: Report) -> None: ...

    def on_death(self, error: OmniError) -> None:
        """Called once, whatever the cause, unless the client was closed first."""


class StageClient:
    def __init__(
        self, name: str, replica: int, options: StageOptions, threads: int, listener: Listener
    ) -> None:
        self._name = name
        self._label = f"stage {name!r} (replica {replica})"
        self._options = options
        self._listener = listener
        self._loop = asyncio.get_running_loop()
        self._calls = Calls()
        self._unanswered: set[int] = set()  # calls, also those that nobody waits for any more
        self._loaded = False
        self._over = False
        self._garbled = ""
        self.serving = False  # it has loaded, and there is no sign of its death
        self.exited = asyncio.Event()
        import_path = list(map(str, sys.path))
        level, kind = log.getEffectiveLevel(), name_of(type(options))
        self._load = Load(options, import_path, threads, level, name, replica, kind)

        try:
            env = environment(options)
        except ConfigError as error:
            raise ConfigError(f"{self._label}: {error}", stage=name) from None
        title = f"{name}:{replica}"
        self._launcher: Launcher = (
            StageThread(title) if options.inline else StageProcess(title, env)
        )
        heartbeat_s = None if options.inline else options.heartbeat_timeout
        channel = Channel(self._launcher.address, bind=True, heartbeat_s=heartbeat_s)
        self.codec = channel.codec
        self.codec.max_bytes = int(options.max_payload)
        self._channel = LoopChannel(channel, self._on_message, self._on_broken, self._on_lost)
        try:
            self.pid = self._launcher.start(self._on_exit)
        except BaseException:
            self._channel.close()
            raise
        self._timer = self._loop.call_later(options.init_timeout, self._on_init_timeout)
        self._hello_timer = self._loop.call_later(options.heartbeat_timeout, self._on_no_hello)

    def send(self, message: Message) -> None:
        try:
            self._channel.send(message)
        except EncodeError as error:
            raise InvalidRequest(f"stage {self._name!r}: {error}", stage=self._name) from None

    async def call(
        self, method: str, args: list[Any], kwargs: Any, timeout: float, *, control: bool = False
    ) -> Any:
        if self._over or not self._loaded:
            raise StageDied(f"{self._label} is not running", stage=self._name)
        if len(self._unanswered) >= MAX_CALLS:
            raise Overloaded(f"{self._label} has {MAX_CALLS} calls to answer", stage=self._name)
        id = next(ids)
        self.send(Call(id, method, args, kwargs, time.time() + timeout, control))
        self._unanswered.add(id)
        try:
            return opened(await self._calls.wait(id, timeout))
        except TimeoutError:
            message = f"{self._label} did not answer {method!r} within {timeout:g} s"
            raise DeadlineExceeded(message, stage=self._name) from None

    def close(self) -> None:
        """Asks the process to leave; then terminates it; then kills it."""
        if not self._over:
            self._end(Aborted("the orchestrator was closed", stage=self._name))
            if self._loaded:
                self._set_timer(LEAVE_S, self._terminate)
            else:
                self._launcher.kill()

    def _terminate(self) -> None:
        self._launcher.terminate()
        self._set_timer(TERMINATE_S, self._launcher.kill)

    def kill(self, why: str) -> None:
        """Unless the client was closed, this counts as a death."""
        self._die(self._death(why))
        self._launcher.kill()

    async def wait_for_exit(self) -> None:
        """After `close` or a death."""
        with anyio.move_on_after(LEAVE_S + TERMINATE_S + KILL_S) as waiting:
            await self.exited.wait()
        if waiting.cancelled_caught:
            log.error("%s, process %d, has outlived SIGKILL", self._label, self.pid)

    def error(self, fault: Fault, context: str = "") -> OmniError:
        kind: type[OmniError] = getattr(errors, fault.kind)
        message = f"stage {self._name!r}{context}: {fault.message}"
        return kind(message, stage=self._name, traceback=fault.traceback)

    def _on_message(self, message: Message) -> None:
        if self._over:
            return
        match message:
            case Emit() | Done() | Stepped() | Taken():
                self._listener.on_message(message)
            case Failed(id) | Dropped(id) if id not in self._unanswered:
                self._listener.on_message(message)
            case Reply(id) | Failed(id) | Dropped(id):
                self._unanswered.discard(id)
                if isinstance(message, Reply):
                    self._calls.answer(id, message.value)
                elif isinstance(message, Failed):
                    self._calls.fail(id, self.error(message.fault))
            case Hello():
                self._hello_timer.cancel()
                try:
                    self.send(self._load)
                except InvalidRequest as error:
                    self._die(ConfigError(str(error), stage=self._name))
            case Downloading(True):
                self._timer.cancel()
            case Downloading(False):
                self._set_timer(self._options.init_timeout, self._on_init_timeout)
            case Ready():
                if not self._loaded:
                    self._loaded = self.serving = True
                    self._timer.cancel()
                self._listener.on_ready(message)
            case Died(fault) if not self._loaded:
                self._die(self.error(fault, " failed to load"))
            case Died(fault):
                text = f"{self._label} died: {fault.message}"
                self._die(StageDied(text, stage=self._name, traceback=fault.traceback))

    def _set_timer(self, seconds: float, callback: Callable[[], None]) -> None:
        self._timer.cancel()
        self._timer = self._loop.call_later(seconds, callback)

    def _on_init_timeout(self) -> None:
        limit = self._options.init_timeout
        message = f"{self._label} was not ready within its init_timeout of {limit:g} s"
        self._die(DeadlineExceeded(message, stage=self._name))

    def _on_no_hello(self) -> None:
        """The heartbeat starts with the link. Until then, only the system can tell a stopped
        process from an interpreter that is slow to start."""
        if self._launcher.is_stopped():
            self._on_silence()
        else:
            limit = self._options.heartbeat_timeout
            self._hello_timer = self._loop.call_later(limit, self._on_no_hello)

    def _on_silence(self) -> None:
        limit = self._options.heartbeat_timeout
        self.kill(f"was ended: it was silent for its heartbeat_timeout of {limit:g} s")

    def _on_broken(self, error: DecodeError) -> None:
        """Most often the stage has just died and its shared memory with it, so its exit reports."""
        self.serving = False
        self._garbled = f" after an {error}"
        self._channel.close()
        self._launcher.kill()

    def _on_lost(self) -> None:
        """The heartbeat cut the link, or the process is on its way out and will soon say how."""
        self.serving = False
        self._channel.drain(sys.maxsize)
        if not self._over:
            self._set_timer(_EXIT_S, self._on_silence)

    def _on_exit(self, code: int) -> None:
        self.serving = False
        self._channel.drain(sys.maxsize)  # what it finished before it died still counts
        how = ending(code) + self._garbled
        if code == -signal.SIGALRM and self._options.step_timeout:
            how = f"was ended: a step outran its step_timeout of {self._options.step_timeout:g} s"
        self._die(self._death(how))
        self._timer.cancel()
        self._channel.close()
        self.exited.set()

    def _death(self, how: str) -> StageDied:
        if output := self._launcher.last_output():
            how += f". Its last output:\n{output}"
        return StageDied(f"{self._label} {how}", stage=self._name)

    def _die(self, error: OmniError) -> None:
        """Where the sentinel, the process watch, the heartbeat and the init timeout all end."""
        if not self._over:
            self._end(error)
            self._launcher.kill()
            self._listener.on_death(error)

    def _end(self, error: OmniError) -> None:
        self._over, self.serving = True, False
        self._timer.cancel()
        self._hello_timer.cancel()
        self._channel.send(Shutdown())
        self._calls.fail_all(lambda: copy_of(error))
