"""Runs a contender as a separate program."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import psutil

START_S = 300
_ANSWER = "answer: "


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def module(name: str) -> list[str]:
    return [sys.executable, "-m", f"{__package__}.{name}"]


class Program:
    """A process that is killed, with its children, when the `with` block ends.

    With `polls`, the processes are stopped between their turns, so that their polling costs the
    other contenders nothing.
    """

    def __init__(self, *command: object, env: Mapping[str, str] = {}, polls: bool = False) -> None:
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._polls = polls
        self._process = subprocess.Popen(
            [*map(str, command)],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            env={**os.environ, **env},
            text=True,
        )
        self._read = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._each(psutil.Process.kill)
        self._process.wait()
        self._log.close()

    def processes(self) -> list[psutil.Process]:
        own = psutil.Process(self._process.pid)
        return [own, *own.children(recursive=True)]

    def _each(self, act: Callable[[psutil.Process], None]) -> None:
        for process in self.processes() if self._process.poll() is None else ():
            with suppress(psutil.NoSuchProcess):
                act(process)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Let a program that `polls` run until the block ends."""
        if self._polls:
            self._each(psutil.Process.resume)
            time.sleep(1)  # for the timers that came due
        yield
        if self._polls:
            self._each(psutil.Process.suspend)

    def until(self, attempt: Callable[[], Any]) -> Any:
        """Repeat `attempt` until it returns something other than None, and return that."""
        deadline = time.monotonic() + START_S
        while time.monotonic() < deadline and self._process.poll() is None:
            with suppress(OSError):
                if (result := attempt()) is not None:
                    return result
            time.sleep(0.2)
        self._log.seek(0)
        raise SystemExit(f"{self._process.args!r} did not answer:\n{self._log.read()[-4000:]}")

    def ask(self, *question: Any) -> Any:
        """Send arguments to a program that runs `answer`, and return its reply."""

        def answered() -> Any:
            news = os.pread(self._log.fileno(), 2**26, self._read)
            _, _, rest = news.partition(_ANSWER.encode())
            if b"\n" not in rest:
                return None
            self._read += len(news)
            return json.loads(rest.partition(b"\n")[0])

        with self.turn():
            print(json.dumps(question), file=self._process.stdin, flush=True)
            return self.until(answered)


def ray_program(*arguments: object) -> Program:
    """Start on_ray.py, with the settings from Ray's pages on tuning and on serialization."""
    env = {"RAY_SERVE_THROUGHPUT_OPTIMIZED": "1", "RAY_ENABLE_ZERO_COPY_TORCH_TENSORS": "1"}
    return Program(*module("on_ray"), *arguments, env=env, polls=True)


def answer(respond: Callable[..., Any]) -> None:
    """Reply to each `Program.ask` with what `respond` returns for its arguments."""
    for line in sys.stdin:
        os.write(1, f"{_ANSWER}{json.dumps(respond(*json.loads(line)))}\n".encode())


@contextmanager
def omnistage_server(config: dict[str, Any] | str, port: int, *flags: str) -> Iterator[Program]:
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(config, dict):
            (path := Path(folder, "pipeline.yaml")).write_text(json.dumps(config))
            config = str(path)
        command = [sys.executable, "-m", "omnistage", "serve", config, "--port", port, *flags]
        with Program(*command) as server:
            yield server
