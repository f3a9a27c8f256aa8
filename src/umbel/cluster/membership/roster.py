"""The roster: the list of a cluster's nodes.

The cluster's authority signs it. So a node may accept a newer one from anybody, and nobody else can
change it.
"""

from typing import Literal

from umbel.cluster.membership.addresses import Address
from umbel.cluster.membership.signed import SignedDocument
from umbel.cluster.schema import Record

FORMAT_VERSION = 1


class Member(Record):
    """One node in the roster."""

    name: str
    partition: int
    serial: int
    """The serial number of the node's certificates."""
    address: Address | None
    """None if the node only dials out."""
    is_voter: bool
    is_founder: bool
    """Whether the node has been a voter from the start. A later voter must first join etcd."""

    @property
    def tls_name(self) -> str:
        """The name in the node's certificate, by which the other end of a connection knows it."""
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
    """A CRL of the revoked voters' etcd certificates, in hexadecimal."""

    @property
    def voters(self) -> list[Member]:
        """The nodes that keep the key-value store and the checkpoints, and that may lead."""
        return [member for member in self.members if member.is_voter]

    @property
    def names(self) -> list[str]:
        """The nodes' names by partition. A revoked node's partition never goes to another name."""
        by_partition = {m.partition: m.name for m in (*self.revoked, *self.members)}
        return [by_partition[partition] for partition in range(len(by_partition))]

    @property
    def silence_seconds(self) -> float:
        """A node that has not been heard for this long counts as out of reach."""
        return 2 * self.lease_seconds

    def named(self, name: str) -> Member | None:
        """The member with this name, if there is one."""
        return next((member for member in self.members if member.name == name), None)


class SignedRoster(SignedDocument):
    """A roster with its signature."""

    def open(self, authority: bytes) -> Roster:
        """Check the signature and parse the roster. Raises `ValueError`, with the cause, if not."""
        return self._open(authority, Roster, FORMAT_VERSION)


def majority_of(count: int) -> int:
    """The smallest majority of `count` voters."""
    return count // 2 + 1
