"""The orchestrator's end of one worker: passes its messages on, and notices its death.

The worker sends Hello, gets Load, and sends Ready when it has loaded. From then on, `Link.send` is
the channel's own method, and the answers come through `Link._on_message`. The rest of this file
turns every way in which a worker can fail into one call of `on_death`.
"""

import asyncio
import sys
from collections.abc import Callable
from signal import SIGALRM, SIGTERM, Signals

from ...transport import errors
from ...transport.channel import LoopChannel
from ...transport.codec import DecodeError, EncodeError
from ...transport.errors import ConfigError, DeadlineExceeded, OmniError, StageDied
from ...transport.messages import Died, Downloading, Fault, Hello, Message, Ready, Shutdown
from ...transport.tcp.channel import VersionMismatch
from .launcher import ExitStatus, Launcher

LEAVE_S = 3.0  # From Shutdown to SIGTERM.
TERMINATE_S = 2.0  # From SIGTERM to SIGKILL.
KILL_S = 5.0  # From SIGKILL to giving up. A process that waits on a driver cannot be ended.
_EXIT_S = 1.0  # How long a lost connection waits for the exit that would explain it.
_LIFECYCLE_MESSAGES = frozenset({Hello, Downloading, Ready, Died})

# Gets every message from the worker, except Hello, Downloading and Died.
OnMessage = Callable[[Message], None]
# Gets the worker's failure. Called at most once, and never after the link was closed.
OnDeath = Callable[[OmniError], None]


def error_of(fault: Fault, stage: str, context: str = "") -> OmniError:
    """Return the exception for a fault that a worker reported."""
    kind: type[OmniError] = getattr(errors, fault.kind)
    return kind(
        f"stage {stage!r}{context}: {fault.message}", stage=stage, traceback=fault.traceback
    )


class Link:
    """Starts one worker through its launcher, talks to it, and supervises it until it exits.

    A worker reads Load first, so send it nothing until a message has come from it."""

    def __init__(self, launcher: Launcher, on_message: OnMessage, on_death: OnDeath) -> None:
        self._launcher, self._load = launcher, launcher.load
        options = self._options = launcher.options
        self._deliver, self._on_death = on_message, on_death
        self._is_rank = options.rank_count > 1 and not options.run_site.address
        self._loop = asyncio.get_running_loop()
        self._loaded = self._ended = False
        self._decode_error = ""
        self.serving = False  # The worker has loaded, and there is no sign of its death.

        channel = launcher.start()
        self._local, self.codec = channel.local, channel.codec
        self.codec.max_bytes = int(options.max_payload)
        self._channel = LoopChannel(channel, self._on_message, self._on_broken, self._on_lost)
        self.send, self.flush = self._channel.send, self._channel.flush
        self.pids = [launcher.pid]
        self.exited = launcher.exited  # Done once the worker is gone, after a death or `close`.
        self.exited.add_done_callback(self._on_exit)
        self._timer = self._loop.call_later(options.init_timeout, self._on_init_timeout)
        self._hello_timer = self._loop.call_later(options.heartbeat_timeout, self._on_no_hello)

    def _on_message(self, message: Message) -> None:
        if self._ended:
            return
        if type(message) in _LIFECYCLE_MESSAGES:
            self._on_lifecycle(message)
        else:
            self._deliver(message)

    # Starting and stopping.

    def _on_lifecycle(self, message: Message) -> None:
        match message:
            case Hello():
                self._on_hello(message)
            case Downloading(True):  # A download does not count against init_timeout.
                self._timer.cancel()
            case Downloading(False):
                self._set_timer(self._options.init_timeout, self._on_init_timeout)
            case Ready():
                if not self._loaded:
                    self._loaded = self.serving = True
                    self._timer.cancel()
                self.pids = [pid for pid, _ in message.ranks]
                self._deliver(message)
            case Died(fault) if not self._loaded:
                rank = f" (rank {self._load.rank})" if self._is_rank else ""
                self._die(error_of(fault, self._load.stage, f"{rank} failed to load"))
            case Died(fault):
                # An exception's text may quote any request, so only its type is in the message.
                raised = fault.kind != "StageDied" and fault.traceback
                cause = fault.message.partition(":")[0] if raised else fault.message
                self._fail(StageDied, f" died: {cause}", fault.traceback)

    def _on_hello(self, hello: Hello) -> None:
        self._hello_timer.cancel()
        self.pids = [hello.pid]
        try:
            self.send(self._load)
        except EncodeError as error:
            self._die(error_of(Fault("ConfigError", str(error)), self._load.stage))

    def close(self) -> None:
        """Ask the worker to exit. Terminate it if it does not, and then kill it."""
        if not self._ended:
            self._end()
            if self._loaded and not self._options.run_site.address:
                self._set_timer(LEAVE_S, self._terminate)
            else:
                self._launcher.kill()

    def _terminate(self) -> None:
        self._launcher.kill(SIGTERM)
        self._set_timer(TERMINATE_S, self._launcher.kill)

    def _set_timer(self, seconds: float, callback: Callable[[], None]) -> None:
        self._timer.cancel()
        self._timer = self._loop.call_later(seconds, callback)

    # Failures.

    def kill(self, why: str) -> None:
        """Kill the worker. This counts as a death, unless the link was closed."""
        # The output may quote any request, so it stays out of the message, which clients see.
        output = self._launcher.last_output()
        self._fail(StageDied, f" {why}", output and f"Its last output:\n{output}")
        self._launcher.kill()

    def _on_init_timeout(self) -> None:
        limit = self._options.init_timeout
        self._fail(DeadlineExceeded, f" was not ready within its init_timeout of {limit:g} s")

    def _on_no_hello(self) -> None:
        """Check on a worker that has not connected yet, and so has no heartbeat.

        Only the system can tell a stopped process from an interpreter that is slow to start."""
        if self._launcher.is_stopped():
            self._on_silence()
        else:
            limit = self._options.heartbeat_timeout
            self._hello_timer = self._loop.call_later(limit, self._on_no_hello)

    def _on_silence(self) -> None:
        how = "was ended: it was" if self._local else "lost its link: that was closed, or"
        limit = self._options.heartbeat_timeout
        self.kill(f"{how} silent for its heartbeat_timeout of {limit:g} s")

    def _on_broken(self, error: DecodeError) -> None:
        """Handle an unreadable frame.

        Most often a local worker has just died, and its shared memory with it. So the report is
        left to `_on_exit`, which knows how the process ended."""
        self.serving = False
        self._decode_error = f" after an {error}"
        self._channel.close()
        if isinstance(error, VersionMismatch):
            self._fail(ConfigError, f": {error}")
        elif not self._local:
            self.kill(f"lost its link{self._decode_error}")
        self._launcher.kill()

    def _on_lost(self) -> None:
        """Handle a lost connection: the heartbeat cut it, or the worker is about to exit."""
        self.serving = False
        self._channel.drain(sys.maxsize)
        if not self._ended:
            self._set_timer(_EXIT_S, self._on_silence)
            self._launcher.on_lost()

    def _on_exit(self, exited: asyncio.Future[ExitStatus]) -> None:
        if exited.cancelled():  # The event loop is shutting down.
            return
        self.serving = False
        self._channel.drain(sys.maxsize)  # What the worker finished before it died still counts.
        status = exited.exception() or exited.result()
        if isinstance(status, BaseException):
            self._fail(type(status) if isinstance(status, OmniError) else StageDied, f" {status}")
        elif status == -SIGALRM and (limit := self._options.step_timeout):
            self.kill(f"was ended: a step outran its step_timeout of {limit:g} s")
        else:
            self.kill(_describe_exit(status) + self._decode_error)
        self._timer.cancel()
        self._channel.close()

    def _fail(self, kind: type[OmniError], problem: str, traceback: str = "") -> None:
        """Die with an error whose message is the worker's name, followed by `problem`."""
        load = self._load
        rank = f", rank {load.rank}" if self._is_rank else ""
        message = f"stage {load.stage!r} (replica {load.replica}{rank}){problem}"
        self._die(kind(message, stage=load.stage, traceback=traceback))

    def _die(self, error: OmniError) -> None:
        """Kill the worker and report its death, once. Every failure ends here."""
        if not self._ended:
            self._end()
            self._launcher.kill()
            self._on_death(error)

    def _end(self) -> None:
        self._ended, self.serving = True, False
        self._timer.cancel()
        self._hello_timer.cancel()
        self.send(Shutdown())


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    name = Signals(-code).name if -code in set(Signals) else f"signal {-code}"
    return f"was killed by {name}"
