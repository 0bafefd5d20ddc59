"""Ends this process, and all that it started, when the parent's end of a pipe closes."""

import fcntl
import os
import signal
import sys
import threading


def hold(pipe: int) -> None:
    os.set_inheritable(pipe, False)
    if sys.platform == "linux":
        # The kernel does the killing, so it works even while native code holds the GIL.
        fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:  # for other systems, and for a parent that is gone already
        os.read(pipe, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
