"""In place of a process: the connection to a stage that `omnistage stage` runs."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from ...transport.errors import ConfigError, StageDied
from ...transport.tcp.channel import TcpChannel
from ..options.common import StageOptions
from ..options.sites import KEY_VARIABLE, key_for
from .launcher import Ending, Launcher


class Claim(NamedTuple):
    """How a replica comes to an attached stage."""

    owner: str = ""  # the same for each of its connections
    again: bool = False  # it has been attached before
    fresh: bool = False  # the stage is to start a new process


class Attachment(Launcher):
    """Ending it only hangs up. The stage drops its requests, and waits for the next connection."""

    def __init__(self, address: str, options: StageOptions, again: bool) -> None:
        self._again = again
        self._address = address
        self._key = key_for(address, options.run_site.key_file)
        self._patience_s = options.run_site.patience_s
        self._on_exit: Callable[[Ending], None] | None = None
        self._loop = asyncio.get_running_loop()

    def channel(self, heartbeat_s: float) -> TcpChannel:
        self._heartbeat_s = heartbeat_s
        self._channel = TcpChannel(self._address, self._key, bind=False, heartbeat_s=heartbeat_s)
        # A stage that is ending hangs up too, and so does a proxy while it is away.
        self._channel.minds_rebuffs = not self._again
        return self._channel

    def start(self, on_exit: Callable[[Ending], None]) -> int:
        self._on_exit = on_exit
        self._timer = self._loop.call_later(self._patience_s, self._check_reached)
        return 0

    def _check_reached(self) -> None:
        if not self._channel.greeted:
            how = f"within its connect_timeout of {self._patience_s:g} s"
            self._end(StageDied(f"did not answer at {self._address} {how}"))

    def on_lost(self) -> None:
        if self._channel.greeted:
            how = f"that was closed, or silent for its heartbeat_timeout of {self._heartbeat_s:g} s"
            self._end(StageDied(f"lost its link to {self._address}: {how}"))
        else:
            why = "it has another key, or no stage listens there"
            remedy = f"another user or machine needs its key, in {KEY_VARIABLE} or `key_file`"
            self._end(ConfigError(f"hung up at {self._address}: {why}; {remedy}"))

    def _end(self, ending: Ending = 0) -> None:
        self._timer.cancel()
        on_exit, self._on_exit = self._on_exit, None
        if on_exit:
            on_exit(ending)

    def kill(self) -> None:
        self._loop.call_soon(self._end)
