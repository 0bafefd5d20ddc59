"""Connects to a replica that `omnistage stage` runs, in place of starting a worker."""

import asyncio
from typing import NamedTuple, Self

from ...transport.errors import ConfigError, StageDied
from ...transport.tcp.channel import TcpChannel
from ..options.sites import KEY_VARIABLE, key_for
from .launcher import Launcher, ReplicaSpec


class Claim(NamedTuple):
    """What a replica tells an attached stage, and remembers of it, when it connects."""

    owner: str = ""  # The same for all of the replica's connections.
    again: bool = False  # The replica has been attached before.
    fresh: bool = False  # The stage is to start a new process.


class AttachedLauncher(Launcher):
    """The launcher for a stage with an `address`.

    `kill` only hangs up. The stage then drops its requests, and waits for the next connection."""

    def __init__(self, replica: ReplicaSpec) -> None:
        self._replica, self._site = replica, replica.options.run_site
        self._address = self._site.addresses[replica.number]
        self._key = key_for(self._address, self._site.key_file)

    @classmethod
    def for_replica(cls, replica: ReplicaSpec) -> list[Self]:
        return [cls(replica)]  # One connection serves all ranks, which the other machine runs.

    def open_channel(self, heartbeat_s: float) -> TcpChannel:
        self._channel = TcpChannel(self._address, self._key, bind=False, heartbeat_s=heartbeat_s)
        # On a restart, keep trying: a stage that is ending hangs up, and so does its proxy.
        self._channel.fails_on_hang_up = not self._replica.restarting
        return self._channel

    def start(self, address: str) -> None:
        loop = asyncio.get_running_loop()
        self.exited = loop.create_future()
        timer = loop.call_later(self._site.patience_s, self._on_connect_timeout)
        self.exited.add_done_callback(lambda _: timer.cancel())

    def _on_connect_timeout(self) -> None:
        if not self._channel.peer:
            how = f"within its connect_timeout of {self._site.patience_s:g} s"
            self.report_exit(StageDied(f"did not answer at {self._address} {how}"))

    def on_lost(self) -> None:
        if self._channel.peer:
            limit = self._replica.options.heartbeat_timeout
            why = f"that was closed, or silent for its heartbeat_timeout of {limit:g} s"
            self.report_exit(StageDied(f"lost its link to {self._address}: {why}"))
        else:
            why = "it has another key, or no stage listens there"
            remedy = f"another user or machine needs its key, in {KEY_VARIABLE} or `key_file`"
            self.report_exit(ConfigError(f"hung up at {self._address}: {why}; {remedy}"))
