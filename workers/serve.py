"""From a fresh channel to a worker, in a process or on a thread: say hello, load the engine."""

import msgspec

from ..stages import stage_type
from ..transport.channel import Channel, readable
from ..transport.messages import Died, Hello, Load
from .callables import find
from .engine import fault_of
from .loop import Worker


def greet(channel: Channel, *lifelines: int) -> Load | None:
    """None if the parent has gone, or has changed its mind."""
    channel.send(Hello())
    channel.flush()
    while (messages := channel.receive()) is None:
        if readable(channel.fd, *lifelines) != [channel.fd]:
            return None
    return messages[0] if len(messages) == 1 and isinstance(messages[0], Load) else None


def load_worker(channel: Channel, load: Load) -> Worker:
    options = msgspec.convert(load.options, stage_type(load.options["type"]))
    channel.codec.max_bytes = int(options.max_payload)
    engine = find("type", options.engine, {})(options, load.threads)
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
