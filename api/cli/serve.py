"""`omnistage serve`."""

import ipaddress
import logging
import os
import resource
import socket
from argparse import Namespace
from contextlib import suppress
from typing import TYPE_CHECKING

import uvloop

from ..orchestrator.sources import Source
from ..orchestrator.watched import Watched
from ..server.running import run
from ..server.service import Access, Service
from ..transport.errors import ConfigError
from .logs import show_log

if TYPE_CHECKING:
    from ..server.tracing import Tracing

log = logging.getLogger("omnistage")


def serve(source: Source, args: Namespace) -> int:
    """Returns the exit status."""
    api_key, admin_key = _key(args.api_key, "API"), _key(args.admin_key, "ADMIN")
    if admin_key is not None and admin_key == api_key:
        raise ConfigError("the admin key must differ from the API key")
    omni = Watched(source)
    tracing = _tracing() if args.otel else None
    show_log(args.verbose)
    with suppress(ValueError, OSError):  # each client takes a descriptor, and 1,024 is usual
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with _listening(args.host, args.port) as listener:
        host, port = listener.getsockname()[:2]
        access = Access(api_key, admin_key, ipaddress.ip_address(host).is_loopback)
        if not access.loopback and api_key is None:
            log.warning("anyone who can reach %s can use this server; --api-key stops that", host)
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        signal = uvloop.run(run(Service(omni, access, tracing), listener, url, args.verbose))
    return 128 + signal if signal else 1


def _key(given: str | None, kind: str) -> str | None:
    """An empty one is most likely a variable that was not set, and must not open the server."""
    variable = f"OMNISTAGE_{kind}_KEY"
    key = os.environ.get(variable) if given is None else given
    if key is not None and not ((key := key.strip()) and key.isascii() and key.isprintable()):
        raise ConfigError(f"--{kind.lower()}-key or {variable}: expected printable ASCII text")
    return key


def _listening(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host.strip("[]"), port), family=family, backlog=2048)
    except (OSError, OverflowError, TypeError) as error:
        raise ConfigError(f"cannot listen at {host} on port {port}: {error}") from None


def _tracing() -> "Tracing":
    try:
        from ..server.tracing import Tracing
    except ImportError as error:
        raise ConfigError(f"--otel: {error}; install omnistage with its `otel` extra") from None
    return Tracing()
