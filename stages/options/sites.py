"""The options that put a stage on another machine: an address to attach to, or Ray."""

import os
import secrets
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Annotated, Any

from msgspec import Meta, Struct

from ...transport.errors import ConfigError
from ...transport.tcp.addresses import endpoint

KEY_VARIABLE = "OMNISTAGE_STAGE_KEY"
SHORTEST_KEY = 32  # a recorded handshake lets anyone try keys at leisure
CONNECT_S = 30
Amount = Annotated[float, Meta(ge=0, le=1e6)]


class Resources(Struct, frozen=True, forbid_unknown_fields=True):
    """What Ray reserves for each rank."""

    cpus: Amount | None = None
    """Without `threads`, this is also the rank's number of threads. Default: `threads`, or 1."""
    gpus: Amount | None = None
    """A whole number, or a fraction of one GPU. With 0, the rank sees none. Default: 1 for a model
    stage if the cluster has any or `device` is `cuda`, else 0."""
    memory: Annotated[int, Meta(ge=1)] | str | None = None
    """Main memory. Default: none reserved."""
    custom: dict[str, Amount] = {}
    """Ray's other resources, as in `{"accelerator_type:H100": 0.01}`."""


class Site(Struct, frozen=True):
    address: str | list[str] | None = None
    key_file: str | None = None
    launcher: str | None = None
    resources: Resources | None = None
    connect_timeout: float | None = None

    @property
    def addresses(self) -> list[str]:
        """One for each replica."""
        return [self.address] if isinstance(self.address, str) else self.address or []

    @property
    def remote(self) -> bool:
        return self.address is not None or self.launcher == "ray"

    @property
    def patience_s(self) -> float:
        return self.connect_timeout or CONNECT_S

    def resolved(self, folder: Path, replicas: int, inline: bool) -> dict[str, Any]:
        """The options that change."""
        attached, on_ray = self.address is not None, self.launcher == "ray"
        for address in self.addresses:
            host, port = endpoint("address", address)
            if host == "*" or not port:
                raise ConfigError(f"address: {address!r} names no one host and port")
        refusals = {
            "address: a stage that is attached to takes no `launcher`": attached and self.launcher,
            "inline: cannot go with `address` or `launcher`": inline
            and (attached or self.launcher),
            "key_file: has no effect without `address`": self.key_file and not attached,
            "resources: has no effect without `launcher: ray`": self.resources and not on_ray,
            "connect_timeout: has no effect without `address` or `launcher: ray`": (
                self.connect_timeout and not self.remote
            ),
            f"replicas: is {replicas}, and each needs an `address` of its own": (
                attached and replicas != len(set(self.addresses))
            ),
        }
        for message in filter(refusals.get, refusals):
            raise ConfigError(message)
        if self.resources and (self.resources.gpus or 0) > 1 and self.resources.gpus % 1:  # type: ignore[operator]
            raise ConfigError("resources.gpus: expected a whole number, or a fraction of one GPU")
        if self.key_file is None:
            return {}
        return {"key_file": os.path.abspath(folder / os.path.expanduser(self.key_file))}


def key_for(address: str, key_file: str | Path | None) -> str:
    """Return the secret that both ends share. On loopback, it defaults to this user's own."""
    source, key = KEY_VARIABLE, os.environ.get(KEY_VARIABLE)
    if key is None and key_file is None and endpoint("address", address).is_loopback:
        key_file = _own_key_file()
    if key_file is not None:
        source = str(key_file)
        try:
            key = Path(key_file).read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise ConfigError(f"the key file {key_file} cannot be read as text: {error}") from None
    how = "make one with `openssl rand -hex 32`"
    if key is None:
        raise ConfigError(
            f"{address} is not loopback, so both ends need the same key, in {KEY_VARIABLE} or in "
            f"a key file; {how}"
        )
    if len(key := key.strip()) < SHORTEST_KEY:
        raise ConfigError(f"the key in {source} has under {SHORTEST_KEY} characters; {how}")
    return key


def _own_key_file() -> Path:
    """Return the file of this user's key, which whichever end comes first generates."""
    home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    path = Path(home, "omnistage", "stage.key")
    try:
        if not path.exists():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            # A link appears whole, and never replaces the key that the other end has just made.
            with NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
                print(secrets.token_hex(32), file=draft, flush=True)
                os.link(draft.name, path)
        status = path.stat()
    except OSError as error:
        remedy = f"give both ends the same key, in {KEY_VARIABLE} or in a key file"
        raise ConfigError(f"no key can be kept in {path}: {error.strerror}; {remedy}") from None
    if status.st_mode & 0o077 or status.st_uid != os.geteuid():
        raise ConfigError(f"other users can read or change {path}; delete it to get a new key")
    return path
