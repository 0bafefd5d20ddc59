"""The interface between a `Link` and whatever runs its worker."""

import asyncio
from collections.abc import Sequence
from signal import SIGKILL
from typing import NamedTuple, Protocol

from ...transport.channel import Channel
from ...transport.errors import OmniError
from ..options.common import StageOptions

# A return code, or an error whose message continues the sentence "stage 'x' (replica 0) ...".
ExitStatus = int | OmniError


class ReplicaSpec(NamedTuple):
    """The replica that is to be launched."""

    options: StageOptions
    number: int
    labels: list[str]  # One for each rank, such as "painter:0.1", for logs and process titles.
    restarting: bool  # An earlier worker of this replica had become ready.


class Launcher(Protocol):
    """Runs one worker, from its start to its exit. A restart gets a new launcher.

    A subclass implements `for_replica`, `open_channel` and `start`. The defaults of the other
    methods suit a worker that cannot be sent signals."""

    exited: asyncio.Future[ExitStatus]  # Set by `start`. Done once the worker is gone.
    pid: int = 0  # Set by `start`, if it is known before the worker's Hello.
    threads: int | None = None  # The worker's CPU threads, if the launcher decides them.

    @classmethod
    async def prepare(cls, stages: list[StageOptions]) -> None:
        """Do any slow setup, once, before a pipeline launches these stages."""
        return None

    @classmethod
    def for_replica(cls, replica: ReplicaSpec) -> Sequence["Launcher"]:
        """Return a launcher for each of the replica's ranks, or raise ConfigError."""

    def open_channel(self, heartbeat_s: float) -> Channel:
        """Return the orchestrator's end of the channel to the worker."""

    def start(self, address: str) -> None:
        """Start the worker without blocking. `address` is that of the opened channel."""

    def kill(self, signal: int = SIGKILL) -> None:
        """Send SIGTERM or SIGKILL. This may be called repeatedly, and after the worker's exit."""
        self.report_exit(0)

    def report_exit(self, status: ExitStatus) -> None:
        """Complete `exited`, unless it is done already."""
        if not self.exited.done():
            self.exited.set_result(status)

    def on_lost(self) -> None:
        """React to the end of the channel's connection. A process need not: its exit says why."""
        return None

    def is_stopped(self) -> bool:
        """Return whether the worker is suspended, as by SIGSTOP."""
        return False

    def last_output(self) -> str:
        """Return the last lines that the worker printed, for the report of its death."""
        return ""
