"""Does a standby process's imports, on a core that has nothing else to do."""

import importlib
import logging
import os
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path

import zmq

_AUTOGROUP = Path("/proc/self/autogroup")


def import_when_idle(modules: list[str], lifeline: int) -> None:
    """Import on a thread of its own, because a thread cannot get its priority back.

    That may take long, so return early if the lifeline closes, which means the parent has gone."""

    def import_all() -> None:
        if sys.platform == "linux":
            with suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        for module in modules:
            importlib.import_module(module)

    logging.disable(logging.WARNING)  # The process that this one replaces has shown the warnings.
    with _nice_session():
        imports = ThreadPoolExecutor(1).submit(import_all)
        while not wait([imports], 0.1).done:
            if zmq.zmq_poll([(lifeline, zmq.POLLIN)], 0):
                return
        imports.result()
    logging.disable(logging.NOTSET)


@contextmanager
def _nice_session() -> Iterator[None]:
    """Lower this session's priority. Linux may share the CPU among sessions before threads."""
    try:
        _set_session_nice(19)
    except OSError:  # This system has no such groups.
        yield
    else:
        yield
        _set_session_nice(0)


def _set_session_nice(value: int) -> None:
    while True:
        with suppress(BlockingIOError):  # The kernel takes ten changes a second.
            _AUTOGROUP.write_text(str(value))
            return
        time.sleep(0.1)
