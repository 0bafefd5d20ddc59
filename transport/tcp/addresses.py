"""Parses and formats addresses of the form tcp://HOST:PORT."""

import ipaddress
import re
from typing import NamedTuple

from ..errors import ConfigError

_ADDRESS = re.compile(r"tcp://(?:([A-Za-z0-9][\w.-]*|\*)|\[([0-9A-Fa-f:.]+)\]):([0-9]{1,5})", re.A)


class Endpoint(NamedTuple):
    """A host and a port. An IPv6 host is kept without its brackets."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"tcp://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        """Whether the host is this machine. Names are not looked up, as DNS can change."""
        try:
            return self.host == "localhost" or ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False


def endpoint(option: str, address: str) -> Endpoint:
    """Parse an address. `option` names its config key or flag in the error."""
    if (match := _ADDRESS.fullmatch(address)) is None or int(match[3]) > 65535:
        raise ConfigError(f"{option}: {address!r} is not tcp://HOST:PORT")
    return Endpoint(match[1] or match[2], int(match[3]))
