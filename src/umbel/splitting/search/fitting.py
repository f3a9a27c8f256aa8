"""Turns a request for a dense network into a plan, on all the given nodes or on the fewest."""

import math
from dataclasses import replace

import numpy as np

from umbel.errors import InputError
from umbel.splitting.models.network import DenseNetwork
from umbel.splitting.plan.footprint import ByteCosts, ram_bits
from umbel.splitting.plan.overflow import check_fits, check_room
from umbel.splitting.plan.plan import NetworkPlan
from umbel.splitting.plan.summary import summarise
from umbel.splitting.search.budget import SearchBudget
from umbel.splitting.search.layouts import SearchResult, plain_placements, search
from umbel.splitting.search.lower_bound import with_lower_bound
from umbel.splitting.search.problem import DEFAULT_IMBALANCE, PlacementProblem
from umbel.splitting.search.request import SplitRequest, fewest_nodes
from umbel.splitting.search.tiling import MIN_SECONDS, tilings

_BALANCED_LAYOUTS = ("best", "tiling")  # those that keep to --imbalance


DenseRequest = SplitRequest[DenseNetwork]


def placement_problem(request: DenseRequest, imbalance: float) -> PlacementProblem:
    """Return the problem for a search to solve."""
    return PlacementProblem(
        masks=request.network.masks,
        byte_costs=ByteCosts.of(request.network, request.precision, request.packet_bytes),
        precision=request.precision,
        packet_bytes=request.packet_bytes,
        objective=request.objective,
        flash_limits=request.flash_limits,
        ram_limits=request.ram_limits,
        sensors=request.sensors,
        has_private_inputs=request.has_private_inputs,
        has_owners=request.has_owners,
        memory_weight=request.memory_weight,
        imbalance=imbalance,
    )


def fit(request: DenseRequest, budget: SearchBudget) -> tuple[NetworkPlan, list[str]]:
    """Plan on all the nodes. Returns the plan and remarks for the user."""
    return _finish(request, _search(request, budget))


def fit_fewest(request: DenseRequest, budget: SearchBudget) -> tuple[NetworkPlan, list[str]]:
    """Plan on the fewest nodes for which the search finds a fit. Returns the plan and remarks."""
    whole, sizes = placement_problem(request, math.inf), request.network.sizes
    whole_ram = ram_bits(whole.byte_costs, sum(sizes), sum(sizes[1:]), sizes[0]) / 8
    shares = np.minimum(whole.capacity / max(whole.weights, 1), whole.ram_limits / whole_ram)

    def attempt(count: int) -> tuple[SearchResult, bool]:
        result = _search(request.on_largest(count, shares), budget.part(0.15), until_it_fits=True)
        if request.layout in _BALANCED_LAYOUTS:
            return result, result.fits
        return result, not np.any(result.problem.overflow(result.placement))

    least = int(np.searchsorted(np.sort(whole.capacity)[::-1].cumsum(), whole.weights)) + 1
    count, fitted, remark = fewest_nodes(request, least, attempt)
    best = search(fitted.problem, request.layout, budget, request.seed, start=fitted.placement)
    plan, remarks = _finish(request.on_largest(count, shares), best)
    return plan, [*remarks, remark]


def _may_fit(problem: PlacementProblem) -> bool:
    """Return whether the nodes' flash, taken together, could hold the weights."""
    return bool(problem.capacity.sum() >= problem.weights)


def _search(
    request: DenseRequest, budget: SearchBudget, *, until_it_fits: bool = False
) -> SearchResult:
    given = request.imbalance
    problem = placement_problem(request, DEFAULT_IMBALANCE if given is None else given)
    if not problem.weights:
        raise InputError("every weight of the network is zero, so there is nothing to split")
    check_room(request.nodes, problem.byte_costs.fixed_flash, problem.byte_costs.fixed_ram)
    is_tight = problem.has_limits or problem.has_private_inputs
    seconds = max(budget.seconds_left / 5, 0 if until_it_fits else MIN_SECONDS)
    if given is None and is_tight and problem.score(tilings(problem, seconds)[0]).excess:
        problem = replace(problem, imbalance=math.inf)
    # If the network cannot fit, annealing would only move the shortfall between the nodes.
    layout = "tiling" if request.layout == "best" and not _may_fit(problem) else request.layout
    return search(problem, layout, budget, request.seed, until_it_fits=until_it_fits)


def _finish(request: DenseRequest, result: SearchResult) -> tuple[NetworkPlan, list[str]]:
    """Turn a search result into a plan and remarks, or raise `InputError` if it breaks a limit."""
    problem, remarks = result.problem, []
    plan = NetworkPlan(
        network=request.network,
        placement=result.placement,
        lower_bound=result.lower_bound,
        **request.settings,
    )
    if np.any(problem.overflow(result.placement)):
        # A search minimises the total shortfall, perhaps by putting all of it on one node. A user
        # who must find larger nodes needs to hear of the plan whose worst node lacks the least.
        spread = tilings(problem, MIN_SECONDS) if request.layout == "best" else []
        nearest = min([result.placement, *spread], key=lambda each: np.max(problem.overflow(each)))
        if np.any(problem.overflow(nearest)):
            plan = replace(plan, placement=nearest)
        check_fits(summarise(plan), has_private_inputs=request.has_private_inputs)
    fullest = int(result.placement.held.sum(axis=0).max())
    if not result.fits and request.layout in _BALANCED_LAYOUTS:
        raise InputError(
            f"within the limits of the nodes, one must hold {fullest:,} weights, and --imbalance "
            f"{problem.imbalance:g} allows {problem.min_held:,} to {problem.max_held:,}; "
            "raise it, or leave it out"
        )
    if not result.fits:  # the other layouts ignore --imbalance, so the bound must not assume it
        plan = with_lower_bound(plan)
    elif problem.imbalance == math.inf and request.imbalance is None:
        remarks.append(
            "no tiling with even shares of the weights fits these nodes, so theirs differ"
        )
    elif request.layout == "best" and problem.objective.name != "values":
        free = replace(problem, imbalance=math.inf)
        excess, cost = min(map(free.score, plain_placements(free)))
        if not excess:
            remarks += problem.objective.balance_remarks(problem.score(result.placement).cost, cost)
    return plan, remarks
