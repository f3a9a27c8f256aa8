"""Searches for the cut of each layer, by simulated annealing.

A layer that is cut unlike its neighbours costs a whole tensor on the radio, so a move changes a run
of neighbouring layers together. A move may break a limit, at a penalty.
"""

import math
import random
from collections.abc import Iterable
from dataclasses import dataclass

from umbel.splitting.plan.cuts import Cut
from umbel.splitting.search.budget import SearchBudget
from umbel.splitting.search.cut_layouts import CUT_LAYOUTS, mixtures
from umbel.splitting.search.cut_problem import CutProblem, Cuts, CutScore

_HOT, _COLD = 0.04, 0.002  # the rises in cost, as shares, that are often accepted
_PENALTY = 4.0
_STEPS_PER_CHOICE = 60
_RESTARTS = 4


@dataclass(slots=True)
class BestCuts:
    """The best cuts that a search has seen."""

    problem: CutProblem
    cuts: Cuts
    score: CutScore

    def offer(self, cuts: Cuts) -> CutScore:
        """Keep these cuts if they are better. Returns their score."""
        score = self.problem.score(cuts, is_exact=False)
        if score < self.score and (score := self.problem.score(cuts)) < self.score:
            self.cuts, self.score = cuts, score
        return score


def search_cuts(
    problem: CutProblem,
    budget: SearchBudget,
    seed: int,
    *,
    starts: Iterable[Cuts] = (),
    until_it_fits: bool = False,
) -> BestCuts:
    """Find cuts that are no worse than any of the named layouts, or than the `starts`.

    With `until_it_fits`, the search ends at the first cuts that keep to the limits.
    """
    layers, rng = problem.network.layers, random.Random(seed)
    named = [layout(layers, range(problem.nodes)) for layout in CUT_LAYOUTS.values()]
    best = BestCuts(problem, named[0], problem.score(named[0]))
    energies = {cuts: _energy(best.offer(cuts)) for cuts in (*named, *starts)}
    for cuts in mixtures(problem):
        if budget.seconds_left < budget.seconds / 2:
            break
        energies[cuts] = _energy(best.offer(cuts))
    if problem.nodes == 1:
        return best
    promising = sorted(energies, key=energies.__getitem__)[:_RESTARTS]
    steps = _STEPS_PER_CHOICE * len(layers) * problem.nodes
    for turn, start in enumerate(promising):
        share = 1 / (len(promising) + 2 - turn)
        _anneal(best, start, budget.part(share, steps), rng, until_it_fits)
    _anneal(best, best.cuts, budget.part(1, 2 * steps), rng, until_it_fits)
    return best


def _energy(score: CutScore) -> float:
    return math.log(score.cost + score.spread + 1e-30) + _PENALTY * math.sqrt(score.excess)


def _anneal(
    best: BestCuts, cuts: Cuts, budget: SearchBudget, rng: random.Random, until_it_fits: bool
) -> None:
    energy = _energy(best.offer(cuts))
    while (spent := budget.spent) < 1 and (best.score.excess or not until_it_fits):
        budget.take(1)
        if (moved := _random_move(best.problem, cuts, rng)) != cuts:
            new_energy, temperature = _energy(best.offer(moved)), _HOT * (_COLD / _HOT) ** spent
            if new_energy - energy < temperature * rng.expovariate(1):
                cuts, energy = moved, new_energy


def _random_move(problem: CutProblem, cuts: Cuts, rng: random.Random) -> Cuts:
    """Change a run of layers: cut them all like one of them, or let two nodes trade places."""
    layers, chosen = problem.network.layers, rng.randrange(len(cuts))
    start, stop = _random_run(cuts, chosen, rng)
    if rng.random() < 0.15:
        one, other = rng.choice(cuts[chosen].nodes), rng.randrange(problem.nodes)
        trade = {one: other, other: one}
        run = (c._replace(nodes=tuple(trade.get(n, n) for n in c.nodes)) for c in cuts[start:stop])
    else:
        model = _varied(cuts[chosen], problem.nodes, rng)
        run = (Cut.of(layer.shape, *model) for layer in layers[start:stop])
    return (*cuts[:start], *run, *cuts[stop:])


def _random_run(cuts: Cuts, chosen: int, rng: random.Random) -> tuple[int, int]:
    """Pick a run around a layer. It may reach as far as the layers on the same nodes do."""
    ends = []
    for step, limit in ((-1, 0), (1, len(cuts) - 1)):
        end, draw = chosen, rng.random()
        while draw < 0.35 and end != limit and cuts[end + step][:2] == cuts[chosen][:2]:
            end += step
        while draw > 0.6 and end != limit:
            end, draw = end + step, rng.uniform(0.2, 1)
        ends.append(end)
    return ends[0], ends[1] + 1


def _varied(cut: Cut, node_count: int, rng: random.Random) -> Cut:
    """Return the cut as it is, or with a moved border, another axis, or a node more or fewer."""
    axis, nodes, sizes = cut.axis, list(cut.nodes), list(cut.sizes)
    draw, place = rng.random(), rng.randrange(len(nodes))
    if draw < 0.3:
        return cut
    if draw < 0.6 and len(nodes) > 1:
        amount = math.ceil(sizes[place] * rng.random() ** 3)
        sizes[place] -= amount
        sizes[(place + rng.randrange(1, len(nodes))) % len(nodes)] += amount
        return Cut(axis, tuple(nodes), tuple(sizes))
    if draw < 0.7 or len(nodes) == 1:
        axis = rng.choice(("rows", "channels"))
    if (node := rng.randrange(node_count)) not in nodes:
        nodes.insert(rng.choice((0, len(nodes))), node)
    elif draw > 0.8 and len(nodes) > 1:
        nodes.remove(node)
    if draw > 0.95:
        nodes = [node]
    return Cut(axis, tuple(nodes), (1,) * len(nodes))
