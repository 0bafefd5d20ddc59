"""A stage's process: connect, load, serve. Arguments: the parent's address and lifeline fd."""

import faulthandler
import importlib
import os
import select
import shutil
import signal
import sys

import msgspec

from ..stages import STAGE_TYPES
from ..transport.channel import Channel
from ..transport.messages import Died, Hello, Load
from . import lifeline
from .downloads import reporting_downloads
from .engine import fault_of
from .loop import Worker

ENGINES = {"text": ".text.engine", "diffusion": ".diffusion.engine", "function": ".function"}


def greet(channel: Channel, parent: int) -> Load:
    channel.send(Hello())
    channel.flush()
    while (messages := channel.receive()) is None:
        if parent in select.select([channel.fd, parent], [], [])[0]:
            sys.exit()
    if not isinstance(messages[0], Load):
        sys.exit()
    return messages[0]


def main() -> None:
    address, parent = sys.argv[1], int(sys.argv[2])
    channel = Channel(address, bind=False)
    try:
        load = greet(channel, parent)
    finally:  # the connection outlives its file, so no kill can leave that behind
        shutil.rmtree(os.path.dirname(address.removeprefix("ipc://")), ignore_errors=True)
    lifeline.hold(parent)
    faulthandler.enable()
    sys.path += [path for path in load.import_path if path not in sys.path]
    try:
        options = msgspec.convert(load.options, STAGE_TYPES[load.options["type"]])
        with reporting_downloads(channel):
            module = importlib.import_module(ENGINES[options.type], __package__)
            engine = module.load(options, load.threads)
        Worker(channel, engine, options.step_timeout).serve()
    except SystemExit:
        raise
    except BaseException as error:
        channel.send(Died(fault_of(error)))
        channel.flush()
        while True:  # leaving now could outrun the sentinel; the parent ends this process
            signal.pause()


if __name__ == "__main__":
    main()
