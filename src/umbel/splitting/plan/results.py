"""The public result of planning. docs/split.md explains its figures."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from umbel.files import File

if TYPE_CHECKING:
    from umbel.splitting.arrays import Ints
    from umbel.splitting.plan.plan import NetworkPlan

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
    _plan: NetworkPlan = field(repr=False, metadata=NOT_IN_JSON)

    def save(self, file: File) -> None:
        """Write the plan, with the network's weights, to a new JSON file."""
        from umbel.splitting.plan.file import write_plan

        write_plan(self._plan, file)
