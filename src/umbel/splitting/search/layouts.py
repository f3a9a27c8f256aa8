"""The layouts by name, and the default: the best tiling, improved by annealing and CP-SAT."""

import itertools
import math
from dataclasses import dataclass

from umbel.extras import require
from umbel.splitting.plan.placement import WeightPlacement
from umbel.splitting.search.baselines import BASELINES
from umbel.splitting.search.budget import SearchBudget
from umbel.splitting.search.lower_bound import lower_bound
from umbel.splitting.search.problem import PlacementProblem
from umbel.splitting.search.tiling import MIN_SECONDS, tilings

LAYOUTS = ("best", "tiling", *BASELINES, "swap")

_START_TEMPERATURES = (0.15, 0.6, 0.1, 0.3)
_FIRST_STEPS_PER_WEIGHT = 300
_MAX_SOLVER_WEIGHTS, _MAX_SOLVER_CHOICES = 100, 400


@dataclass(slots=True)
class SearchResult:
    """The best placement so far, and a cost that none can beat."""

    problem: PlacementProblem
    placement: WeightPlacement
    lower_bound: float

    @property
    def fits(self) -> bool:
        """Whether it keeps to every limit."""
        return not self.problem.score(self.placement).excess

    @property
    def is_optimal(self) -> bool:
        """Whether no search can do better."""
        excess, cost = self.problem.score(self.placement)
        return self.lower_bound == math.inf or (not excess and cost <= self.lower_bound)

    def offer(self, placement: WeightPlacement) -> None:
        """Keep this one, unless it is worse."""
        self.placement = min(placement, self.placement, key=self.problem.score)


def search(
    problem: PlacementProblem,
    layout: str,
    budget: SearchBudget,
    seed: int,
    *,
    start: WeightPlacement | None = None,
    until_it_fits: bool = False,
) -> SearchResult:
    """Find a placement in one of the LAYOUTS, no worse than `start` if there is one."""
    bound = lower_bound(problem)
    if layout in BASELINES:
        assignment = BASELINES[layout](problem.masks, problem.nodes)
        return SearchResult(problem, problem.place(assignment), bound)
    if layout == "swap":
        require("split", "numba")
        from umbel.splitting.search.swaps import swap_search

        swap_search(problem, SearchBudget(steps=1), seed)
        budget.keep(1 / 3)  # in case that call had to compile
        starts = [swap_search(problem, budget, seed)]
    else:
        starts = tilings(problem, max(budget.seconds_left / 2, 0 if until_it_fits else MIN_SECONDS))
    found = SearchResult(problem, starts[0], bound)
    if start:
        found.offer(start)
    if layout == "best":
        for baseline in BASELINES.values():
            found.offer(problem.place(baseline(problem.masks, problem.nodes)))
        if problem.nodes > 1 and not (found.is_optimal or (until_it_fits and found.fits)):
            _improve(found, starts, budget, seed, math.inf if until_it_fits else bound)
    return found


def _improve(
    found: SearchResult, starts: list[WeightPlacement], budget: SearchBudget, seed: int, goal: float
) -> None:
    """Cool again and again, each time for longer: from the best so far, or from a new tiling."""
    require("split", "numba", "ortools")
    from umbel.splitting.search.annealing import anneal
    from umbel.splitting.search.incremental_cost import WeightGraph

    problem, graph = found.problem, WeightGraph.of(found.problem)
    anneal(
        problem,
        graph,
        found.placement,
        temperature=1,
        enough=-1,
        budget=SearchBudget(steps=1),
        seed=seed,
    )
    budget.keep(1 / 3)  # in case that call had to compile
    for turn in itertools.count():
        enough = max(goal, found.lower_bound)
        if budget.spent == 1 or found.is_optimal or (enough == math.inf and found.fits):
            return
        is_fresh = turn % len(_START_TEMPERATURES) == 1
        start = (
            starts[turn // len(_START_TEMPERATURES) % len(starts)] if is_fresh else found.placement
        )
        steps = _FIRST_STEPS_PER_WEIGHT * problem.weights * 1.2**turn
        cooled = anneal(
            problem,
            graph,
            start,
            temperature=_START_TEMPERATURES[turn % len(_START_TEMPERATURES)],
            enough=enough,
            budget=budget.part(1 if budget.spent > 0.8 else 0.3, steps),
            seed=(seed * 1009 + turn) % 2**32,
        )
        found.offer(cooled)
        if turn == 2 * len(_START_TEMPERATURES) - 1 and _is_small(problem) and not found.is_optimal:
            _prove(found, budget.part(0.7))


def _is_small(problem: PlacementProblem) -> bool:
    return problem.weights <= min(_MAX_SOLVER_WEIGHTS, _MAX_SOLVER_CHOICES / problem.nodes)


def _prove(found: SearchResult, budget: SearchBudget) -> None:
    from umbel.splitting.search.cp_sat import solve

    excess, cost = found.problem.score(found.placement)
    better, bound = solve(found.problem, math.inf if excess else cost, budget)
    found.lower_bound = max(found.lower_bound, bound)
    if better:
        found.offer(better)
