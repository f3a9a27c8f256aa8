"""The public results of `run_split` and `split_demo`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from umbel.splitting.plan.results import NOT_IN_JSON, SplitPlan

if TYPE_CHECKING:
    from umbel.splitting.arrays import Floats


@dataclass(frozen=True, slots=True, kw_only=True)
class MoteTraffic:
    """What one mote counted in a whole run."""

    name: str
    rx: int
    """Values taken in on forward passes."""
    tx: int
    backward_rx: int
    backward_tx: int
    packets: int
    """Sent with values, for the first time."""
    resent_packets: int
    control_packets: int
    """Sent to discover, to start and end a pass, and to ask again."""


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class SplitRun:
    """What the motes computed."""

    outputs: Floats = field(repr=False)
    """A row for each example, after any training."""
    largest_error: float
    """Against the same work done on the whole network."""
    accuracy: float | None
    losses: tuple[float, ...]
    """The mean of each epoch."""
    passes: int
    motes: tuple[MoteTraffic, ...]
    sink: MoteTraffic
    plan: SplitPlan = field(repr=False, metadata=NOT_IN_JSON)
    """With the weights that the motes hold at the end."""
    remarks: tuple[str, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class FireAlarm:
    """The paper's experiment, with one brain or with two."""

    layout: str
    alarms: tuple[tuple[str, bool], ...]
    """Each scene of the operation, and whether the actuator sounded."""
    losses: tuple[float, ...]
    packets: dict[str, int]
    """All that went on the air, by phase."""
