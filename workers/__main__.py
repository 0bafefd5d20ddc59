"""A stage's process. Arguments: its stage and replica, the parent's address, the lifeline's fd."""

import faulthandler
import gc
import os
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from setproctitle import setproctitle

from ..stages.callables import own_the_process
from ..stages.options.sites import KEY_VARIABLE
from ..transport.channel import Channel
from ..transport.messages import Died
from ..transport.tcp.channel import TcpChannel
from .checkpoints.downloads import reporting_downloads
from .runtime import lifeline, logs
from .runtime.engine import fault_of
from .serve import handshake, load_worker


@contextmanager
def importing() -> Iterator[None]:
    """The model libraries' objects live as long as the process. Searching them for garbage would
    take seconds of its start, and lengthen every full collection after it."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def main() -> None:
    label, address, parent = sys.argv[1], sys.argv[2], int(sys.argv[3])
    setproctitle(f"omnistage {label}")
    channel: Channel
    if address.startswith("tcp://"):
        channel = TcpChannel(address, os.environ.pop(KEY_VARIABLE), bind=False)
    else:
        channel = Channel(address, bind=False)
    try:
        load = handshake(channel, parent)
    finally:
        if channel.local:  # the connection outlives its file, so no kill can leave that behind
            shutil.rmtree(os.path.dirname(address.removeprefix("ipc://")), ignore_errors=True)
    if load is None:
        return
    lifeline.hold(parent)
    own_the_process()
    faulthandler.enable()
    logs.show_levels(load.log_level)
    sys.path += [path for path in load.import_path if path not in sys.path]
    try:
        with reporting_downloads(channel):
            worker = load_worker(channel, load, importing())
        worker.serve()
    except SystemExit as exit:  # at once: an orderly exit would wait for the stage's own threads
        if not isinstance(exit.code, int | None):
            print(exit.code, file=sys.stderr)
        os._exit(exit.code & 255 if isinstance(exit.code, int) else int(exit.code is not None))
    except BaseException as error:
        channel.send(Died(fault_of(error)))
        channel.flush()
        while True:  # leaving now could outrun the sentinel; the parent ends this process
            signal.pause()


if __name__ == "__main__":
    main()
