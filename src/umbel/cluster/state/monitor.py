"""What a node tells a monitoring system. `metrics.py` serves it to Prometheus."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from umbel.cluster.state.records import MeasuredLink, NodeView


class NodeReading(NamedTuple):
    """A node's figures at one moment."""

    view: NodeView
    lag_rounds: int
    """The newest round that it has heard of, less its own. A voter's is that of its checkpoint."""
    voters: int
    """How many voters it can reach, itself included."""
    links: Mapping[str, MeasuredLink]
    sent_bytes: int
    received_bytes: int
    has_fault: bool
    """Whether it is a standing node that cannot take part in its run."""


class Readable(Protocol):
    """A node in one run."""

    def reading(self) -> NodeReading:
        """Its figures now."""


class NodeMonitor:
    """Follows a node's process through all of its runs. This base class ignores the events."""

    def __init__(self) -> None:
        self.is_out_of_space = False
        """Whether the node stays out of the run until its disk has room."""
        self._node: Readable | None = None
        self._earlier_bytes = 0, 0

    def record(self, event: str, fields: Mapping[str, Any]) -> None:
        """Called with each event of `events.jsonl`, and "warning", "call_failed", "disk_full"."""

    def follow(self, node: Readable) -> None:
        """Read this node from now on."""
        self._earlier_bytes, self._node = self.transferred_bytes(), node
        self.is_out_of_space = False

    def read(self) -> NodeReading | None:
        """The figures of the latest node, if there has been one."""
        return self._node.reading() if self._node else None

    def transferred_bytes(self) -> tuple[int, int]:
        """What the process has sent, and what it has received."""
        (sent, received), now = self._earlier_bytes, self.read()
        return (sent + now.sent_bytes, received + now.received_bytes) if now else (sent, received)
