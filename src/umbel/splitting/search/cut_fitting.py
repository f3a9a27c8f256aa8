"""Turns a request for a graph into a plan, on all the given nodes or on as few as possible."""

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np

from umbel.errors import InputError
from umbel.splitting.models.graph_network import GraphNetwork
from umbel.splitting.plan.graph_costs import GraphSizes
from umbel.splitting.plan.overflow import check_fits, check_room
from umbel.splitting.plan.plan import GraphPlan
from umbel.splitting.plan.sensors import sensed_regions
from umbel.splitting.plan.summary import summarise
from umbel.splitting.search.budget import SearchBudget
from umbel.splitting.search.cut_layouts import CUT_LAYOUTS
from umbel.splitting.search.cut_problem import CutProblem, Cuts, cut_lower_bound
from umbel.splitting.search.cut_search import BestCuts, search_cuts
from umbel.splitting.search.request import SplitRequest, fewest_nodes
from umbel.units import format_some


def fit_graph(
    request: SplitRequest[GraphNetwork], budget: SearchBudget, starts: tuple[Cuts, ...] = ()
) -> tuple[GraphPlan, list[str]]:
    """Plan on all the nodes. Returns the plan and remarks for the user."""
    remarks, unbalanced = [], None
    if request.layout == "best" and request.imbalance not in (None, math.inf):
        unbalanced = _search(replace(request, imbalance=None), budget.part(0.2)).score
    best = _search(request, budget, starts=starts)
    problem = best.problem
    plan = GraphPlan(
        network=request.network,
        placement=problem.place(_renumbered(best.cuts, request)),
        lower_bound=cut_lower_bound(request.network, problem.sensed, problem.nodes),
        **request.settings,
    )
    summary = summarise(plan)
    check_fits(summary, has_private_inputs=request.has_private_inputs)
    if request.has_private_inputs and problem.costs(best.cuts).by_stage.tx[0, :-1].any():
        raise InputError(
            "no plan was found that keeps the inputs on their sensors, since the first layer "
            "reads those of several at once; leave out --private-inputs, or use one sensor"
        )
    if best.score.excess:
        raise InputError(
            f"in the best plan found, a node holds {max(n.weights for n in summary.nodes):,} "
            f"weights, and --imbalance allows {problem.max_held:,.0f}; raise it, or leave it out"
        )
    if unbalanced and not unbalanced.excess:
        remarks += request.objective.balance_remarks(best.score.cost, unbalanced.cost)
    if idle := [node.name for node in summary.nodes if not node.memory]:
        remarks.append(f"the best plan found has no work for {format_some(idle)}")
    return plan, remarks


def fit_graph_on_fewest(
    request: SplitRequest[GraphNetwork], budget: SearchBudget
) -> tuple[GraphPlan, list[str]]:
    """Plan on the fewest nodes for which the search finds a fit. Returns the plan and remarks."""
    network, sizes = request.network, GraphSizes(request.precision, request.packet_bytes)
    flash = sum(sizes.filter_bytes(layer) * layer.shape.channels for layer in network.layers)
    room = np.maximum(request.flash_limits - sizes.fixed_flash, 0)
    shares = np.minimum(
        room / max(flash, 1), request.ram_limits / (2 * max(network.sizes) * sizes.value)
    )

    def attempt(count: int) -> tuple[Cuts, bool]:
        best = _search(request.on_largest(count, shares), budget.part(0.15), until_it_fits=True)
        return best.cuts, not best.score.excess

    least = int(np.searchsorted(np.sort(room)[::-1].cumsum(), flash)) + 1
    count, cuts, remark = fewest_nodes(request, least, attempt)
    plan, remarks = fit_graph(request.on_largest(count, shares), budget, (cuts,))
    return plan, [*remarks, remark]


def _renumbered(cuts: Cuts, request: SplitRequest[GraphNetwork]) -> Cuts:
    """Let nodes that are alike trade places, so that the layers use them in their order."""

    def kind(node: int) -> object:
        limits = request.nodes[node].model_copy(update={"name": ""})
        return node if node in request.sensors else limits

    unused = defaultdict[object, list[int]](list)
    for node in range(len(request.nodes)):
        unused[kind(node)].append(node)
    used = dict.fromkeys(node for cut in cuts for node in cut.nodes)
    numbers = {node: unused[kind(node)].pop(0) for node in used} if request.layout == "best" else {}
    return tuple(cut._replace(nodes=tuple(numbers.get(n, n) for n in cut.nodes)) for cut in cuts)


def _search(
    request: SplitRequest[GraphNetwork],
    budget: SearchBudget,
    *,
    starts: tuple[Cuts, ...] = (),
    until_it_fits: bool = False,
) -> BestCuts:
    network, is_searched = request.network, request.layout == "best"
    if not is_searched and request.layout not in CUT_LAYOUTS:
        raise InputError(
            f"--layout {request.layout} places single weights, which only a dense network in "
            f"floats allows; use best, {', '.join(CUT_LAYOUTS)}"
        )
    sizes = GraphSizes(request.precision, request.packet_bytes)
    check_room(request.nodes, sizes.fixed_flash, sizes.fixed_ram)
    problem = CutProblem(
        network=network,
        sizes=sizes,
        flash_limits=request.flash_limits,
        ram_limits=request.ram_limits,
        sensed=sensed_regions(request.sensors, network, [node.name for node in request.nodes]),
        objective=request.objective,
        has_private_inputs=request.has_private_inputs,
        memory_weight=request.memory_weight,
        imbalance=request.imbalance if is_searched and request.imbalance is not None else math.inf,
    )
    if is_searched:
        return search_cuts(
            problem, budget, request.seed, starts=starts, until_it_fits=until_it_fits
        )
    cuts = CUT_LAYOUTS[request.layout](network.layers, range(problem.nodes))
    return BestCuts(problem, cuts, problem.score(cuts))
