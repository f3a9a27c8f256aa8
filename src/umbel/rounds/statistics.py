"""Collects the figures of one round, from which its `Round` event is made."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from umbel.rounds.network import Network
from umbel.runs.events import BufferedRound, Metrics, Round

_CHECKPOINTED_FIELDS = (
    "began_at",
    "asked",
    "failed",
    "late",
    "metrics",
    "initial_metrics",
    "turns",
    "download_bytes",
    "straggler",
    "straggler_seconds",
    "waits",
    "aggregations",
    "is_measured",
)


def category(message_type: str) -> str:
    """The part of a message type before its dot, such as the "train" of "train.fast"."""
    return message_type.partition(".")[0]


@dataclass(slots=True)
class RoundStatistics:
    """The figures of one round so far. The sets of clients are by `category` of message."""

    number: int
    began_at: float | None
    """When it began on the network's clock, if that has one."""
    group: str = ""
    """The `group_id` of the messages that began it, in an app's own loop."""
    looped: bool = False
    """Whether Umbel's loop runs it."""
    began: float = field(default_factory=time.monotonic)
    asked: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    failed: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    """The clients whose last call gave the strategy no usable reply, the late ones included."""
    late: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    awaited: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    """The clients whose replies have not come yet. An asynchronous loop goes on without them."""
    carried_over: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    """The clients whose usable replies to an earlier round's messages have come in this one."""
    metrics: dict[str, Metrics] = field(default_factory=dict)
    initial_metrics: Metrics = field(default_factory=dict)
    turns: Counter[tuple[int, str]] = field(default_factory=Counter)
    """How many messages of each type each client has been sent."""
    is_measured: bool = False
    """Whether its metrics come from a strategy in Umbel's loop, or from the legacy `History`."""
    steps: dict[str, bool] = field(default_factory=dict)
    """The message types that have been sent, and for each, whether training had begun by then."""
    has_replies: bool = False
    own_training_seconds: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    """How long each client has taken to train, in the calls that the app has made by itself."""
    sent: int = 0
    answered: int = 0
    download_bytes: int = 0
    upload_bytes: int = 0
    """The size of the replies that are known to have arrived."""
    last_reply_bytes: dict[tuple[str, int], int] = field(default_factory=dict)
    """The size of each client's last reply in each category, which may yet turn out to be late."""
    straggler: int | None = None
    straggler_seconds: float | None = None
    waits: dict[str, float] = field(default_factory=dict)
    aggregations: list[str | None] = field(default_factory=list)
    """For each aggregation of its training by Flower, None, or else why it gave no model."""
    staleness: dict[int, int] | None = None
    """Under `--buffer`, the staleness of each client's update that was aggregated."""
    evaluated_round: int | None = None
    is_evaluating: bool = False

    def is_opened_by(self, message_type: str) -> bool:
        """Whether to send this type again is to begin anew: it trained, or it asked beforehand."""
        kind, follows_training = category(message_type), self.steps.get(message_type)
        is_known = follows_training is not None
        return is_known and (kind == "train" or (kind == "query" and not follows_training))

    def add_buffered(self, number: int, count: int, size_bytes: int) -> int:
        """Count buffered messages if they are of this round, and return their round's `number`."""
        if number == self.number:
            self.sent += count
            self.download_bytes += size_bytes
        return number

    def add_reply(self, kind: str, client: int, size_bytes: int, *, is_usable: bool) -> None:
        """Record the end of a call of this category."""
        self.upload_bytes += self.last_reply_bytes.get((kind, client), 0)
        self.last_reply_bytes[kind, client] = size_bytes
        self.awaited[kind].discard(client)
        if is_usable:
            self.failed[kind].discard(client)
        else:
            self.failed[kind].add(client)

    def reject_reply(self, kind: str, client: int, *, has_arrived: bool) -> None:
        """Record that the strategy does not get a client's last reply of this category."""
        self.failed[kind].add(client)
        if not has_arrived:
            self.last_reply_bytes.pop((kind, client), None)

    def measured(self, source: str, metrics: Mapping[Any, object]) -> None:
        """Add metrics, converted to values that JSON can hold."""
        self.metrics.setdefault(source, {}).update(plain_metrics(metrics))

    def state(self) -> dict[str, object]:
        """The fields that a checkpoint must keep."""
        fields = {name: getattr(self, name) for name in _CHECKPOINTED_FIELDS}
        if self.staleness is not None:
            fields |= {"staleness": self.staleness, "evaluated_round": self.evaluated_round}
        return fields | {"upload_bytes": self._total_upload_bytes()}

    def summary(self, network: Network) -> Round:
        """The event that describes the round, once it has ended."""
        is_training = "train" in self.asked or self.staleness is not None
        categories = ["train"] if is_training else list(self.asked)
        asked, failed, late, awaited, carried_over = (
            {client for name in categories for client in clients[name]}
            for clients in (self.asked, self.failed, self.late, self.awaited, self.carried_over)
        )
        now, aggregator = network.now, network.aggregator
        participants = tuple(sorted((asked - failed - awaited) | carried_over))
        kind: Callable[..., Round] = Round
        if self.staleness is not None:
            participants, staleness = tuple(self.staleness), tuple(self.staleness.values())
            kind = partial(
                BufferedRound,
                staleness=staleness,
                evaluated_round=self.evaluated_round,
                is_evaluating=self.is_evaluating,
            )
        return kind(
            round=self.number,
            clients=tuple(sorted(asked)),
            failed=len(failed),
            failed_evaluations=len(self.failed["evaluate"]),
            wall_seconds=time.monotonic() - self.began,
            metrics=self.metrics,
            simulated_seconds=None if now is None else round(now - (self.began_at or 0), 9),
            participants=participants,
            late=tuple(sorted(late)),
            download_bytes=self.download_bytes,
            upload_bytes=self._total_upload_bytes(),
            aggregator=None if aggregator is None else network.describe(aggregator)[0],
            straggler=self.straggler,
            straggler_seconds=self.straggler_seconds,
            initial_metrics=self.initial_metrics,
            waits=self.waits | network.take_link_share(),
        )

    def _total_upload_bytes(self) -> int:
        return self.upload_bytes + sum(self.last_reply_bytes.values())


def plain_metrics(metrics: Mapping[Any, object]) -> dict[str, object]:
    """Convert metrics to values that JSON can hold."""
    return {str(name): _plain(value) for name, value in metrics.items()}


def _plain(value: object) -> object:
    if hasattr(value, "tolist"):  # numpy's and PyTorch's numbers and arrays
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if type(value) in (bool, int, float, str) else str(value)
