"""The paper's local search (Section V-B).

Each step makes the best swap of two weights. When no swap helps, it makes a few random ones.
"""

from collections import deque
from collections.abc import Iterator

import numpy as np

from umbel.jit import compiled
from umbel.splitting.plan.placement import WeightPlacement
from umbel.splitting.search.baselines import equal_runs, to_assignment
from umbel.splitting.search.budget import SearchBudget
from umbel.splitting.search.incremental_cost import (
    IncrementalCost,
    SearchLimits,
    WeightGraph,
    move_weight,
    score_totals,
    to_placement,
)
from umbel.splitting.search.numba_support import ZERO, random_below, reseed
from umbel.splitting.search.problem import PlacementProblem

_KICK_SWAPS = 3
_MAX_PAIRS = 50_000  # with more possible swaps, a step tries only a sample of this many


def swap_search(problem: PlacementProblem, budget: SearchBudget, seed: int) -> WeightPlacement:
    """Return the best placement that the search visits."""
    return deque(improvements(problem, budget, seed), maxlen=1).pop()


def improvements(
    problem: PlacementProblem, budget: SearchBudget, seed: int
) -> Iterator[WeightPlacement]:
    """Yield a random, balanced start, and then each placement that is cheaper than all before."""
    holders = np.random.default_rng(seed).permutation(equal_runs(problem.weights, problem.nodes))
    graph, limits = WeightGraph.of(problem), SearchLimits.of(problem)
    state = IncrementalCost.of(graph, problem.place(to_assignment(problem.masks, holders)))
    pairs = problem.weights * (problem.weights - 1) // 2
    min_cost = score_totals(state.totals, limits, 0.0)[1]
    yield to_placement(problem, state.holder, state.owner)
    reseed(seed)
    while pairs and budget.spent < 1:
        if (cost := _step(graph, state, limits, pairs > _MAX_PAIRS)) < min_cost:
            min_cost = cost
            yield to_placement(problem, state.holder, state.owner)
        budget.take(min(pairs, _MAX_PAIRS))


@compiled
def _step(
    graph: WeightGraph, state: IncrementalCost, limits: SearchLimits, is_sampled: bool
) -> float:
    count = len(state.holder)
    min_cost, best = score_totals(state.totals, limits, 0.0)[1], (ZERO, ZERO)
    for pair in range(_MAX_PAIRS if is_sampled else count * count):
        first, second = (
            (random_below(count), random_below(count)) if is_sampled else divmod(pair, count)
        )
        if (is_sampled or first < second) and state.holder[first] != state.holder[second]:
            _swap(graph, state, first, second)
            cost = score_totals(state.totals, limits, 0.0)[1]
            _swap(graph, state, first, second)
            if cost < min_cost:
                min_cost, best = cost, (first, second)
    if best != (0, 0):
        _swap(graph, state, best[0], best[1])
    else:
        for _ in range(_KICK_SWAPS):
            _swap(graph, state, random_below(count), random_below(count))
    return score_totals(state.totals, limits, 0.0)[1]


@compiled
def _swap(graph: WeightGraph, state: IncrementalCost, first: int, second: int) -> None:
    here, there = state.holder[first], state.holder[second]
    if here != there and not (graph.is_pinned[first] or graph.is_pinned[second]):
        move_weight(graph, state, first, there, True)
        move_weight(graph, state, second, here, True)
