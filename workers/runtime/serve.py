"""From a fresh channel to a worker, in a process or on a thread: say hello, load the engine."""

import inspect
import os
import threading
import time
from contextlib import AbstractContextManager
from pathlib import Path

import msgspec

from ...stages.callables import find
from ...stages.options.common import located_code
from ...transport.channel import Channel, readable
from ...transport.messages import Died, Hello, Load, Message
from ..checkpoints import pins
from .engine import fault_of
from .loop import Worker

# Of two inline stages that import transformers at once, one may find it half made.
_IMPORTING = threading.Lock()


def greet(channel: Channel, *lifelines: int) -> Load | None:
    """None if the parent has gone, or has changed its mind."""
    channel.send(Hello(os.getpid(), time.time(), time.perf_counter()))
    message = _next(channel, *lifelines)
    return message if isinstance(message, Load) else None


def _next(channel: Channel, *lifelines: int) -> Message | None:
    channel.flush()
    while (messages := channel.receive()) is None:
        if readable(channel.fd, *lifelines) != [channel.fd]:
            return None
    return messages[0] if len(messages) == 1 else None


def load_worker(
    channel: Channel, load: Load, importing: AbstractContextManager[object] = _IMPORTING
) -> Worker:
    options = msgspec.convert(load.options, find("type", load.kind))
    channel.codec.max_bytes = int(options.max_payload)
    folder = Path(inspect.getfile(type(options))).parent
    source = located_code("engine", options.engine, folder)
    pins.adopt(load.pins)
    pins.check_local_files(options)  # before the imports, so that a refusal is quick
    with importing:
        kind = find("type", source)
    if options.rank_count > 1:
        from ..ranks.lockstep import load_rank  # imports torch

        return load_rank(channel, load, options, kind, lambda: _next(channel))
    engine = kind(options, load.threads)
    return Worker(channel, engine, options, load.stage, load.replica)


def serve_inline(channel: Channel) -> None:
    try:
        if load := greet(channel):
            load_worker(channel, load).serve()
    except BaseException as error:
        channel.send(Died(fault_of(error)))
        channel.flush()
    finally:
        channel.close()
