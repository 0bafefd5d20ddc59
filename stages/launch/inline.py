"""Runs a worker on a thread of the caller's process, where a debugger can reach it."""

import os
from dataclasses import dataclass
from typing import Self

from ...transport.channel import Channel
from ...transport.sockets import inproc_address
from ..daemon_call import DaemonCall
from .launcher import Launcher, ReplicaSpec


@dataclass
class InlineLauncher(Launcher):
    """The launcher for `inline: true`.

    A thread cannot be killed, so `kill` abandons it. It reads Shutdown if its step ever returns."""

    label: str

    @classmethod
    def for_replica(cls, replica: ReplicaSpec) -> list[Self]:
        return [cls(replica.labels[0])]

    def open_channel(self, heartbeat_s: float) -> Channel:
        return Channel(inproc_address(), bind=True)

    def start(self, address: str) -> None:
        channel = Channel(address, bind=False)  # Connect now, before the other end can close.
        self.exited = DaemonCall(lambda: _serve(channel), f"omnistage {self.label}")
        self.pid = os.getpid()


def _serve(channel: Channel) -> int:
    from ...workers.serve import serve_inline  # The one import from stages/ to workers/.

    serve_inline(channel)
    return 0
