"""Runs the server: listens while the stages load, serves, and drains on a signal."""

import asyncio
import gc
import logging
import socket
from contextlib import nullcontext, suppress
from typing import Any

import uvicorn

from ..orchestrator.signals import Signals
from ..transport.errors import Aborted
from .app import application
from .service import Service

log = logging.getLogger("omnistage")
_FLUSH_S = 2  # For responses that are still being sent once the stages have closed.
_KEEP_ALIVE_S = 75  # Longer than clients' and proxies' own, or they would race our close.
# libuv accepts one connection for each listener in a turn of the loop. A busy loop has few turns a
# second, so with one listener, new clients and health probes would wait for seconds.
_LISTENERS = 32


class _Server(uvicorn.Server):
    """A uvicorn server that leaves the signals alone, and does not poll for its end."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.over = asyncio.Event()

    def capture_signals(self) -> Any:
        return nullcontext()

    async def main_loop(self) -> None:
        await self.over.wait()


async def run(service: Service, listener: socket.socket, url: str, access_log: bool) -> int | None:
    """Serve until SIGINT or SIGTERM, and return the signal's number."""
    config = uvicorn.Config(
        application(service),
        http="httptools",
        ws="none",
        lifespan="off",
        log_level="info" if access_log else "warning",
        access_log=access_log,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=_FLUSH_S,
    )
    server, signals, stop = _Server(config), Signals(), asyncio.Event()
    loop = asyncio.get_running_loop()
    signals.install(lambda: loop.call_soon_threadsafe(stop.set))

    async def close_on_stop() -> None:
        await stop.wait()
        service.serving = False
        await service.observer.omni.close()

    listeners = [listener.dup() for _ in range(_LISTENERS)]
    serving = asyncio.create_task(server.serve(listeners))
    closing = asyncio.create_task(close_on_stop())
    try:
        log.info("listening at %s; loading the stages", url)
        with suppress(Aborted):
            await service.start()
            # With many streams, the default collection rate takes a third of the loop's time.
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
