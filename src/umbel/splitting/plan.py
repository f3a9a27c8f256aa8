"""A network on named nodes."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict

from umbel.splitting.checks import Precision
from umbel.splitting.costs import Costs
from umbel.splitting.footprint import Airtime, Prices, memory_use
from umbel.splitting.network import Network
from umbel.splitting.results import NodeCost, SplitPlan
from umbel.splitting.routes import Placement


class Node(BaseModel):
    """A mote, with its memory if that is limited."""

    model_config = ConfigDict(frozen=True)

    name: str
    flash_bytes: int | None = None
    ram_bytes: int | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Plan:
    """All that motes and firmware are made from."""

    network: Network
    placement: Placement
    nodes: tuple[Node, ...]
    precision: Precision
    packet_bytes: int
    layout: str
    memory_weight: float = 0.0
    lower_bound: float = 0.0

    def summary(self, remarks: Sequence[str] = ()) -> SplitPlan:
        """Its costs."""
        costs = Costs.of(self.placement)
        air = Airtime.of(self.placement, self.precision, self.packet_bytes)
        prices = Prices.of(self.network, self.precision, self.packet_bytes)
        flash, ram = memory_use(self.placement, costs, prices)
        *nodes, sink = (
            NodeCost(
                name=node.name,
                weights=int(costs.weights[number]),
                memory=int(costs.memory[number]),
                rx=int(costs.rx[number]),
                tx=int(costs.tx[number]),
                rx_packets=int(air.rx_packets[number]),
                tx_packets=int(air.tx_packets[number]),
                rx_bytes=int(air.rx_bytes[number]),
                tx_bytes=int(air.tx_bytes[number]),
                flash_bytes=int(flash[number]),
                ram_bytes=int(ram[number]),
                flash_limit_bytes=node.flash_bytes,
                ram_limit_bytes=node.ram_bytes,
            )
            for number, node in enumerate([*self.nodes, Node(name="sink")])
        )
        return SplitPlan(
            cost=tidy(costs.objective(self.memory_weight)),
            lower_bound=tidy(self.lower_bound),
            layout=self.layout,
            protocol="direct" if self.placement.owners is None else "owner",
            precision=self.precision,
            memory_weight=tidy(self.memory_weight),
            sizes=self.network.sizes,
            nodes=tuple(nodes),
            sink=sink,
            assignment=self.placement.assignment,
            remarks=tuple(remarks),
            _plan=self,
        )


def tidy(number: float) -> float:
    """A cost as it is shown: whole if it can be, and without the noise of rounding."""
    return int(number) if float(number).is_integer() else round(number, 9)
