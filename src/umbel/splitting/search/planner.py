"""The layouts by name, and the default: the best tiling, improved by annealing and CP-SAT."""

import itertools
import math
from dataclasses import dataclass

from umbel.extras import require
from umbel.splitting.routes import Placement
from umbel.splitting.search.baselines import BASELINES
from umbel.splitting.search.bound import lower_bound
from umbel.splitting.search.problem import Budget, Problem
from umbel.splitting.search.tiling import MIN_SECONDS, tilings

LAYOUTS = ("best", "tiling", *BASELINES, "swap")

_HEATS = (0.15, 0.6, 0.1, 0.3)
_FIRST_STEPS_A_WEIGHT = 300
_MAX_SOLVER_WEIGHTS, _MAX_SOLVER_CHOICES = 100, 400


@dataclass(slots=True)
class Found:
    """The best placement so far, and a cost that none can beat."""

    problem: Problem
    placement: Placement
    lower_bound: float

    @property
    def fits(self) -> bool:
        """Whether it keeps to every limit."""
        return not self.problem.score(self.placement).excess

    @property
    def is_settled(self) -> bool:
        """Whether no search can do better."""
        excess, cost = self.problem.score(self.placement)
        return self.lower_bound == math.inf or (not excess and cost <= self.lower_bound)

    def offer(self, placement: Placement) -> None:
        """Keep this one, unless it is worse."""
        self.placement = min(placement, self.placement, key=self.problem.score)


def search(
    problem: Problem,
    layout: str,
    budget: Budget,
    seed: int,
    *,
    start: Placement | None = None,
    until_it_fits: bool = False,
) -> Found:
    """Find a placement in one of the LAYOUTS, no worse than `start` if there is one."""
    bound = lower_bound(problem)
    if layout in BASELINES:
        assignment = BASELINES[layout](problem.masks, problem.nodes)
        return Found(problem, problem.place(assignment), bound)
    if layout == "swap":
        require("split", "numba")
        from umbel.splitting.search.swaps import swap_search

        swap_search(problem, Budget(steps=1), seed)
        budget.keep(1 / 3)  # in case that call had to compile
        starts = [swap_search(problem, budget, seed)]
    else:
        starts = tilings(problem, max(budget.seconds_left / 2, 0 if until_it_fits else MIN_SECONDS))
    found = Found(problem, starts[0], bound)
    if start:
        found.offer(start)
    if layout == "best":
        for baseline in BASELINES.values():
            found.offer(problem.place(baseline(problem.masks, problem.nodes)))
        if problem.nodes > 1 and not (found.is_settled or (until_it_fits and found.fits)):
            _improve(found, starts, budget, seed, math.inf if until_it_fits else bound)
    return found


def _improve(found: Found, starts: list[Placement], budget: Budget, seed: int, goal: float) -> None:
    """Cool again and again, each time for longer: from the best so far, or from a new tiling."""
    require("split", "numba", "ortools")
    from umbel.splitting.search.annealing import anneal
    from umbel.splitting.search.ledger import Graph

    problem, graph = found.problem, Graph.of(found.problem)
    anneal(problem, graph, found.placement, heat=1, enough=-1, budget=Budget(steps=1), seed=seed)
    budget.keep(1 / 3)  # in case that call had to compile
    for turn in itertools.count():
        enough = max(goal, found.lower_bound)
        if budget.spent == 1 or found.is_settled or (enough == math.inf and found.fits):
            return
        is_fresh = turn % len(_HEATS) == 1
        start = starts[turn // len(_HEATS) % len(starts)] if is_fresh else found.placement
        steps = _FIRST_STEPS_A_WEIGHT * problem.weights * 1.2**turn
        cooled = anneal(
            problem,
            graph,
            start,
            heat=_HEATS[turn % len(_HEATS)],
            enough=enough,
            budget=budget.part(1 if budget.spent > 0.8 else 0.3, steps),
            seed=(seed * 1009 + turn) % 2**32,
        )
        found.offer(cooled)
        if turn == 2 * len(_HEATS) - 1 and _is_small(problem) and not found.is_settled:
            _prove(found, budget.part(0.7))


def _is_small(problem: Problem) -> bool:
    return problem.weights <= min(_MAX_SOLVER_WEIGHTS, _MAX_SOLVER_CHOICES / problem.nodes)


def _prove(found: Found, budget: Budget) -> None:
    from umbel.splitting.search.exact import solve

    excess, cost = found.problem.score(found.placement)
    better, bound = solve(found.problem, math.inf if excess else cost, budget)
    found.lower_bound = max(found.lower_bound, bound)
    if better:
        found.offer(better)
