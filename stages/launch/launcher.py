"""What a link asks of whatever runs its stage: a process, a thread, a connection or Ray."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from ...transport.channel import Channel
from ...transport.errors import OmniError

Ending = int | OmniError  # a return code, or why there is no process to give one


class Launcher(ABC):
    @abstractmethod
    def channel(self, heartbeat_s: float) -> Channel:
        """Taken before `start`."""

    @abstractmethod
    def start(self, on_exit: Callable[[Ending], None]) -> int:
        """Returns the pid, or 0 if that is not known yet."""

    @abstractmethod
    def kill(self) -> None: ...

    def terminate(self) -> None:
        self.kill()

    def on_lost(self) -> None:  # noqa: B027
        """Its channel has lost the peer. Where there is a process, its exit will say why."""

    def is_stopped(self) -> bool:
        return False

    def last_output(self) -> str:
        return ""
