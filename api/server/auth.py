"""Decides who may call the server, and which client a call belongs to."""

import hashlib
import hmac
import ipaddress
import os
import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Literal
from urllib.parse import urlsplit

from starlette.types import Scope

from ..transport.errors import ConfigError
from .errors import APIError

KeyKind = Literal["none", "api", "admin"]
# The client that a call belongs to. It is None unless the server has several API keys.
Owner = str | None
_CHALLENGE = {"www-authenticate": "Bearer"}


class Access:
    """The server's keys. With several API keys, each key is an owner with a random name.

    The arguments are those of `create_app`."""

    def __init__(
        self,
        api_keys: str | Iterable[str] | None,
        admin_key: str | None,
        allowed_hosts: str | Iterable[str],
    ) -> None:
        if api_keys is None:
            api_keys = _keys_from_env()
        api_keys = [checked_key("api_keys", key) for key in _listed(api_keys)]
        if admin_key is not None:
            admin_key = checked_key("admin_key", admin_key)
        elif (admin_key := os.environ.get("OMNISTAGE_ADMIN_KEY")) is not None:
            admin_key = checked_key("OMNISTAGE_ADMIN_KEY", admin_key)
        if admin_key in api_keys:
            raise ConfigError("the admin key must differ from every API key")
        self._hosts = frozenset(map(_checked_host, _listed(allowed_hosts)))
        self._owners = {
            "api": {_digest(key): secrets.token_hex(16) for key in api_keys},
            "admin": {_digest(admin_key): "admin"} if admin_key else {},
        }

    def has_key(self, kind: KeyKind) -> bool:
        return bool(self._owners.get(kind))

    def check(
        self, kind: KeyKind, scope: Scope, headers: Mapping[str, str], origins: Collection[str]
    ) -> Owner:
        """Refuse a call that lacks a key of this kind, and return its owner."""
        if kind != "none" and not self.has_key(kind):
            self._check_site(scope, headers, origins)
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

    def _check_site(
        self, scope: Scope, headers: Mapping[str, str], origins: Collection[str]
    ) -> None:
        """Protect a server without a key from other sites' pages.

        Any web page could make a browser call a local server, either directly or by DNS rebinding.
        """
        if (origin := foreign_origin(headers)) is not None and origin not in origins:
            raise APIError(403, "origin_refused", f"{origin} is not in `serve.allow_origins`")
        # A real server's own name is its address. A test client gives the name that it calls.
        host, own = headers.get("host", ""), (scope.get("server") or [""])[0]
        if "*" not in self._hosts and not _is_ours(host, own, self._hosts, *origins):
            problem = f"the host name {host!r} is not this server's"
            remedy = "set an API key, `serve.allow_origins`, or `allowed_hosts` in `create_app`"
            raise APIError(403, "host_refused", f"{problem}; {remedy}")


def foreign_origin(headers: Mapping[str, str]) -> str | None:
    """Return the origin of the page that made a call, if that is another site."""
    origin = headers.get("origin")
    return None if origin is None or origin.partition("://")[2] == headers.get("host") else origin


def checked_key(source: str, key: object) -> str:
    """Strip and check a key. An empty one is likely an unset variable, and is refused."""
    if not (isinstance(key, str) and (key := key.strip()) and key.isascii() and key.isprintable()):
        raise ConfigError(f"{source}: expected printable ASCII text, and no empty key")
    return key


def _keys_from_env() -> list[str]:
    one, several = os.environ.get("OMNISTAGE_API_KEY"), os.environ.get("OMNISTAGE_API_KEYS")
    keys = [] if several is None else re.split("[,\n]", several.strip())
    keys = [checked_key("OMNISTAGE_API_KEYS", key) for key in keys]
    return keys if one is None else [checked_key("OMNISTAGE_API_KEY", one), *keys]


def _listed(given: str | Iterable[str]) -> Iterable[str]:
    """Wrap a single value. Otherwise each of a key's characters would be a key."""
    return given if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _checked_host(host: object) -> str:
    if not (isinstance(host, str) and re.fullmatch(r"\*|[\w.-]+", host)):
        raise ConfigError(f'allowed_hosts: {host!r} is not "*", or a name such as api.example.com')
    return host.lower()


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


@lru_cache(maxsize=64)
def _is_ours(host: str, own: str, allowed: frozenset[str], *origins: str) -> bool:
    """Whether a Host header has an IP address, or a name that no other site can take."""
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or "localhost"
        names = ("localhost", own, *allowed, *(urlsplit(origin).hostname for origin in origins))
        return name in names or ipaddress.ip_address(name) is not None
    return False
