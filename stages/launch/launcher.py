"""The interface between a `Link` and whatever runs its worker."""

import asyncio
from abc import ABC, abstractmethod
from signal import SIGKILL
from typing import Self

from msgspec import structs

from ...transport.channel import Channel
from ...transport.errors import OmniError
from ...transport.messages import Load
from ..options.common import StageOptions

# A return code, or an error whose message continues the sentence "stage 'x' (replica 0) ...".
ExitStatus = int | OmniError


class Launcher(ABC):
    """Runs one worker, from its start to its exit. A restart gets a new launcher.

    `load` describes the worker, and is also the first message that the worker gets. A subclass
    must implement only `start`. The other defaults suit a worker that cannot be sent signals."""

    exited: asyncio.Future[ExitStatus]  # Set by `start`. Done once the worker is gone.
    pid = 0  # Set by `start`, if it is known before the worker's Hello.

    def __init__(self, load: Load) -> None:
        self.load = load
        self.options: StageOptions = load.options

    @classmethod  # noqa: B027
    async def prepare(cls, stages: list[StageOptions]) -> None:
        """Do any slow setup, once, before a pipeline launches these stages."""

    @classmethod
    def for_replica(cls, load: Load) -> list[Self]:
        """Return a launcher for each of the replica's ranks, or raise ConfigError."""
        return [cls(structs.replace(load, rank=rank)) for rank in range(load.rank_count)]

    @abstractmethod
    def start(self) -> Channel:
        """Start the worker without blocking, and return our end of the channel to it."""

    def kill(self, signal: int = SIGKILL) -> None:
        """Send SIGTERM or SIGKILL. This may be called repeatedly, and after the worker's exit."""
        self.report_exit(0)

    def report_exit(self, status: ExitStatus) -> None:
        """Complete `exited`, unless it is done already."""
        if not self.exited.done():
            self.exited.set_result(status)

    def on_lost(self) -> None:  # noqa: B027
        """React to the end of the channel's connection. A process need not: its exit says why."""

    def is_stopped(self) -> bool:
        """Return whether the worker is suspended, as by SIGSTOP."""
        return False

    def last_output(self) -> str:
        """Return the last lines that the worker printed, for the report of its death."""
        return ""
