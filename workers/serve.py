"""Takes a stage from a new channel to a loaded worker, in a process or on an inline thread."""

import os
import threading
import time
from contextlib import AbstractContextManager

import msgspec

from ..stages import pickles
from ..stages.callables import find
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
    identity = None
    if load.identifies:
        from .checkpoints.identity import identity_once_loaded  # Slow to import.

        identity = identity_once_loaded(options)
    pins.adopt(load.pins, downloaded=load.downloaded)
    pickles.adopt(load.pickles)
    pins.check_local_files(options)  # Before the imports, so that a refusal is quick.
    with importing:
        engine_class = find("type", options.engine_source())
    if options.rank_count > 1:
        from .ranks.lockstep import load_rank  # Imports torch.

        worker = load_rank(channel, load, engine_class)
    else:
        worker = Worker(channel, engine_class(options, load.threads), load)
    if identity:
        worker.identify(identity)
    return worker


def serve_inline(channel: Channel) -> None:
    """Run a stage on the calling thread, until it is shut down or dies."""
    try:
        if load := handshake(channel):
            load_worker(channel, load).serve()
    except BaseException as error:
        channel.send_now(Died(fault_of(error)))
    finally:
        channel.close()
