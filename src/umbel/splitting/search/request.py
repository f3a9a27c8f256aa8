"""What the user asked to have planned, and the search for the fewest nodes that will do."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Self, TypeVar

import numpy as np

from umbel.splitting.arrays import Floats, Ints
from umbel.splitting.options import ObjectiveName, Precision
from umbel.splitting.packets import MICA2_PACKET_BYTES
from umbel.splitting.plan.placement import NO_NODE
from umbel.splitting.plan.plan import SplitNode, device_rates
from umbel.splitting.search.objective import Objective
from umbel.units import format_count

_Network = TypeVar("_Network")
_Found = TypeVar("_Found")


@dataclass(frozen=True, kw_only=True, eq=False)
class SplitRequest(Generic[_Network]):
    """The network, nodes and settings that the user asked for, after validation."""

    network: _Network = field(repr=False)
    nodes: tuple[SplitNode, ...]
    sensors: Ints
    precision: Precision = "float"
    packet_bytes: int = MICA2_PACKET_BYTES
    layout: str = "best"
    objective_name: ObjectiveName | None = None
    """None means bytes in int8, and values in floats."""
    has_private_inputs: bool = False
    has_owners: bool = False
    memory_weight: float = 0.0
    imbalance: float | None = None
    """None means no limit for a graph. A dense network gets a default, if it fits with that."""
    seed: int = 0

    @property
    def objective(self) -> Objective:
        """What the search is to minimise."""
        name = self.objective_name or ("bytes" if self.precision == "int8" else "values")
        return Objective(name, device_rates(self.nodes))

    @property
    def flash_limits(self) -> Floats:
        """The bytes of flash of each node, or infinity if it has no limit."""
        return np.array([node.flash_bytes or math.inf for node in self.nodes], float)

    @property
    def ram_limits(self) -> Floats:
        """The bytes of RAM of each node, or infinity if it has no limit."""
        return np.array([node.ram_bytes or math.inf for node in self.nodes], float)

    @property
    def settings(self) -> dict[str, Any]:
        """The fields of `BasePlan` that a plan takes from its request."""
        names = ("nodes", "precision", "packet_bytes", "layout", "memory_weight")
        return {name: getattr(self, name) for name in names}

    def on_largest(self, count: int, shares: Floats) -> Self:
        """Return the same request on only `count` nodes: the sensors, and then the largest others.

        `shares` says how much of the network each node could hold. The nodes keep their order.
        """
        senses = np.isin(np.arange(len(self.nodes)), self.sensors)
        kept = np.sort(np.lexsort((-self.flash_limits, -shares, ~senses))[:count])
        sensors = np.where(self.sensors == NO_NODE, NO_NODE, np.searchsorted(kept, self.sensors))
        return replace(self, nodes=tuple(self.nodes[node] for node in kept), sensors=sensors)


AnyRequest = SplitRequest[Any]


def fewest_nodes(
    request: AnyRequest, least: int, attempt: Callable[[int], tuple[_Found, bool]]
) -> tuple[int, _Found, str]:
    """Find the lowest count of nodes, from `least` on, for which `attempt` reports a fit.

    The count grows in doubling strides until the network fits, and is then found by bisection.
    Returns the count, what was found for it, and a remark. If nothing fits, that is all the nodes.
    """
    most, sensing = len(request.nodes), len(set(request.sensors.tolist()) - {NO_NODE})
    least = min(max(least, sensing), most)
    failed, stride, fitted = least - 1, 1, None
    while fitted is None or fitted[0] > failed + 1:
        count = min(failed + stride, most) if fitted is None else (failed + fitted[0]) // 2
        found, fits = attempt(count)
        if fits or count == most:
            fitted = count, found
        if not fits:
            failed, stride = count, 2 * stride
    count, fewer = fitted[0], "no fewer can hold it"
    if count > least:
        fewer = f"no plan for {count - 1} was found in this search"
    return count, fitted[1], f"the network fits on {format_count(count, 'node')}, and {fewer}"
