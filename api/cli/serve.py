"""`omnistage serve`: reads the keys, opens the port, and runs the HTTP server."""

import ipaddress
import logging
import os
import re
import resource
import socket
from argparse import Namespace
from contextlib import suppress

import uvloop

from ..orchestrator.config.loading import Source
from ..orchestrator.observer import Observer
from ..orchestrator.orchestrator import Orchestrator
from ..server.auth import Access
from ..server.lifespan import run
from ..server.service import Service
from ..transport.errors import ConfigError
from .logs import show_log

log = logging.getLogger("omnistage")


def serve(source: Source, args: Namespace) -> int:
    """Serve until a signal arrives, and return the exit status."""
    api_keys = [_checked("--api-key", key) for key in args.api_key or ()] or _keys_from_env()
    admin_key = os.environ.get("OMNISTAGE_ADMIN_KEY") if args.admin_key is None else args.admin_key
    if admin_key is not None:
        admin_key = _checked("--admin-key or OMNISTAGE_ADMIN_KEY", admin_key)
    if admin_key in api_keys:
        raise ConfigError("the admin key must differ from every API key")
    observer, tracing = Observer(Orchestrator(source)), None
    if args.otel:
        try:
            from ..server.tracing import Tracing
        except ImportError as error:
            raise ConfigError(f"--otel: {error}; install omnistage with its `otel` extra") from None
        tracing = Tracing()
    show_log(args.verbose)
    # Each client takes a descriptor, and 1,024 is the usual limit.
    with suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with _listening(args.host, args.port) as listener:
        host, port = listener.getsockname()[:2]
        loopback = ipaddress.ip_address(host).is_loopback
        access = Access(api_keys, admin_key, loopback)
        if not loopback and not api_keys:
            log.warning("anyone who can reach %s can use this server; --api-key stops that", host)
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        signal = uvloop.run(run(Service(observer, access, tracing), listener, url, args.verbose))
    return 128 + signal if signal else 1


def _keys_from_env() -> list[str]:
    one, several = os.environ.get("OMNISTAGE_API_KEY"), os.environ.get("OMNISTAGE_API_KEYS")
    keys = [] if one is None else [_checked("OMNISTAGE_API_KEY", one)]
    if several is not None:
        keys += [_checked("OMNISTAGE_API_KEYS", key) for key in re.split("[,\n]", several.strip())]
    return keys


def _checked(source: str, key: str) -> str:
    """Strip and check a key. An empty one is likely an unset variable, and is refused."""
    if not ((key := key.strip()) and key.isascii() and key.isprintable()):
        raise ConfigError(f"{source}: expected printable ASCII text, and no empty key")
    return key


def _listening(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host.strip("[]"), port), family=family, backlog=2048)
    except (OSError, OverflowError, TypeError) as error:
        raise ConfigError(f"cannot listen at {host} on port {port}: {error}") from None
