"""Works out what a plan costs each node, as the public `SplitPlan`."""

from collections.abc import Sequence

from umbel.splitting.plan.costs import ValueCosts, round_cost
from umbel.splitting.plan.footprint import ByteCosts, PacketCounts, memory_use
from umbel.splitting.plan.plan import NetworkPlan, SplitNode
from umbel.splitting.plan.results import NodeCost, SplitPlan


def summarise(plan: NetworkPlan, remarks: Sequence[str] = ()) -> SplitPlan:
    """Work out the plan's costs. `remarks` are passed on to the user."""
    costs = ValueCosts.of(plan.placement)
    air = PacketCounts.of(plan.placement, plan.precision, plan.packet_bytes)
    byte_costs = ByteCosts.of(plan.network, plan.precision, plan.packet_bytes)
    flash, ram = memory_use(plan.placement, costs, byte_costs)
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
        for number, node in enumerate([*plan.nodes, SplitNode(name="sink")])
    )
    return SplitPlan(
        cost=round_cost(costs.objective(plan.memory_weight)),
        lower_bound=round_cost(plan.lower_bound),
        layout=plan.layout,
        protocol="direct" if plan.placement.owners is None else "owner",
        precision=plan.precision,
        memory_weight=round_cost(plan.memory_weight),
        sizes=plan.network.sizes,
        nodes=tuple(nodes),
        sink=sink,
        assignment=plan.placement.assignment,
        remarks=tuple(remarks),
        _plan=plan,
    )
