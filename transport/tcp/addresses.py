"""Reads tcp://HOST:PORT."""

import ipaddress
import re
from typing import NamedTuple

from ..errors import ConfigError

_ADDRESS = re.compile(r"tcp://(?:([A-Za-z0-9][\w.-]*|\*)|\[([0-9A-Fa-f:.]+)\]):([0-9]{1,5})", re.A)


class Endpoint(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"tcp://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        """No other name is looked up: what it stands for can change."""
        try:
            return self.host == "localhost" or ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False


def endpoint(option: str, address: str) -> Endpoint:
    if (match := _ADDRESS.fullmatch(address)) is None or int(match[3]) > 65535:
        raise ConfigError(f"{option}: {address!r} is not tcp://HOST:PORT")
    return Endpoint(match[1] or match[2], int(match[3]))
