"""Who may call the server, and whose call it is."""

import hashlib
import hmac
import ipaddress
import secrets
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Literal
from urllib.parse import urlsplit

from .errors import Refusal

KeyKind = Literal["none", "api", "admin"]


class Access:
    """The server's keys. With several API keys, each is an owner, known by a random name."""

    def __init__(
        self, api_keys: Iterable[str] = (), admin_key: str | None = None, loopback: bool = True
    ) -> None:
        self._loopback = loopback
        self._names: dict[KeyKind, dict[bytes, str]] = {
            "none": {},
            "api": {_digest(key): secrets.token_hex(16) for key in api_keys},
            "admin": {_digest(admin_key): "admin"} if admin_key else {},
        }

    def has_key(self, kind: KeyKind) -> bool:
        return bool(self._names[kind])

    def check(
        self, kind: KeyKind, headers: Mapping[str, str], origins: Collection[str]
    ) -> str | None:
        """Refuse a call that lacks a key of this kind. Return its owner, if there are several."""
        if kind != "none" and not self.has_key(kind):
            self._check_page(headers.get("host", ""), headers.get("origin"), origins)
            return None
        names = self._names["admin" if kind == "admin" else "api"]
        name = _name_of(headers.get("authorization", ""), names) if names else None
        if name is None and kind != "none":
            message = f"expected the {kind} key, as `Authorization: Bearer KEY`"
            raise Refusal(401, "invalid_api_key", message, None, {"www-authenticate": "Bearer"})
        return name if len(names) > 1 else None

    def _check_page(self, host: str, origin: str | None, allowed: Collection[str]) -> None:
        """With no key, any web page could make its visitor's browser call a local server:
        directly, or under a name of its own that it points here."""
        if origin is not None and origin not in allowed and origin.partition("://")[2] != host:
            raise Refusal(403, "origin_refused", f"{origin} is not in `serve.allow_origins`")
        if self._loopback and not _is_local(host, *allowed):
            problem = f"the host name {host!r} is not this server's"
            remedy = "set an API key, or `serve.allow_origins`"
            raise Refusal(403, "host_refused", f"{problem}; {remedy}")


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def _name_of(authorization: str, names: Mapping[bytes, str]) -> str | None:
    """Compares with every key, by digest, so its time tells neither a key's length nor place."""
    scheme, _, key = authorization.partition(" ")
    given = _digest(key.strip())
    found = [name for digest, name in names.items() if hmac.compare_digest(given, digest)]
    return found[0] if found and scheme.lower() == "bearer" else None


@lru_cache(maxsize=64)
def _is_local(host: str, *origins: str) -> bool:
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or "localhost"
        names = ("localhost", *(urlsplit(origin).hostname for origin in origins))
        return name in names or ipaddress.ip_address(name) is not None
    return False
