"""A local search on the exact cost in bytes, time or energy.

These depend on how values fall into packets, which the compiled annealer does not track. A move
therefore takes a node's weights in neighbouring rows or columns, whose values share packets.
"""

import numpy as np

from umbel.splitting.arrays import Ints
from umbel.splitting.plan.placement import WeightPlacement
from umbel.splitting.search.budget import SearchBudget
from umbel.splitting.search.problem import PlacementProblem

_STEPS_PER_MOVE = 200  # a move here takes about as long as this many of the annealer's
_PATIENCE = 3000


def climb(
    problem: PlacementProblem, start: WeightPlacement, budget: SearchBudget, seed: int
) -> WeightPlacement:
    """Keep each random move that makes the placement no worse, until none has helped for long."""

    def rank(placement: WeightPlacement) -> tuple[float, float, float]:
        terms = problem.terms(placement)
        return problem.excess(placement), terms.max(), np.square(terms).sum()

    rng, best, best_rank, failures = np.random.default_rng(seed), start, rank(start), 0
    while budget.spent < 1 and failures < _PATIENCE:
        budget.take(_STEPS_PER_MOVE)
        layers = list(best.assignment)
        depth = rng.integers(len(layers))
        layers[depth] = _moved(layers[depth], problem.nodes, rng)
        failures += 1
        if (moved_rank := rank(moved := problem.place(layers))) <= best_rank:
            failures = 0 if moved_rank < best_rank else failures
            best, best_rank = moved, moved_rank
    return best


def _moved(layer: Ints, nodes: int, rng: np.random.Generator) -> Ints:
    """Give a block of one node's weights to another, perhaps in exchange for one of its own."""
    result = layer.copy()
    lines, before = (result, layer) if rng.random() < 0.5 else (result.T, layer.T)
    giver, taker = rng.choice(layer.ravel(), 2)
    taker = rng.integers(nodes) if rng.random() < 0.3 else taker
    count = rng.geometric(0.4) if rng.random() < 0.8 else len(lines)
    for source, target in [(giver, taker), (taker, giver)][: rng.integers(1, 3)]:
        if min(source, target) >= 0:
            own = np.flatnonzero((before == source).any(axis=1))
            block = own[:count] if rng.random() < 0.5 else own[-count:]
            lines[block] = np.where(before[block] == source, target, lines[block])
    return result
