"""Plans a request with the search that suits its network, and adds the remarks that both share."""

from dataclasses import replace

import numpy as np

from umbel.splitting.models.graph_network import GraphNetwork
from umbel.splitting.plan.placement import NO_NODE
from umbel.splitting.plan.plan import AnyPlan, SplitNode
from umbel.splitting.plan.results import SplitPlan
from umbel.splitting.plan.summary import summarise
from umbel.splitting.search.budget import SearchBudget
from umbel.splitting.search.cut_fitting import fit_graph, fit_graph_on_fewest
from umbel.splitting.search.fitting import fit, fit_fewest
from umbel.splitting.search.request import AnyRequest
from umbel.units import format_joules, format_seconds


def plan_request(
    request: AnyRequest, budget: SearchBudget, *, fewest: bool = False
) -> tuple[AnyPlan, list[str]]:
    """Plan on all the nodes, or on the `fewest` that will do. Returns the plan and remarks."""
    if isinstance(request.network, GraphNetwork):
        return (fit_graph_on_fewest if fewest else fit_graph)(request, budget)
    return (fit_fewest if fewest else fit)(request, budget)


def one_device_remarks(request: AnyRequest) -> list[str]:
    """Say so if one of the nodes could run the whole network alone."""
    if len(request.nodes) == 1 or (request.has_private_inputs and np.ptp(request.sensors)):
        return []
    needs = _alone(request, SplitNode(name="")).nodes[0]
    has_room = (request.flash_limits >= needs.flash_bytes) & (request.ram_limits >= needs.ram_bytes)
    if not (able := [node for node, fits in zip(request.nodes, has_room, strict=True) if fits]):
        return []
    node = max(able, key=lambda each: each.device.speed if each.device else 0)
    remark = (
        f"one device would do: the whole network needs {needs.flash_bytes:,} B of flash and "
        f"{needs.ram_bytes:,} B of RAM"
    )
    if node.flash_bytes or node.ram_bytes:
        remark += f", which {node.name} has"
    alone = _alone(request, node)
    if alone.seconds is not None and alone.joules is not None:
        remark += (
            f"; it would take {format_seconds(alone.seconds)} and {format_joules(alone.joules)}"
        )
    return [remark]


def _alone(request: AnyRequest, node: SplitNode) -> SplitPlan:
    """Plan on one node that gets all inputs from the sink, whatever its memory."""
    single = replace(
        request,
        nodes=(SplitNode(name=node.name, device=node.device),),
        sensors=np.full_like(request.sensors, NO_NODE),
        layout="centralised",
        objective_name="values",
        has_private_inputs=False,
    )
    return summarise(plan_request(single, SearchBudget(steps=1))[0])
