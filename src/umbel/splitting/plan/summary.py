"""Works out what a plan costs each node, as the public `SplitPlan`."""

from collections.abc import Iterator, Sequence

from umbel.splitting.arrays import Ints
from umbel.splitting.plan.costs import ValueCosts, round_cost
from umbel.splitting.plan.footprint import ByteCosts, PacketCounts, memory_use, stage_loads
from umbel.splitting.plan.graph_costs import GraphCosts
from umbel.splitting.plan.plan import AnyPlan, GraphPlan, NetworkPlan, SplitNode, device_rates
from umbel.splitting.plan.results import LayerCut, NodeCost, SplitPlan
from umbel.splitting.plan.timing import StageLoads

_TRAFFIC = ("rx_packets", "tx_packets", "rx_bytes", "tx_bytes")


def summarise(plan: AnyPlan, remarks: Sequence[str] = ()) -> SplitPlan:
    """Work out the plan's costs. `remarks` are passed on to the user."""
    figures, loads = _graph_figures(plan) if isinstance(plan, GraphPlan) else _dense_figures(plan)
    rates = device_rates(plan.nodes)
    joules = rates.joules(loads) if rates else None
    *nodes, sink = (
        NodeCost(
            name=node.name,
            **{name: int(values[number]) for name, values in figures.items()},
            flash_limit_bytes=node.flash_bytes,
            ram_limit_bytes=node.ram_bytes,
            joules=None if joules is None or number == len(plan.nodes) else float(joules[number]),
        )
        for number, node in enumerate([*plan.nodes, SplitNode(name="sink")])
    )
    is_direct = isinstance(plan, NetworkPlan) and plan.placement.owners is None
    return SplitPlan(
        cost=round_cost(max(n.rx + n.tx + plan.memory_weight * n.memory for n in nodes)),
        lower_bound=round_cost(plan.lower_bound),
        seconds=rates.seconds(loads) if rates else None,
        joules=None if joules is None else float(joules.sum()),
        layout=plan.layout,
        protocol="direct" if is_direct else "owner",
        precision=plan.precision,
        memory_weight=round_cost(plan.memory_weight),
        sizes=plan.network.sizes,
        nodes=tuple(nodes),
        sink=sink,
        assignment=plan.placement.assignment if isinstance(plan, NetworkPlan) else (),
        cuts=tuple(_cuts(plan)) if isinstance(plan, GraphPlan) else (),
        remarks=tuple(remarks),
        _plan=plan,
    )


def _dense_figures(plan: NetworkPlan) -> tuple[dict[str, Ints], StageLoads]:
    costs = ValueCosts.of(plan.placement)
    air = PacketCounts.by_stage(plan.placement, plan.precision, plan.packet_bytes)
    byte_costs = ByteCosts.of(plan.network, plan.precision, plan.packet_bytes)
    flash, ram = memory_use(plan.placement, costs, byte_costs)
    figures = {name: getattr(costs, name) for name in ("weights", "memory", "rx", "tx")}
    figures |= {name: getattr(air, name).sum(axis=0) for name in _TRAFFIC}
    return figures | {"flash_bytes": flash, "ram_bytes": ram}, stage_loads(plan.placement, air)


def _graph_figures(plan: GraphPlan) -> tuple[dict[str, Ints], StageLoads]:
    costs = GraphCosts.of(plan.network, plan.placement, plan.sizes)
    figures = {name: getattr(costs.total, name) for name in ("weights", "rx", "tx", *_TRAFFIC)}
    figures["memory"] = costs.values.memory
    return figures | {"flash_bytes": costs.flash_bytes, "ram_bytes": costs.ram_bytes}, costs.loads


def _cuts(plan: GraphPlan) -> Iterator[LayerCut]:
    for layer, cut in zip(plan.network.layers, plan.placement.cuts, strict=True):
        yield LayerCut(
            kind=layer.kind,
            shape=layer.shape,
            by=cut.axis if len(cut.nodes) > 1 else "layer",
            nodes=cut.nodes,
            sizes=cut.sizes,
            weights=tuple(
                (region.end - region.first) * layer.filter_size
                for region in cut.regions(layer.shape).values()
            ),
        )
