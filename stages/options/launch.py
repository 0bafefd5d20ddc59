"""The options that say where a stage runs: its launcher, or an address to attach to."""

import os
import secrets
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from ...transport.errors import ConfigError
from ...transport.tcp.addresses import endpoint

# The values of the option `launcher`, each with its file and class in stages/launch/. A file is
# imported only when a stage uses it, because Ray is optional and slow to import.
LAUNCHERS = {"process": "process:ProcessLauncher", "ray": "ray:RayLauncher"}
LauncherName: Any = Literal[*LAUNCHERS]

KEY_VARIABLE = "OMNISTAGE_STAGE_KEY"
SHORTEST_KEY = 32  # Anyone who records a handshake can try keys against it offline.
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
    """The options of `StageOptions` that say on which machine a stage runs."""

    address: str | list[str] | None = None
    key_file: str | None = None
    launcher: str | None = None
    resources: Resources | None = None
    connect_timeout: float | None = None

    @property
    def addresses(self) -> list[str]:
        """The address of each replica. The list is empty unless the stage is attached."""
        return [self.address] if isinstance(self.address, str) else self.address or []

    @property
    def remote(self) -> bool:
        """Whether the stage may run on another machine, which shares no files or CPUs with ours."""
        return self.address is not None or self.launcher not in (None, "process")

    @property
    def patience_s(self) -> float:
        """Seconds to wait for an attached stage to answer, or for Ray to find room."""
        return self.connect_timeout or CONNECT_S

    def resolved(self, folder: Path, replicas: int, inline: bool) -> dict[str, Any]:
        """Check the options, and return those that change when paths are made absolute."""
        attached, on_ray = self.address is not None, self.launcher == "ray"
        for address in self.addresses:
            host, port = endpoint("address", address)
            if host == "*" or not port:
                raise ConfigError(
                    f"address: {address!r} names no one host and port; expected tcp://HOST:PORT"
                )
        if attached and self.launcher:
            raise ConfigError("address: a stage that is attached to takes no `launcher`")
        if inline and (attached or self.launcher):
            raise ConfigError("inline: cannot go with `address` or `launcher`")
        for name, needs, has in (
            ("key_file", "`address`", attached),
            ("resources", "`launcher: ray`", on_ray),
            ("connect_timeout", "`address` or `launcher: ray`", self.remote),
        ):
            if getattr(self, name) and not has:
                raise ConfigError(f"{name}: has no effect without {needs}")
        if attached and replicas != len(set(self.addresses)):
            raise ConfigError(f"replicas: is {replicas}, and each needs an `address` of its own")
        if self.resources and (gpus := self.resources.gpus or 0) > 1 and gpus % 1:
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
