"""What is counted in a round."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from flwr.app import Message

from umbel.flower.app.identity import client_of
from umbel.flower.codec.content import sizes_of
from umbel.rounds.network import Network
from umbel.runs.events import Metrics, Round

_SAVED = (
    "began_at",
    "asked",
    "failed",
    "late",
    "metrics",
    "turns",
    "download_bytes",
    "upload_bytes",
    "straggler",
    "straggler_seconds",
    "aggregations",
)


class Sending(NamedTuple):
    """The parts of a message that tell which round it belongs to, and its size."""

    client: int
    message_type: str
    group: str
    size_bytes: int = 0


def sendings_of(messages: Sequence[Message]) -> list[Sending]:
    """What the tracker must know of these messages."""
    return [
        Sending(client_of(m.metadata.dst_node_id), m.metadata.message_type, m.metadata.group_id, n)
        for m, n in zip(messages, sizes_of(messages), strict=True)
    ]


def category(message_type: str) -> str:
    """The "train" of "train.fast"."""
    return message_type.partition(".")[0]


@dataclass(slots=True)
class RoundStatistics:
    """The figures of one round so far. The sets of clients are by `category`."""

    number: int
    began_at: float | None
    """On the network's clock."""
    group: str = ""
    looped: bool = False
    began: float = field(default_factory=time.monotonic)
    asked: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    failed: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    late: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    metrics: dict[str, Metrics] = field(default_factory=dict)
    turns: Counter[tuple[int, str]] = field(default_factory=Counter)
    sent: int = 0
    answered: int = 0
    download_bytes: int = 0
    upload_bytes: int = 0
    straggler: int | None = None
    straggler_seconds: float | None = None
    aggregations: list[str | None] = field(default_factory=list)
    """For each time that Flower's code has aggregated its training, why no model came of that."""

    def measured(self, source: str, metrics: Mapping[Any, object]) -> None:
        """Add metrics, as values that JSON has."""
        plain = {str(name): _plain(value) for name, value in metrics.items()}
        self.metrics.setdefault(source, {}).update(plain)

    def state(self) -> dict[str, object]:
        """The fields that a checkpoint must keep."""
        return {name: getattr(self, name) for name in _SAVED}

    def summary(self, network: Network) -> Round:
        """The round, once it has ended."""
        categories = ["train"] if "train" in self.asked else list(self.asked)
        asked, failed, late = (
            {client for name in categories for client in clients[name]}
            for clients in (self.asked, self.failed, self.late)
        )
        now, aggregator = network.now, network.aggregator
        return Round(
            round=self.number,
            clients=tuple(sorted(asked)),
            failed=len(failed),
            failed_evaluations=len(self.failed["evaluate"]),
            wall_seconds=time.monotonic() - self.began,
            metrics=self.metrics,
            simulated_seconds=None if now is None else round(now - (self.began_at or 0), 9),
            participants=tuple(sorted(asked - failed)),
            late=tuple(sorted(late)),
            download_bytes=self.download_bytes,
            upload_bytes=self.upload_bytes,
            aggregator=None if aggregator is None else network.describe(aggregator)[0],
            straggler=self.straggler,
            straggler_seconds=self.straggler_seconds,
        )


def _plain(value: object) -> object:
    if hasattr(value, "tolist"):  # numpy's and PyTorch's numbers and arrays
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if type(value) in (bool, int, float, str) else str(value)
