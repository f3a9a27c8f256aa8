"""Names and addresses, as people type them."""

import ipaddress
import re
import socket
from contextlib import suppress
from typing import NamedTuple

from umbel.errors import InputError

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
_ADDRESS = re.compile(r"(\[(?P<v6>[^\]]+)\]|(?P<host>[A-Za-z0-9_.-]{1,253})):(?P<port>[0-9]{1,5})")
_HIGHEST_PORT = 65533  # a voter takes two more


class Address(NamedTuple):
    """Where a node is reached."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        """None if the host is a name."""
        try:
            return ipaddress.ip_address("127.0.0.1" if self.host == "localhost" else self.host)
        except ValueError:
            return None

    @property
    def is_loopback(self) -> bool:
        """Whether only its own machine reaches it."""
        return bool(self.ip and self.ip.is_loopback)

    def plus(self, ports: int) -> "Address":
        """A later port of the same host."""
        return Address(self.host, self.port + ports)

    def to_listen_on(self) -> "Address":
        """The address itself if this machine has it, and else all of the machine's.

        A name may well mean loopback on its own machine, and a public address may be a router's.
        """
        if (ip := self.ip) is not None:
            family = socket.AF_INET6 if ip.version == 6 else socket.AF_INET
            with suppress(OSError), socket.socket(family) as trial:
                if not ip.is_loopback:
                    trial.bind((str(ip), 0))
                return Address(str(ip), self.port)
        return Address("::" if socket.has_dualstack_ipv6() else "0.0.0.0", self.port)

    def from_this_machine(self) -> "Address":
        """Where to dial a socket that listens on this address."""
        return Address("127.0.0.1", self.port) if self.ip and self.ip.is_unspecified else self


def read_name(text: str, what: str) -> str:
    """Check the name of a node or of a run. It is also the name of a folder."""
    if not (isinstance(text, str) and _NAME.fullmatch(text)):
        raise InputError(
            f'{what} is "{text}"; use up to 64 of a-z, A-Z, 0-9, "-", "_" and ".", and begin with '
            "a letter or a digit"
        )
    return text


def read_address(text: object, what: str) -> Address:
    """Read `HOST:PORT`."""
    if (match := _ADDRESS.fullmatch(str(text).strip())) and 0 < int(match["port"]) <= _HIGHEST_PORT:
        address = Address((match["v6"] or match["host"]).lower(), int(match["port"]))
        if address.ip or not (match["v6"] or re.fullmatch(r"[0-9.]+", address.host)):
            return address
    raise InputError(
        f'{what} is "{text}"; give HOST:PORT, such as 10.0.0.1:7100, pi.local:7100 or '
        f"[fd00::1]:7100, with a port from 1 to {_HIGHEST_PORT}"
    )
