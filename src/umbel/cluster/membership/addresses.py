"""Parses and checks the names and the addresses of nodes."""

import ipaddress
import os
import re
import socket
from contextlib import suppress
from typing import NamedTuple

from umbel.errors import InputError

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
_ADDRESS = re.compile(r"(\[(?P<v6>[^\]]+)\]|(?P<host>[A-Za-z0-9_.-]{1,253})):(?P<port>[0-9]{1,5})")
_HIGHEST_PORT = 65533  # a voter also takes the two ports after its own


class Address(NamedTuple):
    """The host and the port at which a node is reached."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        """The host as an IP address, or None if it is a name."""
        try:
            return ipaddress.ip_address("127.0.0.1" if self.host == "localhost" else self.host)
        except ValueError:
            return None

    @property
    def is_loopback(self) -> bool:
        """Whether the address can be reached only from its own machine."""
        return bool(self.ip and self.ip.is_loopback)

    def plus(self, ports: int) -> "Address":
        """The address `ports` higher on the same host."""
        return Address(self.host, self.port + ports)

    def to_listen_on(self) -> "Address":
        """This address if the machine has it, and else the wildcard address with the same port.

        A host name may resolve to loopback on its own machine, and a public address may belong to a
        router.
        """
        if (ip := self.ip) is not None:
            family = socket.AF_INET6 if ip.version == 6 else socket.AF_INET
            with suppress(OSError), socket.socket(family) as trial:
                if not ip.is_loopback:
                    trial.bind((str(ip), 0))
                return Address(str(ip), self.port)
        return Address("::" if socket.has_dualstack_ipv6() else "0.0.0.0", self.port)

    def from_this_machine(self) -> "Address":
        """The address at which this machine dials a socket that listens on this one."""
        return Address("127.0.0.1", self.port) if self.ip and self.ip.is_unspecified else self


def read_name(text: str, what: str) -> str:
    """Check the name of a node or of a run, which must also do as the name of a folder."""
    if not (isinstance(text, str) and _NAME.fullmatch(text)):
        raise InputError(
            f'{what} is "{text}"; use up to 64 of a-z, A-Z, 0-9, "-", "_" and ".", and begin with '
            "a letter or a digit"
        )
    return text


def read_address(text: object, what: str) -> Address:
    """Parse `HOST:PORT`. `what` names the flag or the key, for the message."""
    if (match := _ADDRESS.fullmatch(str(text).strip())) and 0 < int(match["port"]) <= _HIGHEST_PORT:
        address = Address((match["v6"] or match["host"]).lower(), int(match["port"]))
        if address.ip or not (match["v6"] or re.fullmatch(r"[0-9.]+", address.host)):
            return address
    raise InputError(
        f'{what} is "{text}"; give HOST:PORT, such as 10.0.0.1:7100, pi.local:7100 or '
        f"[fd00::1]:7100, with a port from 1 to {_HIGHEST_PORT}"
    )


def require_free(address: Address, user: str) -> None:
    """Raise unless `address` can be listened on. `user` names what needs it, for the message."""
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        socket.create_server(address, family=family).close()
    except OSError as error:
        raise InputError(
            f"{user} cannot listen on {address}: {os.strerror(error.errno or 0)}; stop what uses "
            "that port, or make the cluster with other ports"
        ) from None
