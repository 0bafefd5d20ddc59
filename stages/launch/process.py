"""Starts a stage's process, relays its output, and reports how it ended."""

import asyncio
import io
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress

import psutil

from ...transport.channel import Channel
from .launcher import Launcher

log = logging.getLogger("omnistage.stage")

_RECORD = re.compile(r"(DEBUG|INFO|WARNING|ERROR|CRITICAL):\S*:")  # logging's basic format
_lifelines: set[int] = set()


def _drop_lifelines() -> None:
    """A fork of the parent, such as a DataLoader worker, must not keep the stages alive."""
    while _lifelines:
        os.close(_lifelines.pop())


os.register_at_fork(after_in_child=_drop_lifelines)


class StageProcess(Launcher):
    """Take its `channel`, or set the `address` of another's; then `start`."""

    address: str

    def __init__(self, label: str, env: Mapping[str, str]) -> None:
        self._label = label
        self._env = env
        self._tail: deque[str] = deque(maxlen=20)
        self._ended = False
        self._folder: str | None = None

    def channel(self, heartbeat_s: float) -> Channel:
        # A socket's path holds about 100 bytes, which a long TMPDIR would use up.
        short = len(os.fsencode(tempfile.gettempdir())) < 64
        self._folder = tempfile.mkdtemp(prefix="omnistage-", dir=None if short else "/tmp")
        self.address = f"ipc://{self._folder}/socket"
        return Channel(self.address, bind=True, heartbeat_s=heartbeat_s)

    def start(self, on_exit: Callable[[int], None]) -> int:
        """Returns the pid. `on_exit` gets the return code, on the running loop."""
        held, self._lifeline = os.pipe()
        _lifelines.add(self._lifeline)
        try:
            # -P: files in the working folder must not shadow the libraries.
            python = [sys.executable, "-P", "-u", "-m", "omnistage.workers"]
            self._process = subprocess.Popen(
                [*python, self._label, self.address, str(held)],
                env={**os.environ, **self._env},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[held],
                start_new_session=True,  # Ctrl-C reaches the parent alone, which winds down
            )
        except BaseException:
            self._clean_up()
            raise
        finally:
            os.close(held)
        relay = threading.Thread(target=self._relay, daemon=True)
        relay.start()
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._watch, args=(relay, loop, on_exit), daemon=True).start()
        return self._process.pid

    def _relay(self) -> None:
        assert self._process.stdout is not None
        with io.TextIOWrapper(self._process.stdout, "utf-8", "replace") as output:
            while line := output.readline(2000):
                if line := line.rstrip():
                    self._tail.append(line)
                    record = _RECORD.match(line)
                    level = getattr(logging, record[1]) if record else logging.INFO
                    log.log(level, "[%s] %s", self._label, line)

    def _watch(
        self, relay: threading.Thread, loop: asyncio.AbstractEventLoop, done: Callable[[int], None]
    ) -> None:
        code = self._process.wait()
        self.kill()  # whatever the stage started goes with it
        self._ended = True
        relay.join(0.5)
        self._clean_up()
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(done, code)

    def _clean_up(self) -> None:
        _lifelines.discard(self._lifeline)
        os.close(self._lifeline)
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def terminate(self) -> None:
        self._signal(signal.SIGTERM)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        if not self._ended:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)

    def is_stopped(self) -> bool:
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED
        return False

    def last_output(self) -> str:
        return "\n".join(self._tail.copy())


def ending(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    return f"was killed by {name}"
