"""The server's life: it listens while the stages load, and drains on a signal."""

import asyncio
import gc
import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn

from ..orchestrator.signals import Signals
from ..transport.errors import Aborted
from .app import application
from .service import Service

log = logging.getLogger("omnistage")
_LAST_WORDS_S = 2  # for answers that are still being sent once the stages have gone
_KEEP_ALIVE_S = 75  # longer than clients and proxies keep theirs, or they would race our close
# libuv accepts one connection for each listener in a turn of the loop. A busy loop has few turns a
# second, so with one listener, new clients and health probes would wait in line for seconds.
_LISTENERS = 32


class _Server(uvicorn.Server):
    """The stock one takes the signals, and looks for its end ten times a second."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.over = asyncio.Event()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def main_loop(self) -> None:
        await self.over.wait()


async def run(service: Service, listener: socket.socket, url: str, access_log: bool) -> int | None:
    """Returns the signal that ended it."""
    config = uvicorn.Config(
        application(service),
        http="httptools",
        ws="none",
        lifespan="off",
        log_level="info" if access_log else "warning",
        access_log=access_log,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=_LAST_WORDS_S,
    )
    omni, server, signals, stop = service.omni, _Server(config), Signals(), asyncio.Event()
    loop = asyncio.get_running_loop()
    signals.install(lambda: loop.call_soon_threadsafe(stop.set))

    async def close_when_told() -> None:
        await stop.wait()
        service.serving = False
        await omni.close()

    listeners = [listener.dup() for _ in range(_LISTENERS)]
    serving = asyncio.create_task(server.serve(listeners))
    closing = asyncio.create_task(close_when_told())
    try:
        log.info("listening at %s; loading the stages", url)
        with suppress(Aborted):
            await service.start()
            # With many streams, collecting at the usual rate takes a third of the loop's time.
            gc.freeze()
            gc.set_threshold(20_000)
            routes = ", ".join([*service.targets, "generate"])
            log.info("ready at %s: model %r; routes: %s", url, service.model, routes)
        await asyncio.wait([serving, closing], return_when=asyncio.FIRST_COMPLETED)
    finally:
        stop.set()
        await closing
        server.over.set()
        await serving
        if service.tracing:
            service.tracing.close()
        signals.restore()
    return signals.received
