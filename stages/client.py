"""The parent's end of one stage process, from its start to its death."""

import asyncio
import itertools
import signal
import sys
import time
from typing import Any, Protocol

from ..transport import errors
from ..transport.channel import Channel, LoopChannel
from ..transport.codec import DecodeError, EncodeError
from ..transport.errors import Aborted, DeadlineExceeded, InvalidRequest, OmniError, StageDied
from ..transport.messages import (
    Call,
    Died,
    Done,
    Downloading,
    Emit,
    Failed,
    Fault,
    Hello,
    Load,
    Message,
    Ready,
    Reply,
    Shutdown,
)
from ..transport.rpc import Calls
from .cpus import usable_cpus
from .options import StageOptions
from .process import StageProcess, ending

SHUTDOWN_GRACE_S = 3.0

ids = itertools.count()  # requests and calls share one sequence, as Failed answers both


class Listener(Protocol):
    def on_ready(self, ready: Ready) -> None: ...

    def on_message(self, message: Emit | Done | Failed) -> None: ...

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
        self._ready = False
        self._over = False
        self._garbled = ""
        self.exited = asyncio.Event()
        self._load = Load(options, [str(path) for path in sys.path], threads)

        env = {key: str(value) for key, value in options.env.items()}
        env.setdefault("OMP_NUM_THREADS", str(options.threads or usable_cpus()))
        self._process = StageProcess(f"{name}:{replica}")
        channel = Channel(self._process.address, bind=True)
        self._channel = LoopChannel(channel, self._on_message, self._on_broken)
        try:
            self.pid = self._process.start(env, self._on_exit)
        except BaseException:
            self._channel.close()
            raise
        self._timer = self._loop.call_later(options.init_timeout, self._on_init_timeout)

    def send(self, message: Message) -> None:
        try:
            self._channel.send(message)
        except EncodeError as error:
            raise InvalidRequest(f"stage {self._name!r}: {error}", stage=self._name) from None

    async def call(
        self, method: str, args: list[Any], kwargs: dict[str, Any], timeout: float
    ) -> Any:
        if self._over or not self._ready:
            raise StageDied(f"{self._label} is not running", stage=self._name)
        id = next(ids)
        self.send(Call(id, method, args, kwargs, time.time() + timeout))
        try:
            return await self._calls.wait(id, timeout)
        except TimeoutError:
            message = f"{self._label} did not answer {method!r} within {timeout:g} s"
            raise DeadlineExceeded(message, stage=self._name) from None

    def close(self) -> None:
        """Asks the process to leave, and kills it if it has not after a grace period."""
        if self._over:
            return
        self._over = True
        self._calls.fail_all(lambda: Aborted("the orchestrator was closed", stage=self._name))
        self._channel.send(Shutdown())
        self._timer.cancel()
        grace = SHUTDOWN_GRACE_S if self._ready else 0
        self._timer = self._loop.call_later(grace, self._process.kill)

    def error(self, fault: Fault, context: str = "") -> OmniError:
        kind: type[OmniError] = getattr(errors, fault.kind)
        message = f"stage {self._name!r}{context}: {fault.message}"
        return kind(message, stage=self._name, traceback=fault.traceback)

    def _on_message(self, message: Message) -> None:
        if self._over:
            return
        match message:
            case Emit() | Done():
                self._listener.on_message(message)
            case Failed(id, fault):
                self._calls.fail(id, self.error(fault))
                self._listener.on_message(message)
            case Reply(id, value):
                self._calls.answer(id, value)
            case Hello():
                try:
                    self.send(self._load)
                except InvalidRequest as error:
                    self._die(errors.ConfigError(str(error), stage=self._name))
            case Downloading(active):
                self._timer.cancel()
                if not active:
                    timeout = self._options.init_timeout
                    self._timer = self._loop.call_later(timeout, self._on_init_timeout)
            case Ready():
                self._ready = True
                self._timer.cancel()
                self._listener.on_ready(message)
            case Died(fault) if not self._ready:
                self._die(self.error(fault, " failed to load"))
            case Died(fault):
                text = f"{self._label} died: {fault.message}"
                self._die(StageDied(text, stage=self._name, traceback=fault.traceback))

    def _on_init_timeout(self) -> None:
        limit = self._options.init_timeout
        message = f"{self._label} was not ready within its init_timeout of {limit:g} s"
        self._die(DeadlineExceeded(message, stage=self._name))

    def _on_broken(self, error: DecodeError) -> None:
        """Most often the stage has just died and its shared memory with it, so its exit reports."""
        self._garbled = f" after an {error}"
        self._channel.close()
        self._process.kill()

    def _on_exit(self, code: int) -> None:
        self._channel.drain()  # what it finished before it died still counts
        how = ending(code) + self._garbled
        if code == -signal.SIGALRM and self._options.step_timeout:
            how = f"was ended: a step outran its step_timeout of {self._options.step_timeout:g} s"
        if output := self._process.last_output():
            how += f". Its last output:\n{output}"
        self._die(StageDied(f"{self._label} {how}", stage=self._name))
        self._timer.cancel()
        self._channel.close()
        self.exited.set()

    def _die(self, error: OmniError) -> None:
        """Where the sentinel, the process watch and the init timeout all end."""
        if self._over:
            return
        self._over = True
        self._timer.cancel()
        self._process.kill()
        self._calls.fail_all(lambda: copy_of(error))
        self._listener.on_death(error)


def copy_of(error: OmniError) -> OmniError:
    """Each waiter gets an error of its own, since it will carry that waiter's outputs."""
    return type(error)(str(error), stage=error.stage, traceback=error.traceback)
