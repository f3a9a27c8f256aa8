"""What a run reports while it goes on."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, TypeVar

Metrics = dict[str, object]
Cause = Literal["raised", "error", "crashed", "memory", "vram", "timeout", "screened", "dropout"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Start:
    """The app is loaded, and this is what the run may use."""

    app: str
    clients: int
    cores: int
    memory_bytes: int
    machines: int = 1
    gpus: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Progress:
    """How far the present round has come. `rounds` is None if the app does not tell."""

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
    """The partition ids that were asked to train; in a round without training, all that were
    asked anything."""
    failed: int
    """How many of `clients` gave no usable reply."""
    failed_evaluations: int
    wall_seconds: float
    metrics: dict[str, Metrics]
    """What the strategy aggregated, under "train" and "evaluate", and what the server's own
    evaluation gave, under "server"."""
    simulated_seconds: float | None = None
    """Its length on the fleet, or None without one."""
    participants: tuple[int, ...] = ()
    """Those of `clients` whose replies were usable."""
    late: tuple[int, ...] = ()
    """Those of `clients` that a deadline or over-selection cut off."""
    download_bytes: int = 0
    """What the aggregator sent: to clients, and to its successor."""
    upload_bytes: int = 0
    """What it received."""
    aggregator: str | None = None
    """The node that had the role, or None if a server outside the fleet had it."""
    straggler: int | None = None
    """The client whose answer ended the training. None if a deadline or a tie did, or without
    a clock."""
    straggler_seconds: float | None = None
    """How long the training waited for it."""


@dataclass(frozen=True, slots=True)
class Replay:
    """Rounds that a checkpoint has brought back, and that are not run again."""

    rounds: tuple[Round, ...]


@dataclass(frozen=True, slots=True)
class OwnLoop:
    """The app has begun to train outside Umbel's loop, where there are no checkpoints."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Notice:
    """Something that the user should know. It does not stop the run."""

    round: int
    text: str
    is_warning: bool = True


@dataclass(frozen=True, slots=True, kw_only=True)
class Failure:
    """A client call that went wrong."""

    round: int
    client: int
    message_type: str
    cause: Cause
    reason: str
    traceback: str | None
    """The app's traceback, the first time that it fails at this place."""
    retried: bool
    """Whether the client gets another try, so that nothing is lost yet."""


@dataclass(frozen=True, slots=True, kw_only=True)
class CallSummary:
    """The profiles of all calls with one message type."""

    message_type: str
    calls: int
    mean_seconds: float
    mean_cpu_load: float
    peak_ram_bytes: int
    peak_vram_bytes: int | None


_Event = TypeVar("_Event", Round, Notice, Failure)


def from_record(kind: type[_Event], record: Mapping[str, Any]) -> _Event:
    """An event as it reads back from JSON. Keys that are not its fields are left out."""
    known = {field.name: record[field.name] for field in fields(kind) if field.name in record}
    known |= {name: tuple(v) for name, v in known.items() if isinstance(v, list)}
    return kind(**known)
