"""Runs a worker as a subprocess, relays its output to the log, and reports how it ended."""

import io
import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from collections import deque
from contextlib import suppress
from signal import SIGKILL

import psutil

from ...transport.channel import Channel
from ...transport.messages import Load
from ...transport.piped import process_channel
from ..daemon_call import DaemonCall
from .environment import environment
from .launcher import Launcher

log = logging.getLogger("omnistage.stage")

_LOG_RECORD = re.compile(r"(DEBUG|INFO|WARNING|ERROR|CRITICAL):\S*:")  # logging's basic format.
# The write ends of pipes that the workers watch. A worker exits when its pipe closes, so it cannot
# outlive this process.
_lifelines: set[int] = set()


def _close_lifelines() -> None:
    """Keep a fork of this process, such as a DataLoader worker, from keeping the stages alive."""
    while _lifelines:
        os.close(_lifelines.pop())


os.register_at_fork(after_in_child=_close_lifelines)


class ProcessLauncher(Launcher):
    """The default launcher, which runs `python -m omnistage.workers` on this machine.

    A launcher for other machines can make one of these there, with an `env` of its own, and have
    it `spawn` a process that connects to a TCP address."""

    def __init__(self, load: Load, env: dict[str, str] | None = None) -> None:
        super().__init__(load)
        self._env = env or environment(self.options, load.rank)
        self._last_lines: deque[str] = deque(maxlen=20)
        self._socket_folder: str | None = None
        self._channel: Channel | None = None
        self._imports: list[str] = []  # What the process imports before it asks for its `Load`.
        self._reaped = False  # From then on, the pid may be another process's.

    def start(self) -> Channel:
        return self._channel or self._start()

    def stand_by(self) -> None:
        """Start the process ahead of `start`, and have it import the stage's engine."""
        self._imports = [self.options.engine.partition(":")[0]]
        self._channel = self._start()

    def is_standing_by(self) -> bool:
        """Return whether the process has finished its imports, and still lives."""
        return bool(not self.exited.done() and self._channel and self._channel.has_heard())

    def dismiss(self) -> None:
        """End a process that has only stood by."""
        assert self._channel is not None
        self.kill()
        self._channel.close()

    def _start(self) -> Channel:
        # A socket's path holds about 100 bytes, which a long TMPDIR would use up.
        short = len(os.fsencode(tempfile.gettempdir())) < 64
        self._socket_folder = tempfile.mkdtemp(prefix="omnistage-", dir=None if short else "/tmp")
        address = f"ipc://{self._socket_folder}/socket"
        channel = process_channel(address, bind=True, heartbeat_s=self.options.heartbeat_timeout)
        try:
            self.spawn(address)
        except BaseException:
            channel.close()
            raise
        return channel

    def spawn(self, address: str) -> None:
        """Start the process, which connects to `address`."""
        watched, self._lifeline = os.pipe()
        _lifelines.add(self._lifeline)
        try:
            # -P keeps files in the working folder from shadowing the libraries.
            python = [sys.executable, "-P", "-u", "-m", "omnistage.workers"]
            self._process = subprocess.Popen(
                [*python, self.load.label, address, str(watched), *self._imports],
                env={**os.environ, **self._env},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[watched],
                start_new_session=True,  # Ctrl-C reaches only the parent, which then winds down.
            )
        except BaseException:
            self._clean_up()
            raise
        finally:
            os.close(watched)
        self.pid = self._process.pid
        self.exited = DaemonCall(self._wait)

    def _wait(self) -> int:
        relay = threading.Thread(target=self._relay_output, daemon=True)
        relay.start()
        code = self._process.wait()
        self.kill()  # Whatever the stage started ends with it.
        self._reaped = True
        relay.join(0.5)
        self._clean_up()
        return code

    def _relay_output(self) -> None:
        assert self._process.stdout is not None
        with io.TextIOWrapper(self._process.stdout, "utf-8", "replace") as output:
            while line := output.readline(2000):
                if line := line.rstrip():
                    self._last_lines.append(line)
                    record = _LOG_RECORD.match(line)
                    level = getattr(logging, record[1]) if record else logging.INFO
                    log.log(level, "[%s] %s", self.load.label, line)

    def _clean_up(self) -> None:
        _lifelines.discard(self._lifeline)
        os.close(self._lifeline)
        if self._socket_folder:
            shutil.rmtree(self._socket_folder, ignore_errors=True)

    def kill(self, signal: int = SIGKILL) -> None:
        if not self._reaped:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal)

    def is_stopped(self) -> bool:
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
        return False

    def last_output(self) -> str:
        return "\n".join(self._last_lines.copy())
