"""Takes a stage from a new channel to a loaded worker, in a process or on an inline thread."""

import inspect
import os
import threading
import time
from contextlib import AbstractContextManager
from pathlib import Path

import msgspec

from ..stages.callables import find
from ..stages.options.common import located_code
from ..transport.channel import Channel, readable
from ..transport.messages import Died, Hello, Load
from .checkpoints import pins
from .runtime.faults import fault_of
from .runtime.loop import Worker

# When two inline stages import transformers at once, one may find it half initialised.
_IMPORTING = threading.Lock()


def handshake(channel: Channel, *lifelines: int) -> Load | None:
    """Send `Hello` and wait for `Load`. Return None if the parent has gone or sends anything else.

    A lifeline is a file descriptor that becomes readable when the parent has gone."""
    channel.send_now(Hello(os.getpid(), time.time(), time.perf_counter()))
    while (messages := channel.receive()) is None:
        if readable(channel.fd, *lifelines) != [channel.fd]:
            return None
    return messages[0] if len(messages) == 1 and isinstance(messages[0], Load) else None


def load_worker(
    channel: Channel, load: Load, importing: AbstractContextManager[object] = _IMPORTING
) -> Worker:
    """Import the stage type's engine inside `importing`, build it, and return its worker."""
    options = msgspec.convert(load.options, find("type", load.kind))
    load = msgspec.structs.replace(load, options=options)
    channel.codec.max_bytes = int(options.max_payload)
    folder = Path(inspect.getfile(type(options))).parent
    source = located_code("engine", options.engine, folder)
    pins.adopt(load.pins)
    pins.check_local_files(options)  # Before the imports, so that a refusal is quick.
    with importing:
        engine_class = find("type", source)
    if options.rank_count > 1:
        from .ranks.lockstep import load_rank  # Imports torch.

        return load_rank(channel, load, engine_class)
    return Worker(channel, engine_class(options, load.threads), load)


def serve_inline(channel: Channel) -> None:
    """Run a stage on the calling thread, until it is shut down or dies."""
    try:
        if load := handshake(channel):
            load_worker(channel, load).serve()
    except BaseException as error:
        channel.send_now(Died(fault_of(error)))
    finally:
        channel.close()
