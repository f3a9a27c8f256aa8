"""Turns a request into a plan, on all the given nodes or on as few of them as possible."""

import math
from dataclasses import dataclass, replace

import numpy as np

from umbel.errors import InputError
from umbel.splitting.arrays import Ints
from umbel.splitting.models.network import DenseNetwork
from umbel.splitting.options import Precision
from umbel.splitting.packets import MICA2_PACKET_BYTES
from umbel.splitting.plan.footprint import ByteCosts, ram_bits
from umbel.splitting.plan.overflow import check_fits
from umbel.splitting.plan.placement import NO_NODE
from umbel.splitting.plan.plan import NetworkPlan, SplitNode
from umbel.splitting.plan.summary import summarise
from umbel.splitting.search.budget import SearchBudget
from umbel.splitting.search.layouts import SearchResult, search
from umbel.splitting.search.lower_bound import with_lower_bound
from umbel.splitting.search.problem import DEFAULT_IMBALANCE, PlacementProblem
from umbel.splitting.search.tiling import MIN_SECONDS, tilings
from umbel.units import format_count

_BALANCED_LAYOUTS = ("best", "tiling")  # those that keep to --imbalance


@dataclass(frozen=True, kw_only=True, eq=False)
class SplitRequest:
    """The network, nodes and settings that the user asked for, after validation."""

    network: DenseNetwork
    nodes: tuple[SplitNode, ...]
    sensors: Ints
    precision: Precision = "float"
    packet_bytes: int = MICA2_PACKET_BYTES
    layout: str = "best"
    has_private_inputs: bool = False
    has_owners: bool = False
    memory_weight: float = 0.0
    imbalance: float | None = None
    """None means DEFAULT_IMBALANCE, or no limit if the network does not fit with that."""
    seed: int = 0

    def problem(self, imbalance: float) -> PlacementProblem:
        """Return the problem for a search to solve."""
        return PlacementProblem(
            masks=self.network.masks,
            byte_costs=ByteCosts.of(self.network, self.precision, self.packet_bytes),
            flash_limits=np.array([node.flash_bytes or math.inf for node in self.nodes], float),
            ram_limits=np.array([node.ram_bytes or math.inf for node in self.nodes], float),
            sensors=self.sensors,
            has_private_inputs=self.has_private_inputs,
            has_owners=self.has_owners,
            memory_weight=self.memory_weight,
            imbalance=imbalance,
        )

    def on_largest(self, count: int) -> "SplitRequest":
        """Return the same request on only `count` nodes: the sensors, and then the largest others.

        The chosen nodes keep their order.
        """
        problem = self.problem(math.inf)
        senses = np.isin(np.arange(len(self.nodes)), self.sensors)
        sizes = self.network.sizes
        whole_ram = ram_bits(problem.byte_costs, sum(sizes), sum(sizes[1:]), sizes[0]) / 8
        share = np.minimum(
            problem.capacity / max(problem.weights, 1), problem.ram_limits / whole_ram
        )
        kept = np.sort(np.lexsort((-problem.flash_limits, -share, ~senses))[:count])
        sensors = np.where(self.sensors == NO_NODE, NO_NODE, np.searchsorted(kept, self.sensors))
        return replace(self, nodes=tuple(self.nodes[node] for node in kept), sensors=sensors)


def fit(request: SplitRequest, budget: SearchBudget) -> tuple[NetworkPlan, list[str]]:
    """Plan on all the nodes. Returns the plan and remarks for the user."""
    return _finish(request, _search(request, budget))


def fit_fewest(request: SplitRequest, budget: SearchBudget) -> tuple[NetworkPlan, list[str]]:
    """Plan on the fewest nodes for which the search finds a fit. Returns the plan and remarks.

    The count grows in doubling strides until the network fits, and is then found by bisection.
    """
    max_count = len(request.nodes)
    sensing = len(set(request.sensors.tolist()) - {NO_NODE})
    counts = range(max(sensing, 1), max_count + 1)
    min_count = next(
        (n for n in counts if _may_fit(request.on_largest(n).problem(math.inf))), max_count
    )
    failed, stride, fitted = min_count - 1, 1, None
    while fitted is None or fitted.problem.nodes > failed + 1:
        count = (
            min(failed + stride, max_count)
            if fitted is None
            else (failed + fitted.problem.nodes) // 2
        )
        result = _search(request.on_largest(count), budget.part(0.15), until_it_fits=True)
        fits = result.fits
        if request.layout not in _BALANCED_LAYOUTS:
            fits = not np.any(result.problem.overflow(result.placement))
        if fits or count == max_count:
            fitted = result
        if not fits:
            failed, stride = count, 2 * stride
    request = request.on_largest(fitted.problem.nodes)
    best = search(fitted.problem, request.layout, budget, request.seed, start=fitted.placement)
    plan, remarks = _finish(request, best)
    count = len(plan.nodes)
    fewer = (
        "no fewer can hold it"
        if count == min_count
        else f"no plan for {count - 1} was found in this search"
    )
    return plan, [*remarks, f"the network fits on {format_count(count, 'node')}, and {fewer}"]


def _may_fit(problem: PlacementProblem) -> bool:
    """Return whether the nodes' flash, taken together, could hold the weights."""
    return bool(problem.capacity.sum() >= problem.weights)


def _search(
    request: SplitRequest, budget: SearchBudget, *, until_it_fits: bool = False
) -> SearchResult:
    given = request.imbalance
    problem = request.problem(DEFAULT_IMBALANCE if given is None else given)
    if not problem.weights:
        raise InputError("every weight of the network is zero, so there is nothing to split")
    for kind, limits, fixed in (
        ("flash", problem.flash_limits, problem.byte_costs.fixed_flash),
        ("RAM", problem.ram_limits, problem.byte_costs.fixed_ram),
    ):
        if limits.max() < fixed:
            raise InputError(
                f"a node needs {fixed:,} B of {kind} before it holds any weight, and the largest "
                f"has {fixed - limits.max():,.0f} B too little; use larger nodes"
            )
    is_tight = problem.has_limits or problem.has_private_inputs
    seconds = max(budget.seconds_left / 5, 0 if until_it_fits else MIN_SECONDS)
    if given is None and is_tight and problem.score(tilings(problem, seconds)[0]).excess:
        problem = replace(problem, imbalance=math.inf)
    # If the network cannot fit, annealing would only move the shortfall between the nodes.
    layout = "tiling" if request.layout == "best" and not _may_fit(problem) else request.layout
    return search(problem, layout, budget, request.seed, until_it_fits=until_it_fits)


def _finish(request: SplitRequest, result: SearchResult) -> tuple[NetworkPlan, list[str]]:
    """Turn a search result into a plan and remarks, or raise `InputError` if it breaks a limit."""
    problem, remarks = result.problem, []
    plan = NetworkPlan(
        network=request.network,
        placement=result.placement,
        nodes=request.nodes,
        precision=request.precision,
        packet_bytes=request.packet_bytes,
        layout=request.layout,
        memory_weight=request.memory_weight,
        lower_bound=result.lower_bound,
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
    return plan, remarks
