"""The events that a run reports to its observer and records in its folder."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar

Metrics = dict[str, object]
Cause = Literal["raised", "error", "crashed", "memory", "vram", "timeout", "screened", "dropout"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Start:
    """The app is loaded. The fields give the run's size and the resources that it may use."""

    app: str
    clients: int
    cores: int
    memory_bytes: int
    machines: int = 1
    gpus: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Progress:
    """The progress of the current round. `rounds` is None if the app does not state a total."""

    round: int
    rounds: int | None
    sent: int
    answered: int
    workers: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Round:
    """One finished round."""

    round: int
    clients: tuple[int, ...]
    """The partition ids of the clients that were asked to train. In a round without training,
    those of all clients that got a message."""
    failed: int
    """How many of `clients` gave no usable reply."""
    failed_evaluations: int
    wall_seconds: float
    metrics: dict[str, Metrics]
    """What the strategy aggregated, under "train" and "evaluate", and what the server's own
    evaluation gave, under "server"."""
    simulated_seconds: float | None = None
    """How long the round took on the simulated fleet, or None without a fleet."""
    participants: tuple[int, ...] = ()
    """The clients whose usable replies came in this round. In an asynchronous loop, they may have
    been asked in an earlier one."""
    late: tuple[int, ...] = ()
    """Those of `clients` that a deadline or over-selection cut off."""
    download_bytes: int = 0
    """The bytes that the aggregator sent to clients and to its successor."""
    upload_bytes: int = 0
    """The bytes that the aggregator received."""
    aggregator: str | None = None
    """The node that aggregated, or None if a server outside the fleet did."""
    straggler: int | None = None
    """The client whose reply ended the training. None if a deadline or a tie ended it, or if the
    run has no clock."""
    straggler_seconds: float | None = None
    """How long the training waited for the straggler."""
    initial_metrics: Metrics = field(default_factory=dict)
    """In the first round, the server's evaluation before any training, or Flower's round 0."""
    waits: dict[str, float] = field(default_factory=dict)
    """On a fleet or a cluster, what the training waited for, and the flags that could shorten that.
    docs/run-folder.md has the keys."""


@dataclass(frozen=True, slots=True, kw_only=True)
class BufferedRound(Round):
    """A round under `--buffer`. Its `clients` are those whose calls to train have ended in it."""

    staleness: tuple[int, ...]
    """For each of the `participants`, how many rounds had ended since it was sent the model."""
    evaluated_round: int | None = None
    """The round whose model the metrics under "evaluate" are of, or None without any."""
    is_evaluating: bool = False
    """Whether clients have yet to end an evaluation, which a later round will report."""


@dataclass(frozen=True, slots=True)
class Replay:
    """Rounds that were restored from a checkpoint, and are not run again."""

    rounds: tuple[Round, ...]


@dataclass(frozen=True, slots=True)
class OwnLoop:
    """The app has begun to train in a round loop of its own, which has no checkpoints."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ClientFiles:
    """Clients have begun to write files in a folder, or to keep state in one of those files."""

    round: int
    path: str
    is_state: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Notice:
    """Something that the user should know. It does not stop the run."""

    round: int
    text: str
    is_warning: bool = True


@dataclass(frozen=True, slots=True, kw_only=True)
class Failure:
    """A client call that failed."""

    round: int
    client: int
    message_type: str
    cause: Cause
    reason: str
    traceback: str | None
    """The app's traceback. It is given only for the first failure at each place in the app."""
    retried: bool
    """Whether the client gets another try, so that nothing is lost yet."""


@dataclass(frozen=True, slots=True, kw_only=True)
class CallSummary:
    """A summary of the profiles of all calls with one message type."""

    message_type: str
    calls: int
    mean_seconds: float
    mean_cpu_load: float
    peak_ram_bytes: int
    peak_vram_bytes: int | None


_Event = TypeVar("_Event", Round, Notice, Failure)


def from_record(kind: type[_Event], record: Mapping[str, Any]) -> _Event:
    """Rebuild an event from its JSON record. Keys that are not fields of `kind` are ignored."""
    exact: Any = BufferedRound if kind is Round and "staleness" in record else kind
    known = {part.name: record[part.name] for part in fields(exact) if part.name in record}
    known |= {name: tuple(v) for name, v in known.items() if isinstance(v, list)}
    event: _Event = exact(**known)
    return event
