"""The public result of planning. docs/split.md explains its figures."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from umbel.files import File

if TYPE_CHECKING:
    from umbel.splitting.arrays import Ints
    from umbel.splitting.plan.plan import AnyPlan

NOT_IN_JSON = {"json": False}
"""The metadata of a field that --json leaves out. A plan is saved to a file of its own."""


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
    joules: float | None
    """Its energy, if the nodes come from a fleet. None for the sink."""


@dataclass(frozen=True, slots=True, kw_only=True)
class LayerCut:
    """How one layer of a convolutional or quantised network is divided among the nodes."""

    kind: str
    shape: tuple[int, int, int]
    """The rows, columns and channels of the layer's output."""
    by: str
    """Either "rows", "channels", or "layer" if one node has all of it."""
    nodes: tuple[int, ...]
    sizes: tuple[int, ...]
    """How many consecutive rows or channels each of `nodes` computes."""
    weights: tuple[int, ...]
    """How many weights each of `nodes` holds for that."""


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class SplitPlan:
    """Where each weight of a network goes, and what that costs."""

    cost: float
    """The worst node's rx + tx + memory_weight x memory."""
    lower_bound: float
    """No assignment within the same limits costs less."""
    seconds: float | None
    """The time of one inference, if the nodes come from a fleet."""
    joules: float | None
    """The energy of one inference, for all nodes together."""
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
    cuts: tuple[LayerCut, ...] = field(repr=False)
    """In place of `assignment`, for a network that is cut by rows and channels."""
    remarks: tuple[str, ...]
    _plan: AnyPlan = field(repr=False, metadata=NOT_IN_JSON)

    def save(self, file: File) -> None:
        """Write the plan, with the network's weights, to a new JSON file."""
        from umbel.splitting.plan.file import write_plan

        write_plan(self._plan, file)
