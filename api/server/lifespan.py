"""Runs `omnistage serve`: listens while the stages load, serves, and drains on a signal.

An ASGI lifespan would keep the port closed until the stages had loaded, and would drain them only
after the last client had left. So this file starts and closes the application's server itself.
"""

import asyncio
import logging
import socket
from contextlib import suppress

import uvicorn

from ..orchestrator.signals import Signals
from ..transport.errors import Aborted
from .app import App
from .errors import REQUEST_ID
from .garbage import collect_garbage

log = logging.getLogger("omnistage")
_FLUSH_S = 2  # For responses that are still being sent once the stages have closed.
_KEEP_ALIVE_S = 75  # Longer than clients' and proxies' own, or they would race our close.
# libuv accepts one connection for each listener in a turn of the loop. A busy loop has few turns a
# second, so with one listener, new clients and health probes would wait for seconds.
_LISTENERS = 32


def _add_request_id(record: logging.LogRecord) -> bool:
    """Put the call's id after the client's address, in a line of uvicorn's access log."""
    if isinstance(record.args, tuple) and (id := REQUEST_ID.get()):
        record.args = (f"{record.args[0]} {id}", *record.args[1:])
    return True


async def run(app: App, listener: socket.socket, url: str, access_log: bool) -> int | None:
    """Serve until SIGINT or SIGTERM, and return the signal's number."""
    config = uvicorn.Config(
        app,
        http="httptools",
        ws="websockets-sansio",
        ws_max_size=int(app.server.options.max_body),
        ws_per_message_deflate=False,  # Sound hardly compresses, and trying holds up the loop.
        lifespan="off",
        log_level="info" if access_log else "warning",
        access_log=access_log,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=_FLUSH_S,
    )
    logging.getLogger("uvicorn.access").addFilter(_add_request_id)
    # `Server.serve` would take over the signals and poll for its end, so its steps are taken here.
    config.load()
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    signals, stop = Signals(), asyncio.Event()
    loop = asyncio.get_running_loop()
    signals.install(lambda: loop.call_soon_threadsafe(stop.set))

    async def close_on_stop() -> None:
        await stop.wait()
        await app.server.close()

    starting = asyncio.create_task(app.server.start())
    closing = asyncio.create_task(close_on_stop())
    await server.startup([listener.dup() for _ in range(_LISTENERS)])
    try:
        log.info("listening at %s; loading the stages", url)
        with suppress(Aborted):
            await starting
            for name, service in app.server.services.items():
                routes = ", ".join([*service.routes, "generate"])
                log.info("ready at %s: model %r; routes: %s", url, name, routes)
        collecting = asyncio.create_task(collect_garbage())
        await stop.wait()
        collecting.cancel()
    finally:
        stop.set()
        await closing
        await server.shutdown()
        signals.restore()
    return signals.received
