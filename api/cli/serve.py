"""`omnistage serve`: opens the port, and runs the application of `create_app` on it."""

import ipaddress
import resource
import socket
from argparse import Namespace
from contextlib import suppress

import uvloop

from ..orchestrator.config.loading import Source
from ..server.app import create_app
from ..server.auth import checked_key
from ..server.lifespan import run
from ..transport.errors import ConfigError
from .logs import log, show_log


def serve(sources: list[Source], args: Namespace) -> int:
    """Serve until a signal arrives, and return the exit status."""
    api_keys = [checked_key("--api-key", key) for key in args.api_key]
    admin_key = None if args.admin_key is None else checked_key("--admin-key", args.admin_key)
    show_log(args.verbose)
    # Each client takes a descriptor, and 1,024 is the usual limit.
    with suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with _listening(args.host, args.port) as listener:
        host, port = listener.getsockname()[:2]
        loopback = ipaddress.ip_address(host).is_loopback
        app = create_app(
            *sources,
            api_keys=api_keys or None,
            admin_key=admin_key,
            allowed_hosts=() if loopback else "*",
            otel=args.otel,
        )
        if not loopback and not app.server.access.has_key("api"):
            log.warning("anyone who can reach %s can use this server; --api-key stops that", host)
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        signal = uvloop.run(run(app, listener, url, args.verbose))
    return 128 + signal if signal else 1


def _listening(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host.strip("[]"), port), family=family, backlog=2048)
    except (OSError, OverflowError, TypeError) as error:
        raise ConfigError(f"cannot listen at {host} on port {port}: {error}") from None
