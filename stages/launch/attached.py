"""Connects to a replica that `omnistage stage` runs, in place of starting a worker."""

import asyncio
from typing import Self

from ...transport.errors import ConfigError, StageDied
from ...transport.messages import Load
from ...transport.tcp.channel import TcpChannel
from ..options.launch import KEY_VARIABLE, key_for
from .launcher import Launcher


class AttachedLauncher(Launcher):
    """The launcher for a stage with an `address`.

    `kill` only hangs up. The stage then drops its requests, and waits for the next connection."""

    @classmethod
    def for_replica(cls, load: Load) -> list[Self]:
        return [cls(load)]  # One connection serves all ranks, which the other machine runs.

    def __init__(self, load: Load) -> None:
        super().__init__(load)
        self._site = self.options.run_site
        self._address = self._site.addresses[load.replica]
        self._key = key_for(self._address, self._site.key_file)

    def start(self) -> TcpChannel:
        loop, heartbeat_s = asyncio.get_running_loop(), self.options.heartbeat_timeout
        self._channel = TcpChannel(self._address, self._key, bind=False, heartbeat_s=heartbeat_s)
        # On a restart, keep trying: a stage that is ending hangs up, and so does its proxy.
        self._channel.fails_on_hang_up = not self.load.restarting
        self.exited = loop.create_future()
        timer = loop.call_later(self._site.patience_s, self._on_connect_timeout)
        self.exited.add_done_callback(lambda _: timer.cancel())
        return self._channel

    def _on_connect_timeout(self) -> None:
        if not self._channel.peer:
            how = f"within its connect_timeout of {self._site.patience_s:g} s"
            self.report_exit(StageDied(f"did not answer at {self._address} {how}"))

    def on_lost(self) -> None:
        if self._channel.peer:
            limit = self.options.heartbeat_timeout
            why = f"that was closed, or silent for its heartbeat_timeout of {limit:g} s"
            self.report_exit(StageDied(f"lost its link to {self._address}: {why}"))
        else:
            why = "it has another key, or no stage listens there"
            remedy = f"another user or machine needs its key, in {KEY_VARIABLE} or `key_file`"
            self.report_exit(ConfigError(f"hung up at {self._address}: {why}; {remedy}"))
