"""The entry point of a stage's process.

The arguments are a label for the process title, the parent's address, and the file descriptor of
the lifeline: a pipe that closes when the parent ends. Any further arguments are modules, which a
standby process imports before it is needed."""

import faulthandler
import fcntl
import gc
import logging
import os
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from setproctitle import setproctitle

from ..stages.callables import own_the_process
from ..stages.options.launch import KEY_VARIABLE
from ..transport.channel import Channel
from ..transport.messages import Died
from ..transport.piped import process_channel
from ..transport.tcp.channel import TcpChannel
from .checkpoints.downloads import reporting_downloads
from .runtime.faults import fault_of
from .serve import handshake, load_worker
from .standby import import_when_idle


def main() -> None:
    label, address, lifeline = sys.argv[1], sys.argv[2], int(sys.argv[3])
    modules = sys.argv[4:]
    setproctitle(f"omnistage {label} (standby)" if modules else f"omnistage {label}")
    # Ours is the handler of last resort, so that the stage's own `basicConfig` still takes effect.
    logging.lastResort = logging.StreamHandler()
    logging.lastResort.setFormatter(_LevelOnEveryLine())
    channel: Channel
    if address.startswith("tcp://"):
        channel = TcpChannel(address, os.environ.pop(KEY_VARIABLE), bind=False)
    else:
        channel = process_channel(address, bind=False)
    try:
        if modules:
            with importing():
                import_when_idle(modules, lifeline)
        load = handshake(channel, lifeline)
    finally:
        if channel.local:  # The connection outlives its file, so no kill can leave that behind.
            shutil.rmtree(os.path.dirname(address.removeprefix("ipc://")), ignore_errors=True)
    if load is None:
        os._exit(0)  # An orderly exit would wait for a standby's imports.
    setproctitle(f"omnistage {label}")
    _die_with_parent(lifeline)
    own_the_process()
    faulthandler.enable()
    logging.root.setLevel(min(load.log_level, logging.WARNING))
    sys.path += [path for path in load.import_path if path not in sys.path]
    try:
        with reporting_downloads(channel):
            worker = load_worker(channel, load, importing())
        worker.serve()
    except SystemExit as exit:  # Exit at once: an orderly exit would wait for the stage's threads.
        if not isinstance(exit.code, int | None):
            print(exit.code, file=sys.stderr)
        os._exit(exit.code & 255 if isinstance(exit.code, int) else int(exit.code is not None))
    except BaseException as error:
        channel.send_now(Died(fault_of(error)))
        while True:  # Exiting now could outrun the sentinel, so the parent ends this process.
            signal.pause()


def _die_with_parent(lifeline: int) -> None:
    """Kill this process, and all that it started, when the parent's end of the pipe closes."""
    os.set_inheritable(lifeline, False)
    if sys.platform == "linux":
        # The kernel sends the signal, so this works even while native code holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def kill_on_close() -> None:  # For other systems, and for a parent that has gone already.
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=kill_on_close, daemon=True).start()


@contextmanager
def importing() -> Iterator[None]:
    """Hide the objects that the block creates from the garbage collector.

    The model libraries' objects live as long as the process. Searching them for garbage would add
    seconds to its start, and lengthen every full collection after that."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


class _LevelOnEveryLine(logging.Formatter):
    """Starts each line with its level and logger, so that the parent can log it at that level."""

    def format(self, record: logging.LogRecord) -> str:
        lines = super().format(record).splitlines()
        return "\n".join(f"{record.levelname}:{record.name}:{line}" for line in lines)


if __name__ == "__main__":
    main()
