"""Keeps processes ready to replace a model stage's, because imports are most of a start."""

import asyncio
import logging
from contextlib import suppress
from pathlib import Path

import psutil
from msgspec import structs

from ...transport.messages import Load
from ..options.common import ModelOptions
from .launcher import ExitStatus, Launcher
from .link import KILL_S
from .process import ProcessLauncher

log = logging.getLogger("omnistage")
DELAY_S = 10.0  # A replica serves for this long first, so that a short script pays nothing.
LEAST_FREE_BYTES = 2 * 2**30  # For each process. That is several times what one takes.


class Standby:
    """The processes that will be a replica's next: one for each rank, or none.

    Each has imported the stage's engine, and waits for its `Load`. It has run none of the user's
    code, and holds no weights, so it then starts just as a new process would."""

    def __init__(self) -> None:
        self._exits: list[asyncio.Future[ExitStatus]] = []  # Of processes that were not needed.
        self._launchers: list[ProcessLauncher] = []
        self._load: Load | None = None
        self._timer: asyncio.TimerHandle | None = None

    def take(self, load: Load, kind: type[Launcher]) -> list[Launcher]:
        """Return the launchers for a new start of the replica: those that stand by, or new ones."""
        self._load = load if kind is ProcessLauncher and _may_stand_by(load) else None
        launchers = kind.for_replica(load)
        if self._launchers and all(each.is_standing_by() for each in self._launchers):
            for waiting, new in zip(self._launchers, launchers, strict=True):
                waiting.load = structs.replace(new.load, downloaded=True)
            launchers, self._launchers = [*self._launchers], []
        self.close()
        return launchers

    def on_serving(self) -> None:
        """Plan the start of the processes, now that the replica serves."""
        if self._load and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(DELAY_S, self._start, self._load)

    def _start(self, load: Load) -> None:
        if free_bytes() < LEAST_FREE_BYTES * load.rank_count:
            log.info("%s has no standby process, because memory is short", load.label)
            return
        try:
            for launcher in ProcessLauncher.for_replica(load):
                launcher.stand_by()
                self._launchers.append(launcher)
        except Exception as refusal:  # Such as when no file descriptors are left.
            log.warning("%s has no standby process: %s", load.label, refusal)
            self.close()

    def close(self) -> None:
        """End the processes that stand by, and start none until the replica serves again."""
        if self._timer:
            self._timer.cancel()
        self._exits = [each for each in self._exits if not each.done()]
        for launcher in self._launchers:
            launcher.dismiss()
            self._exits.append(launcher.exited)
        self._launchers, self._timer = [], None

    async def exited(self) -> None:
        """Wait until the processes that `close` has ended are gone."""
        if self._exits:
            await asyncio.wait(self._exits, timeout=KILL_S)


def _may_stand_by(load: Load) -> bool:
    """A plugin's engine is the user's code, which may do anything when it is imported."""
    options = load.options
    is_ours = isinstance(options, ModelOptions) and options.engine.startswith("omnistage.")
    return is_ours and options.standby and options.max_restarts > 0


def free_bytes(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Return the memory that is available on this machine, and within its container's limit."""
    free = psutil.virtual_memory().available
    v1 = "memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"
    for files in (("memory.max", "memory.current"), v1):
        with suppress(OSError, ValueError):  # Without a limit, the file says "max".
            limit, used = (int((cgroup / name).read_text()) for name in files)
            free = min(free, limit - used)
    return free
