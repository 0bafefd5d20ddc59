"""Decides who may call the server, and which client a call belongs to."""

import hashlib
import hmac
import ipaddress
import secrets
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Literal
from urllib.parse import urlsplit

from .errors import APIError

KeyKind = Literal["none", "api", "admin"]
# The client that a call belongs to. It is None unless the server has several API keys.
Owner = str | None
_CHALLENGE = {"www-authenticate": "Bearer"}


class Access:
    """The server's keys. With several API keys, each key is an owner with a random name."""

    def __init__(
        self, api_keys: Iterable[str] = (), admin_key: str | None = None, loopback: bool = True
    ) -> None:
        self._loopback = loopback
        self._owners = {
            "api": {_digest(key): secrets.token_hex(16) for key in api_keys},
            "admin": {_digest(admin_key): "admin"} if admin_key else {},
        }

    def has_key(self, kind: KeyKind) -> bool:
        return bool(self._owners.get(kind))

    def check(self, kind: KeyKind, headers: Mapping[str, str], origins: Collection[str]) -> Owner:
        """Refuse a call that lacks a key of this kind, and return its owner."""
        if kind != "none" and not self.has_key(kind):
            self._check_origin(headers.get("host", ""), headers.get("origin"), origins)
            return None
        owners = self._owners.get(kind, self._owners["api"])
        scheme, _, key = headers.get("authorization", "").partition(" ")
        # Compare digests with every key, so that the time reveals no key's length or position.
        given = _digest(key.strip())
        found = [name for digest, name in owners.items() if hmac.compare_digest(given, digest)]
        if found and scheme.lower() == "bearer":
            return found[0] if len(owners) > 1 else None
        if kind != "none":
            message = f"expected the {kind} key, as `Authorization: Bearer KEY`"
            raise APIError(401, "invalid_api_key", message, headers=_CHALLENGE)
        return None

    def _check_origin(self, host: str, origin: str | None, allowed: Collection[str]) -> None:
        """Protect a server without a key from other sites' pages.

        Any web page could make a browser call a local server, either directly or by DNS rebinding.
        """
        if origin is not None and origin not in allowed and origin.partition("://")[2] != host:
            raise APIError(403, "origin_refused", f"{origin} is not in `serve.allow_origins`")
        if self._loopback and not _is_local(host, *allowed):
            problem = f"the host name {host!r} is not this server's"
            remedy = "set an API key, or `serve.allow_origins`"
            raise APIError(403, "host_refused", f"{problem}; {remedy}")


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


@lru_cache(maxsize=64)
def _is_local(host: str, *origins: str) -> bool:
    """Whether a Host header names localhost, an IP address or the host of an allowed origin."""
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or "localhost"
        names = ("localhost", *(urlsplit(origin).hostname for origin in origins))
        return name in names or ipaddress.ip_address(name) is not None
    return False
