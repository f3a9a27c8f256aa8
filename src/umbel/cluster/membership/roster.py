"""The list of a cluster's nodes.

The authority signs it, so a node may take a newer one from anybody, and nobody else can change it.
"""

from typing import Literal, Self

from pydantic import ValidationError

from umbel.cluster.membership.addresses import Address
from umbel.cluster.membership.certificates import Authority, is_signed
from umbel.cluster.schema import Record

FORMAT_VERSION = 1


class Member(Record):
    """One node."""

    name: str
    partition: int
    serial: int
    """The number of its certificates."""
    address: Address | None
    """None if it only dials out."""
    is_voter: bool
    is_founder: bool
    """Whether it has been a voter from the start. Any other must join the ledger."""

    @property
    def tls_name(self) -> str:
        """The name in its certificate, by which both ends of a connection know it."""
        return f"n{self.serial:x}.umbel.invalid"


class Roster(Record):
    """The nodes, and the settings that they must share."""

    format: int = FORMAT_VERSION
    cluster: str
    version: int
    ledger: Literal["etcd", "external", "sqlite"]
    lease_seconds: float
    members: tuple[Member, ...]
    revoked: tuple[Member, ...] = ()
    revocation_list: str = ""
    """The revoked certificates for etcd, in hexadecimal."""

    @property
    def voters(self) -> list[Member]:
        """The nodes that hold the ledger and the checkpoints, and that may aggregate."""
        return [member for member in self.members if member.is_voter]

    @property
    def names(self) -> list[str]:
        """The name of each partition. A revoked node's is never given to another."""
        by_partition = {m.partition: m.name for m in (*self.revoked, *self.members)}
        return [by_partition[partition] for partition in range(len(by_partition))]

    @property
    def silence_seconds(self) -> float:
        """A node that has not been heard for this long is out of reach."""
        return 2 * self.lease_seconds

    def named(self, name: str) -> Member | None:
        """The member with this name."""
        return next((member for member in self.members if member.name == name), None)


class SignedRoster(Record):
    """A roster as it is stored and sent."""

    text: str
    signature: str

    @classmethod
    def of(cls, roster: Roster, authority: Authority) -> Self:
        """Sign one."""
        text = roster.model_dump_json()
        return cls(text=text, signature=authority.sign(text.encode()).hex())

    def open(self, authority: bytes) -> Roster:
        """Raises `ValueError`, with the cause, unless this authority has signed it."""
        if not is_signed(self.text.encode(), bytes.fromhex(self.signature), authority):
            raise ValueError("the cluster's authority has not signed it")
        try:
            if (roster := Roster.model_validate_json(self.text)).format == FORMAT_VERSION:
                return roster
        except ValidationError:
            pass
        raise ValueError("a later Umbel has written it; upgrade Umbel")


def majority_of(count: int) -> int:
    """How many of so many voters must agree."""
    return count // 2 + 1
