"""Computes the numbers behind Figs. 3 to 5 of the paper."""

import math
from collections.abc import Iterator

import numpy as np

from umbel.splitting.models.network import DenseNetwork
from umbel.splitting.plan.costs import ValueCosts
from umbel.splitting.plan.nodes import plain_nodes
from umbel.splitting.plan.placement import NO_NODE, WeightPlacement
from umbel.splitting.search.budget import SearchBudget
from umbel.splitting.search.fitting import placement_problem
from umbel.splitting.search.request import SplitRequest
from umbel.splitting.search.results import RegularCost, SplitFigures

_FIG_5_SIZES, _FIG_5_NODES = (5, 5, 5), 4
_FIG_5_STARTS, _FIG_5_STEPS = 20, 200_000


def figures(width: int, layers: int, nodes: int, seed: int) -> SplitFigures:
    """Compute Figs. 3 and 4 for this N, L and P, and Fig. 5 for the paper's own network."""
    shapes = [(depth, lower) for depth in range(1, layers + 1) for lower in range(1, width + 1)]
    smooth, printed = (
        tuple(regular_cost(width, layers, nodes, *shape, smooth=smooth) for shape in shapes)
        for smooth in (True, False)
    )
    return SplitFigures(smooth=smooth, printed=printed, visited=tuple(_visited(seed)))


def regular_cost(
    width: int, layers: int, nodes: int, depth: int, lower: int, *, smooth: bool
) -> RegularCost:
    """Return the cost of a node with `depth` layers of `lower` x `upper` weights (Section IV).

    The arguments are the paper's N, L, P, l and d. `smooth` drops the ceilings, as its figures do.
    These formulas disagree with Section V on the same layout, and their Rx can be negative, so they
    serve only to redraw the figures and never to plan.
    """
    ceil = float if smooth else math.ceil
    weights = ceil(layers * width**2 / nodes)
    upper = ceil(weights / (lower * depth))
    return RegularCost(
        depth=depth,
        lower=lower,
        upper=upper,
        rx=depth * lower * ceil(width / lower - 1) - (depth - 1) * min(upper, lower),
        tx=depth * upper,
        memory=weights + depth * max(lower, upper) + min(lower, upper),
    )


def horizontal_degree(placement: WeightPlacement) -> float:
    """Return the degree of horizontal decomposition (Section V-C), averaged over the nodes.

    For one node it is the neurons read, over the neurons made, times its mean number of weights in
    the layers that it takes part in.
    """
    lower = np.sum([level.reads[:-1].sum(axis=1) for level in placement.levels[:-1]], axis=0)
    upper = np.sum([level.makes[:-1].sum(axis=1) for level in placement.levels[1:]], axis=0)
    held = placement.held[:, :-1]
    return float(np.mean(lower / upper * held.sum(axis=0) / np.count_nonzero(held, axis=0)))


def _visited(seed: int) -> Iterator[tuple[float, float]]:
    """Yield the degree and cost of each swap search's start, and of each new best solution."""
    from umbel.splitting.search.swaps import improvements

    request = SplitRequest(
        network=DenseNetwork.random(_FIG_5_SIZES, seed),
        nodes=tuple(plain_nodes(_FIG_5_NODES)),
        sensors=np.full(_FIG_5_SIZES[0], NO_NODE),
    )
    problem = placement_problem(request, imbalance=0)
    for start in range(_FIG_5_STARTS):
        for placement in improvements(problem, SearchBudget(steps=_FIG_5_STEPS), seed + start):
            yield horizontal_degree(placement), ValueCosts.of(placement).objective(0)
