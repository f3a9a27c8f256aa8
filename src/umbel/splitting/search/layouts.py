"""Runs the search for each --layout. The default, "best", improves a tiling by annealing."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from umbel.errors import InputError
from umbel.extras import require
from umbel.splitting.plan.placement import WeightPlacement
from umbel.splitting.search.baselines import BASELINES
from umbel.splitting.search.budget import SearchBudget
from umbel.splitting.search.climbing import climb
from umbel.splitting.search.lower_bound import lower_bound
from umbel.splitting.search.objective import Objective
from umbel.splitting.search.problem import PlacementProblem
from umbel.splitting.search.tiling import MIN_SECONDS, tilings

LAYOUTS = ("best", "tiling", *BASELINES, "swap", "rows")

_START_TEMPERATURES = (0.15, 0.6, 0.1, 0.3)
_FIRST_STEPS_PER_WEIGHT = 300
_MAX_SOLVER_WEIGHTS, _MAX_SOLVER_CHOICES = 100, 400
_MAX_TINY_WEIGHTS = 316  # up to which the swap search tries every pair, and can do well


@dataclass(slots=True)
class SearchResult:
    """The best placement found so far, and a cost that no placement can beat."""

    problem: PlacementProblem
    placement: WeightPlacement
    lower_bound: float

    @property
    def fits(self) -> bool:
        """Whether the placement keeps to every limit."""
        return not self.problem.score(self.placement).excess

    @property
    def is_optimal(self) -> bool:
        """Whether the lower bound shows that more searching cannot do better."""
        excess, cost = self.problem.score(self.placement)
        return self.lower_bound == math.inf or (not excess and cost <= self.lower_bound)

    def offer(self, placement: WeightPlacement) -> None:
        """Replace the placement with this one, unless this one is worse."""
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
    """Find a placement in one of the LAYOUTS.

    The searching layouts return one that is no worse than `start`. With `until_it_fits`, the search
    ends at the first placement that keeps to the limits, whatever it costs.
    """
    if layout == "rows":
        raise InputError("--layout rows is for convolutions; a dense network has no bands of rows")
    bound = lower_bound(problem)
    if layout in BASELINES:
        assignment = BASELINES[layout](problem.masks, problem.nodes)
        return SearchResult(problem, problem.place(assignment), bound)
    if layout == "swap":
        require("split", "numba")
        from umbel.splitting.search.swaps import swap_search

        swap_search(problem, SearchBudget(steps=1), seed)
        budget.extend_to(1 / 3)  # that call may have used up the time by compiling
        starts = [swap_search(problem, budget, seed)]
    else:
        # Only annealing can make up for a tiling that is cut short, and it counts only values.
        share = 0.9 if layout == "best" and problem.objective.name != "values" else 0.5
        seconds = max(share * budget.seconds_left, 0 if until_it_fits else MIN_SECONDS)
        starts = tilings(problem, seconds)
    result = SearchResult(problem, starts[0], bound)
    if start:
        result.offer(start)
    if layout == "best" and problem.objective.name != "values":
        _improve_exactly(result, budget, seed, until_it_fits)
    elif layout == "best":
        for baseline in BASELINES.values():
            result.offer(problem.place(baseline(problem.masks, problem.nodes)))
        if problem.nodes > 1 and not (result.is_optimal or (until_it_fits and result.fits)):
            _improve(result, starts, budget, seed, math.inf if until_it_fits else bound)
    return result


def _improve(
    result: SearchResult,
    starts: list[WeightPlacement],
    budget: SearchBudget,
    seed: int,
    goal: float,
) -> None:
    """Anneal repeatedly, each time for longer, from the best placement so far or another tiling."""
    require("split", "numba", "ortools")
    from umbel.splitting.search.annealing import anneal
    from umbel.splitting.search.incremental_cost import WeightGraph

    problem, graph = result.problem, WeightGraph.of(result.problem)
    anneal(
        problem,
        graph,
        result.placement,
        temperature=1,
        target_cost=-1,
        budget=SearchBudget(steps=1),
        seed=seed,
    )
    budget.extend_to(1 / 3)  # that call may have used up the time by compiling
    for turn in itertools.count():
        target_cost = max(goal, result.lower_bound)
        if budget.spent == 1 or result.is_optimal or (target_cost == math.inf and result.fits):
            return
        is_fresh = turn % len(_START_TEMPERATURES) == 1
        start = (
            starts[turn // len(_START_TEMPERATURES) % len(starts)] if is_fresh else result.placement
        )
        steps = _FIRST_STEPS_PER_WEIGHT * problem.weights * 1.2**turn
        cooled = anneal(
            problem,
            graph,
            start,
            temperature=_START_TEMPERATURES[turn % len(_START_TEMPERATURES)],
            target_cost=target_cost,
            budget=budget.part(1 if budget.spent > 0.8 else 0.3, steps),
            seed=(seed * 1009 + turn) % 2**32,
        )
        result.offer(cooled)
        if (
            turn == 2 * len(_START_TEMPERATURES) - 1
            and _is_small(problem)
            and not result.is_optimal
        ):
            _run_solver(result, budget.part(0.7))


def plain_placements(problem: PlacementProblem) -> Iterator[WeightPlacement]:
    """Yield the layouts that need no search, also on fewer nodes if the balance allows that."""
    counts = {round(count) for count in np.geomspace(1, problem.nodes, 12)}
    for count in sorted(counts, reverse=True):
        if count * problem.max_held >= problem.weights:
            yield from (problem.place(each(problem.masks, count)) for each in BASELINES.values())


def _improve_exactly(
    result: SearchResult, budget: SearchBudget, seed: int, until_it_fits: bool
) -> None:
    """Minimise bytes, time or energy. The searches that count values only supply candidates."""
    problem = result.problem
    for placement in plain_placements(problem):
        result.offer(placement)
    if problem.nodes == 1 or (until_it_fits and result.fits):
        return
    by_values, is_tiny = (
        replace(problem, objective=Objective()),
        problem.weights <= _MAX_TINY_WEIGHTS,
    )
    if is_tiny:
        result.offer(search(by_values, "swap", budget.part(0.2), seed).placement)
    if is_tiny or not result.fits:
        part, start = budget.part(0.3 if result.fits else 0.9), result.placement
        found = search(by_values, "best", part, seed, start=start, until_it_fits=not is_tiny)
        result.offer(found.placement)
    if not (until_it_fits and result.fits):
        result.offer(climb(problem, result.placement, budget, seed))


def _is_small(problem: PlacementProblem) -> bool:
    return problem.weights <= min(_MAX_SOLVER_WEIGHTS, _MAX_SOLVER_CHOICES / problem.nodes)


def _run_solver(result: SearchResult, budget: SearchBudget) -> None:
    """Let CP-SAT find a better placement, or raise the lower bound."""
    from umbel.splitting.search.cp_sat import solve

    excess, cost = result.problem.score(result.placement)
    better, bound = solve(result.problem, math.inf if excess else cost, budget)
    result.lower_bound = max(result.lower_bound, bound)
    if better:
        result.offer(better)
