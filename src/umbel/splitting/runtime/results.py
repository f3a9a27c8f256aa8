"""The public results of `run_split` and `split_demo`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from umbel.splitting.plan.results import NOT_IN_JSON, SplitPlan

if TYPE_CHECKING:
    from umbel.splitting.arrays import Floats, Ints


@dataclass(frozen=True, slots=True, kw_only=True)
class MoteTraffic:
    """What one mote counted in a whole run."""

    name: str
    rx: int
    """The values that it received in forward passes."""
    tx: int
    backward_rx: int
    backward_tx: int
    packets: int
    """The packets of values that it sent, not counting repeats."""
    resent_packets: int
    control_packets: int
    """The packets that it sent for discovery, to start or end a pass, and to ask for repeats."""


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class SplitRun:
    """What the motes computed."""

    outputs: Floats | Ints = field(repr=False)
    """A row for each example, after any training. Given int8, a quantised model answers in int8."""
    largest_error: float
    """The largest difference from the outputs of the unsplit network, after the same training."""
    accuracy: float | None
    losses: tuple[float, ...]
    """The mean loss of each epoch."""
    passes: int
    motes: tuple[MoteTraffic, ...]
    sink: MoteTraffic
    plan: SplitPlan = field(repr=False, metadata=NOT_IN_JSON)
    """The plan, with the weights that the motes hold at the end."""
    remarks: tuple[str, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class FireAlarm:
    """The paper's experiment, with one brain or with two."""

    layout: str
    alarms: tuple[tuple[str, bool], ...]
    """Each scene that the trained network was shown, and whether the alarm sounded."""
    losses: tuple[float, ...]
    packets: dict[str, int]
    """The number of packets that were sent in each phase."""
