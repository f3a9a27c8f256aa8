"""The versions that nodes tell each other, and which of them can work together.

CONTRIBUTING.md says when to raise the two numbers.
"""

import importlib.metadata
from functools import cache

from umbel.cluster.schema import Count, Name, Record
from umbel.flower.patches.versions import version_on_disk

PROTOCOL_VERSION = 2
OLDEST_PROTOCOL_VERSION = 2
"""Nodes of protocol 1 answer a repeated round a second time, so they cannot take part."""


class NodeVersion(Record):
    """What a node has installed. The defaults describe the one release that does not say."""

    umbel: Name = "0.1.0"
    protocol: Count = 1
    oldest_protocol: Count = 1
    """The lowest `protocol` of another node with which this one works."""
    flower: Name = "1.42"

    def works_with(self, other: "NodeVersion") -> bool:
        """Whether two nodes may take part in one run."""
        return self.protocol >= other.oldest_protocol and other.protocol >= self.oldest_protocol

    def mismatch(self, other: "NodeVersion", name: str, me: str = "this node") -> str:
        """Say why this node does not work with `other`, which is the version of `name`."""
        if self.protocol < other.oldest_protocol:
            return f"{name} has {other._needs()}, and {me} has {self._speaks()}"
        return f"{me} has {self._needs()}, and {name} has {other._speaks()}"

    def advice(self, clusters: "NodeVersion") -> str:
        """Say what this node needs in order to join a cluster that it does not work with."""
        if self.protocol < clusters.oldest_protocol:
            return f"upgrade this node to Umbel {clusters.umbel}"
        return f"install Umbel {clusters.umbel} here, or stop all nodes and upgrade them together"

    def _speaks(self) -> str:
        return f"Umbel {self.umbel} with protocol {self.protocol}"

    def _needs(self) -> str:
        return f"Umbel {self.umbel}, which needs protocol {self.oldest_protocol} or later"


@cache
def own_version() -> NodeVersion:
    """What this process runs, also after another version has been installed over it."""
    return NodeVersion(
        umbel=importlib.metadata.version("umbel"),
        protocol=PROTOCOL_VERSION,
        oldest_protocol=OLDEST_PROTOCOL_VERSION,
        flower=version_on_disk(),
    )
