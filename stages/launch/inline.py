"""Runs a worker on a thread of the caller's process, where a debugger can reach it."""

import os

from ...transport.channel import Channel
from ...transport.sockets import inproc_address
from ..daemon_call import DaemonCall
from .launcher import Launcher


class InlineLauncher(Launcher):
    """The launcher for `inline: true`.

    A thread cannot be killed, so `kill` abandons it. It reads Shutdown if its step ever returns."""

    def start(self) -> Channel:
        ours = Channel(inproc_address(), bind=True)
        theirs = Channel(ours.address, bind=False)  # Connect now, before our end can close.
        self.exited = DaemonCall(lambda: _serve(theirs), f"omnistage {self.load.label}")
        self.pid = os.getpid()
        return ours


def _serve(channel: Channel) -> int:
    from ...workers.serve import serve_inline  # The one import from stages/ to workers/.

    serve_inline(channel)
    return 0
