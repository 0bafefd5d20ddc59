"""The parent's end of one stage process, from its start to its death."""

import asyncio
import signal
import sys
import time
from collections.abc import Callable
from typing import Protocol

from msgspec import structs

from ...transport import errors
from ...transport.channel import LoopChannel
from ...transport.codec import DecodeError, EncodeError
from ...transport.errors import ConfigError, DeadlineExceeded, OmniError, StageDied
from ...transport.messages import (
    Call,
    Died,
    Downloading,
    Fault,
    Hello,
    Load,
    Message,
    Ready,
    Shutdown,
    Stepped,
)
from ...transport.tcp.channel import Mismatch
from ..options.common import StageOptions
from .launcher import Ending, Launcher
from .process import ending

LEAVE_S = 3.0  # from Shutdown to SIGTERM
TERMINATE_S = 2.0  # from SIGTERM to SIGKILL
_EXIT_S = 1.0  # from a lost link to the exit that would explain it
_CONTROL = frozenset({Hello, Downloading, Ready, Died})


class Watcher(Protocol):
    def on_message(self, message: Message) -> None: ...

    def on_death(self, error: OmniError) -> None:
        """Called once, whatever the cause, unless the link was closed first."""

    def on_exit(self) -> None: ...


def error_of(fault: Fault, stage: str, context: str = "") -> OmniError:
    kind: type[OmniError] = getattr(errors, fault.kind)
    message = f"stage {stage!r}{context}: {fault.message}"
    return kind(message, stage=stage, traceback=fault.traceback)


class Link:
    def __init__(self, load: Load, launcher: Launcher, watcher: Watcher) -> None:
        options: StageOptions = load.options
        self._name, self._load, self._options = load.stage, load, options
        ranked = options.rank_count > 1 and not options.run_site.address
        self._rank = f", rank {load.rank}" * ranked
        self._label = f"stage {load.stage!r} (replica {load.replica}{self._rank})"
        self._launcher = launcher
        self._watcher = watcher
        self._loop = asyncio.get_running_loop()
        self._early: list[Message] | None = []  # to follow Load
        self._loaded = False
        self._over = False
        self._garbled = ""
        self._ahead = (0.0, 0.0)  # its machine's `time` and `perf_counter`, less ours
        self.serving = False  # it has loaded, and there is no sign of its death

        channel = launcher.channel(options.heartbeat_timeout)
        self._local = channel.local
        self.codec = channel.codec
        self.codec.max_bytes = int(options.max_payload)
        self._channel = LoopChannel(channel, self._on_message, self._on_broken, self._on_lost)
        try:
            self.pids = [launcher.start(self._on_exit)]
        except BaseException:
            self._channel.close()
            raise
        self._timer = self._loop.call_later(options.init_timeout, self._on_init_timeout)
        self._hello_timer = self._loop.call_later(options.heartbeat_timeout, self._on_no_hello)

    def send(self, message: Message) -> None:
        if self._early is not None:
            self._early.append(message)
        elif self._local or not isinstance(message, Call):
            self._channel.send(message)
        else:
            self._channel.send(structs.replace(message, deadline=message.deadline + self._ahead[0]))

    def flush(self) -> None:
        """Sends now what would have left at the end of the loop's turn."""
        self._channel.flush()

    def close(self) -> None:
        """Asks the process to leave; then terminates it; then kills it."""
        if not self._over:
            self._end()
            if self._loaded and not self._options.run_site.address:
                self._set_timer(LEAVE_S, self._terminate)
            else:
                self._launcher.kill()

    def _terminate(self) -> None:
        self._launcher.terminate()
        self._set_timer(TERMINATE_S, self._launcher.kill)

    def kill(self, why: str) -> None:
        """Unless the link was closed, this counts as a death."""
        self._die(self._death(why))
        self._launcher.kill()

    def _on_message(self, message: Message) -> None:
        if self._over:
            return
        if type(message) not in _CONTROL:
            if not self._local and isinstance(message, Stepped):
                ahead = self._ahead[1]
                message = Stepped(message.ids, message.began - ahead, message.ended - ahead)
            self._watcher.on_message(message)
            return
        match message:
            case Hello():
                self._greet(message)
            case Downloading(True):
                self._timer.cancel()
            case Downloading(False):
                self._set_timer(self._options.init_timeout, self._on_init_timeout)
            case Ready():
                if not self._loaded:
                    self._loaded = self.serving = True
                    self._timer.cancel()
                self.pids = [pid for pid, _ in message.ranks]
                self._watcher.on_message(message)
            case Died(fault) if not self._loaded:
                rank = f" (rank {self._load.rank})" * bool(self._rank)
                self._die(error_of(fault, self._name, f"{rank} failed to load"))
            case Died(fault):
                # An exception's text may quote any request, so only its type is in the message.
                raised = fault.kind != "StageDied" and fault.traceback
                cause = fault.message.partition(":")[0] if raised else fault.message
                text = f"{self._label} died: {cause}"
                self._die(StageDied(text, stage=self._name, traceback=fault.traceback))

    def _greet(self, hello: Hello) -> None:
        self._hello_timer.cancel()
        self.pids = [hello.pid]
        self._ahead = hello.time - time.time(), hello.clock - time.perf_counter()
        early, self._early = self._early or [], None
        try:
            self._channel.send(self._load)
        except EncodeError as error:
            self._die(ConfigError(f"stage {self._name!r}: {error}", stage=self._name))
        self._channel.flush()  # a stage reads Load alone
        for message in early:
            self.send(message)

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
        how = "was ended: it was" if self._local else "lost its link: that was closed, or"
        self.kill(
            f"{how} silent for its heartbeat_timeout of {self._options.heartbeat_timeout:g} s"
        )

    def _on_broken(self, error: DecodeError) -> None:
        """Most often the stage has just died and its shared memory with it, so its exit reports."""
        self.serving = False
        self._garbled = f" after an {error}"
        self._channel.close()
        if isinstance(error, Mismatch):
            self._die(ConfigError(f"{self._label}: {error}", stage=self._name))
        elif not self._local:
            self._die(self._death(f"lost its link{self._garbled}"))
        self._launcher.kill()

    def _on_lost(self) -> None:
        """The heartbeat cut the link, or the process is on its way out and will soon say how."""
        self.serving = False
        self._channel.drain(sys.maxsize)
        if not self._over:
            self._set_timer(_EXIT_S, self._on_silence)
            self._launcher.on_lost()

    def _on_exit(self, code: Ending) -> None:
        self.serving = False
        self._channel.drain(sys.maxsize)  # what it finished before it died still counts
        if isinstance(code, OmniError):
            self._die(type(code)(f"{self._label} {code}", stage=self._name))
        elif code == -signal.SIGALRM and (limit := self._options.step_timeout):
            self._die(self._death(f"was ended: a step outran its step_timeout of {limit:g} s"))
        else:
            self._die(self._death(ending(code) + self._garbled))
        self._timer.cancel()
        self._channel.close()
        self._watcher.on_exit()

    def _death(self, how: str) -> StageDied:
        """The output may quote any request, so it stays out of the message, which clients see."""
        output = self._launcher.last_output()
        trace = output and f"Its last output:\n{output}"
        return StageDied(f"{self._label} {how}", stage=self._name, traceback=trace)

    def _die(self, error: OmniError) -> None:
        """Where the sentinel, the process watch, the heartbeat and the init timeout all end."""
        if not self._over:
            self._end()
            self._launcher.kill()
            self._watcher.on_death(error)

    def _end(self) -> None:
        self._over, self.serving = True, False
        self._timer.cancel()
        self._hello_timer.cancel()
        self._channel.send(Shutdown())
