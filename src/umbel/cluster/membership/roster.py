"""The roster: the list of a cluster's nodes.

The cluster's authority signs it. So a node may accept a newer one from anybody, and nobody else can
change it.
"""

from typing import Literal

from umbel.cluster.membership.addresses import Address
from umbel.cluster.membership.signed import SignedDocument
from umbel.cluster.schema import Record

FORMAT_VERSION = 1
REVOKED = "this node has been revoked"
RENEWED = (
    "this node's key has been renewed; copy the files that `umbel cluster renew` wrote into its "
    "folder, and start it again"
)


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
    former_serials: tuple[int, ...] = ()
    """The serial numbers that renewals have replaced, oldest first."""

    @property
    def first_serial(self) -> int:
        """Identifies the node across renewals, but not once it is revoked and added again."""
        return (*self.former_serials, self.serial)[0]

    @property
    def former_selves(self) -> list["Member"]:
        """The node as it was with each of its earlier keys."""
        serials = self.former_serials
        changes = ({"serial": s, "former_serials": serials[:i]} for i, s in enumerate(serials))
        return [self.model_copy(update=change) for change in changes]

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
    """A CRL of the voters' etcd certificates that are revoked or renewed, in hexadecimal."""

    @property
    def voters(self) -> list[Member]:
        """The nodes that keep the key-value store and the checkpoints, and that may lead."""
        return [member for member in self.members if member.is_voter]

    @property
    def shut_out(self) -> list[Member]:
        """The holders of the keys that no longer work, because of a revocation or a renewal."""
        everyone = (*self.members, *self.revoked)
        return [
            *self.revoked,
            *(old for member in everyone for old in member.former_selves),
        ]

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

    def why_shut_out(self, node: Member) -> str | None:
        """`REVOKED` or `RENEWED` if the key of `node` no longer works, and otherwise None."""
        if not (present := self.named(node.name)) or present.first_serial != node.first_serial:
            return REVOKED
        return None if present.serial == node.serial else RENEWED


class SignedRoster(SignedDocument):
    """A roster with its signature."""

    def open(self, authority: bytes) -> Roster:
        """Check the signature and parse the roster. Raises `ValueError`, with the cause, if not."""
        return self._open(authority, Roster, FORMAT_VERSION)


def majority_of(count: int) -> int:
    """The smallest majority of `count` voters."""
    return count // 2 + 1
