"""What the functions of `umbel split` return. docs/split.md explains the figures."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from umbel.files import File

if TYPE_CHECKING:
    from umbel.splitting.arrays import Floats, Ints
    from umbel.splitting.plan import Plan

_NOT_IN_JSON = {"json": False}  # a plan has a file of its own


@dataclass(frozen=True, slots=True)
class DataFile:
    """A table or a LIBSVM file of examples, and how to read it."""

    path: File
    label: str | None = field(default=None, kw_only=True)
    """The column of labels, by name or by number from 1. By default the last."""
    drop: Sequence[str] = field(default=(), kw_only=True)
    decimal: str | None = field(default=None, kw_only=True)
    header: bool | None = field(default=None, kw_only=True)
    skip_broken_rows: bool = field(default=False, kw_only=True)


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeCost:
    """What one forward pass costs a node. `rx`, `tx` and `memory` count values."""

    name: str
    weights: int
    memory: int
    rx: int
    tx: int
    rx_packets: int
    tx_packets: int
    rx_bytes: int
    tx_bytes: int
    flash_bytes: int
    ram_bytes: int
    flash_limit_bytes: int | None
    ram_limit_bytes: int | None


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class SplitPlan:
    """Where each weight of a network goes, and what that costs."""

    cost: float
    """The worst node's rx + tx + memory_weight x memory."""
    lower_bound: float
    """No assignment within the same limits costs less."""
    layout: str
    protocol: str
    precision: str
    memory_weight: float
    sizes: tuple[int, ...]
    nodes: tuple[NodeCost, ...]
    sink: NodeCost
    """The base station: it sends the inputs that no node senses, and collects the outputs."""
    assignment: tuple[Ints, ...] = field(repr=False)
    """For each layer, an (outputs x inputs) matrix of node numbers, with -1 for a pruned weight."""
    remarks: tuple[str, ...]
    _plan: Plan = field(repr=False, metadata=_NOT_IN_JSON)

    def save(self, file: File) -> None:
        """Write it, with the network's weights, to a new JSON file."""
        from umbel.splitting.plan_file import write_plan

        write_plan(self._plan, file)


@dataclass(frozen=True, slots=True, kw_only=True)
class TradeoffPoint:
    """One layout on one number of nodes. The figures are those of the worst node for each."""

    layout: str
    nodes: int
    communication: int
    memory: int
    flash_bytes: int
    ram_bytes: int
    sink_rx: int
    lower_bound: float


@dataclass(frozen=True, slots=True, kw_only=True)
class RegularCost:
    """Section IV's cost of a node with `depth` (l) layers of `lower` (d) x `upper` (u) weights."""

    depth: int
    lower: int
    upper: float
    rx: float
    tx: float
    memory: float


@dataclass(frozen=True, slots=True, kw_only=True)
class SplitFigures:
    """The numbers behind the paper's figures."""

    smooth: tuple[RegularCost, ...]
    """Figs. 3 and 4, which drop the ceilings."""
    printed: tuple[RegularCost, ...]
    visited: tuple[tuple[float, float], ...]
    """Fig. 5: the degree of horizontal decomposition, and the cost, of each solution visited."""


@dataclass(frozen=True, slots=True, kw_only=True)
class SemanticPoint:
    """One changed network, on the held-out examples."""

    method: str
    values_sent: int
    """By all sensors together, for one inference."""
    weights: int
    accuracy: float | None
    """None unless the examples have classes."""
    deviation: float
    """The root mean square of its outputs' difference from the whole network's."""
    plan: SplitPlan = field(repr=False, metadata=_NOT_IN_JSON)
    """The sensors, and then the node that merges their values."""


@dataclass(frozen=True, slots=True, kw_only=True)
class SemanticSplit:
    """Values sent against accuracy."""

    whole: SemanticPoint
    """The network as it is, on one node, to which the sensors send their inputs."""
    points: tuple[SemanticPoint, ...]
    held_out: int
    remarks: tuple[str, ...]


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
    plan: SplitPlan = field(repr=False, metadata=_NOT_IN_JSON)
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


@dataclass(frozen=True, slots=True, kw_only=True)
class Firmware:
    """A folder of C."""

    folder: Path
    files: tuple[str, ...]
    plan: SplitPlan = field(repr=False, metadata=_NOT_IN_JSON)
    """With flash and RAM for the precision that was exported."""
    agreement: float | None
    """For int8 and two or more outputs: the share of examples with the same best output."""
    largest_error: float | None
    """For int8: against the float network, before any softmax."""
    remarks: tuple[str, ...]
