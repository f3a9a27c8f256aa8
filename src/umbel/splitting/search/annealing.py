"""Simulated annealing over placements.

Moving a single weight seldom frees a node of a neuron, and so seldom saves a message. Half of the
moves therefore take all the weights that a node has at one neuron. Most moves leave the worst
node's cost unchanged, so the energy also counts every node that is near the worst. A move may break
a limit, at a penalty that rises for as long as the limit stays broken.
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
from umbel.splitting.search.numba_support import (
    ADD,
    SUBTRACT,
    ZERO,
    copy_into,
    random_below,
    reseed,
)
from umbel.splitting.search.problem import PlacementProblem

_FINAL_TEMPERATURE = 0.04
_TOTAL_COST_WEIGHT = 0.5
_PENALTY_GROWTH = 1.0001
_EXCESS, _COST, _PENALTY = range(3)


class _BestSoFar(NamedTuple):
    """The best placement seen, in arrays that the compiled loop updates in place."""

    holder: Ints
    owner: Ints
    figures: Floats
    """Its excess and its cost, and the current penalty for each unit of excess."""


def anneal(
    problem: PlacementProblem,
    graph: WeightGraph,
    start: WeightPlacement,
    *,
    temperature: float,
    target_cost: float,
    budget: SearchBudget,
    seed: int,
) -> WeightPlacement:
    """Cool down once from `temperature`, and return the best placement seen.

    The search ends early when a placement within the limits costs no more than `target_cost`.
    """
    state, limits = IncrementalCost.of(graph, start), SearchLimits.of(problem)
    best = _BestSoFar(
        state.holder.copy(), state.owner.copy(), np.array([*problem.score(start), 1.0])
    )
    # The compiled loop returns after this many steps, so the clock is read every few milliseconds.
    stride = max(50, 200_000 // (problem.nodes * math.isqrt(problem.weights)))
    reseed(seed)
    while (spent := budget.spent) < 1 and (
        best.figures[_EXCESS] or best.figures[_COST] > target_cost
    ):
        _run_steps(
            graph,
            state,
            limits,
            best,
            temperature * (_FINAL_TEMPERATURE / temperature) ** spent,
            stride,
        )
        budget.take(stride)
    return to_placement(problem, best.holder, best.owner)


@compiled
def _run_steps(
    graph: WeightGraph,
    state: IncrementalCost,
    limits: SearchLimits,
    best: _BestSoFar,
    temperature: float,
    steps: int,
) -> None:
    """Try `steps` random moves at one temperature, and undo those that are rejected."""
    totals, figures = state.totals, best.figures
    saved = totals.copy()
    undo_log = np.empty((2, 4 * len(graph.depth)), np.int64)
    excess, _, total, above = score_totals(totals, limits, figures[_COST] - 1)
    for _ in range(steps):
        penalty = figures[_PENALTY] * (_PENALTY_GROWTH if excess else 1 / _PENALTY_GROWTH)
        figures[_PENALTY] = penalty = min(max(penalty, 0.01), 100.0)
        moved, neuron, owner = _random_move(graph, state, undo_log)
        new_excess, cost, new_total, new_above = score_totals(totals, limits, figures[_COST] - 1)
        is_best = (new_excess, cost + 1e-9) < (figures[_EXCESS], figures[_COST])
        rise = penalty * (new_excess - excess) + _TOTAL_COST_WEIGHT * (new_total - total)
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
                move_weight(graph, state, undo_log[0, entry], undo_log[1, entry], False)
            state.owner[neuron] = owner
            copy_into(totals, saved)


@compiled
def _random_move(
    graph: WeightGraph, state: IncrementalCost, undo_log: Ints
) -> tuple[int, int, int]:
    """Make a random move, and record the moved weights in `undo_log`.

    Returns how many weights moved, and the neuron whose owner may have changed with its former
    owner.
    """
    weight, side = random_below(len(state.holder)), random_below(2)
    neuron, origin = graph.ends[side, weight], state.holder[weight]
    owner = state.owner[neuron]
    # A node that already has one of the weight's neurons is the likeliest to gain from it.
    other = _neighbour(graph, weight, 1 - side if random_below(2) else side)
    to = state.holder[other] if random_below(8) else random_below(state.totals.shape[1] - 1)
    # Below 0.15, only the neuron's owner changes, if it has one. Otherwise a single weight moves
    # (below 0.5), or all of the node's weights at the neuron: on one side, or above 0.9 on both.
    draw = np.random.random()
    if owner != NO_NODE and (draw < 0.15 or (draw > 0.6 and owner == origin)):
        add_neuron_cost(state.counts, state.totals, neuron, graph.depth[neuron], owner, SUBTRACT)
        state.owner[neuron] = to
        add_neuron_cost(state.counts, state.totals, neuron, graph.depth[neuron], to, ADD)
        if draw < 0.15:
            return 0, neuron, owner
    if to == origin:
        return 0, neuron, owner
    is_single, moved = draw < 0.5, ZERO
    moved = _move_at_neuron(graph, state, undo_log, moved, weight, side, is_single, origin, to)
    if draw > 0.9 and _has_weights(graph, neuron, 1 - side):
        across = graph.weights[1 - side, graph.starts[1 - side, neuron]]
        moved = _move_at_neuron(
            graph, state, undo_log, moved, across, 1 - side, is_single, origin, to
        )
    if random_below(3) == 0:  # move weights back in exchange, which keeps the nodes balanced
        moved = _move_at_neuron(graph, state, undo_log, moved, other, side, is_single, to, origin)
    return moved, neuron, owner


@compiled
def _has_weights(graph: WeightGraph, neuron: int, side: int) -> bool:
    return bool(graph.starts[side, neuron] < graph.starts[side, neuron + 1])


@compiled
def _neighbour(graph: WeightGraph, weight: int, side: int) -> int:
    """Pick a random weight that has the same neuron on this side as `weight` has."""
    neuron = graph.ends[side, weight]
    first, end = graph.starts[side, neuron], graph.starts[side, neuron + 1]
    return int(graph.weights[side, first + random_below(end - first)])


@compiled
def _move_at_neuron(
    graph: WeightGraph,
    state: IncrementalCost,
    undo_log: Ints,
    moved: int,
    weight: int,
    side: int,
    is_single: bool,
    origin: int,
    to: int,
) -> int:
    """Move one weight, or all that `origin` holds at that weight's neuron, to the node `to`.

    The moves are appended to `undo_log`, which has `moved` entries. Returns its new length.
    """
    neuron = graph.ends[side, weight]
    first, end = graph.starts[side, neuron], graph.starts[side, neuron + 1]
    for place in range(first, first + 1 if is_single else end):
        chosen = weight if is_single else graph.weights[side, place]
        if state.holder[chosen] == origin and not graph.is_pinned[chosen]:
            undo_log[0, moved], undo_log[1, moved] = chosen, origin
            move_weight(graph, state, chosen, to, True)
            moved += 1
    return moved
