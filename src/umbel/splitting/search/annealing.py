"""Simulated annealing, with moves that carry all of a node's weights at one neuron.

Moving a single weight seldom frees a node of a neuron, and so seldom saves a message. The worst
node's cost is flat under most moves, so the energy also counts every node that is near the worst.
A move may break a limit, at a price that rises for as long as it stays broken.
"""

import math
from typing import NamedTuple

import numpy as np

from umbel.jit import compiled
from umbel.splitting.arrays import Floats, Ints
from umbel.splitting.plan.placement import NO_NODE, WeightPlacement
from umbel.splitting.search.budget import SearchBudget
from umbel.splitting.search.incremental_cost import (
    IncrementalCost,
    SearchLimits,
    WeightGraph,
    add_neuron_cost,
    move_weight,
    score_totals,
    to_placement,
)
from umbel.splitting.search.numba_support import below, copy_into, reseed
from umbel.splitting.search.problem import PlacementProblem

_COLDEST = 0.04
_WEIGHT_OF_ALL = 0.5
_PRICE_STEP = 1.0001
_EXCESS, _COST, _PRICE = range(3)


class _BestSoFar(NamedTuple):
    holder: Ints
    owner: Ints
    figures: Floats
    """Its excess and cost, and the present price of excess."""


def anneal(
    problem: PlacementProblem,
    graph: WeightGraph,
    start: WeightPlacement,
    *,
    temperature: float,
    enough: float,
    budget: SearchBudget,
    seed: int,
) -> WeightPlacement:
    """Cool once from `heat`, and return the best placement seen. A cost of `enough` ends it."""
    state, limits = IncrementalCost.of(graph, start), SearchLimits.of(problem)
    best = _BestSoFar(
        state.holder.copy(), state.owner.copy(), np.array([*problem.score(start), 1.0])
    )
    # Short enough that the clock is read every few milliseconds.
    stride = max(50, 200_000 // (problem.nodes * math.isqrt(problem.weights)))
    reseed(seed)
    while (spent := budget.spent) < 1 and (best.figures[_EXCESS] or best.figures[_COST] > enough):
        _walk(graph, state, limits, best, temperature * (_COLDEST / temperature) ** spent, stride)
        budget.take(stride)
    return to_placement(problem, best.holder, best.owner)


@compiled
def _walk(
    graph: WeightGraph,
    state: IncrementalCost,
    limits: SearchLimits,
    best: _BestSoFar,
    temperature: float,
    steps: int,
) -> None:
    totals, figures = state.totals, best.figures
    saved = totals.copy()
    journal = np.empty((2, 4 * len(graph.depth)), np.int64)
    excess, _, total, above = score_totals(totals, limits, figures[_COST] - 1)
    for _ in range(steps):
        price = figures[_PRICE] * (_PRICE_STEP if excess else 1 / _PRICE_STEP)
        figures[_PRICE] = price = min(max(price, 0.01), 100.0)
        moved, neuron, owner = _propose(graph, state, journal)
        new_excess, cost, new_total, new_above = score_totals(totals, limits, figures[_COST] - 1)
        is_best = (new_excess, cost + 1e-9) < (figures[_EXCESS], figures[_COST])
        rise = price * (new_excess - excess) + _WEIGHT_OF_ALL * (new_total - total)
        rise += new_above - above
        if is_best:
            figures[_EXCESS], figures[_COST] = new_excess, cost
            copy_into(best.holder, state.holder)
            copy_into(best.owner, state.owner)
            new_above = score_totals(totals, limits, cost - 1)[3]
        if is_best or rise <= 0 or np.random.random() < math.exp(-rise / temperature):
            excess, total, above = new_excess, new_total, new_above
            copy_into(saved, totals)
        else:
            for entry in range(moved - 1, -1, -1):
                move_weight(graph, state, journal[0, entry], journal[1, entry], False)
            state.owner[neuron] = owner
            copy_into(totals, saved)


@compiled
def _propose(graph: WeightGraph, state: IncrementalCost, journal: Ints) -> tuple[int, int, int]:
    """Make a random move. Returns the weights moved, and a neuron with its former owner."""
    weight, side = below(len(state.holder)), below(2)
    neuron, origin = graph.ends[side, weight], state.holder[weight]
    owner = state.owner[neuron]
    # A node that already has one of the weight's neurons is the likeliest to gain from it.
    other = _neighbour(graph, weight, 1 - side if below(2) else side)
    to = state.holder[other] if below(8) else below(state.totals.shape[1] - 1)
    kind = np.random.random()
    if owner != NO_NODE and (kind < 0.15 or (kind > 0.6 and owner == origin)):
        add_neuron_cost(state.counts, state.totals, neuron, graph.depth[neuron], owner, -1)
        state.owner[neuron] = to
        add_neuron_cost(state.counts, state.totals, neuron, graph.depth[neuron], to, 1)
        if kind < 0.15:
            return 0, neuron, owner
    if to == origin:
        return 0, neuron, owner
    is_single, moved = kind < 0.5, 0
    moved = _carry(graph, state, journal, moved, weight, side, is_single, origin, to)
    if kind > 0.9 and _has_weights(graph, neuron, 1 - side):
        across = graph.weights[1 - side, graph.starts[1 - side, neuron]]
        moved = _carry(graph, state, journal, moved, across, 1 - side, is_single, origin, to)
    if below(3) == 0:
        moved = _carry(graph, state, journal, moved, other, side, is_single, to, origin)
    return moved, neuron, owner


@compiled
def _has_weights(graph: WeightGraph, neuron: int, side: int) -> bool:
    return bool(graph.starts[side, neuron] < graph.starts[side, neuron + 1])


@compiled
def _neighbour(graph: WeightGraph, weight: int, side: int) -> int:
    neuron = graph.ends[side, weight]
    first, end = graph.starts[side, neuron], graph.starts[side, neuron + 1]
    return int(graph.weights[side, first + below(end - first)])


@compiled
def _carry(
    graph: WeightGraph,
    state: IncrementalCost,
    journal: Ints,
    moved: int,
    weight: int,
    side: int,
    is_single: bool,
    origin: int,
    to: int,
) -> int:
    """Move one weight, or all that `origin` has at that weight's neuron, and write them down."""
    neuron = graph.ends[side, weight]
    first, end = graph.starts[side, neuron], graph.starts[side, neuron + 1]
    for place in range(first, first + 1 if is_single else end):
        chosen = weight if is_single else graph.weights[side, place]
        if state.holder[chosen] == origin and not graph.is_pinned[chosen]:
            journal[0, moved], journal[1, moved] = chosen, origin
            move_weight(graph, state, chosen, to, True)
            moved += 1
    return moved
