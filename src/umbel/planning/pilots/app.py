"""Finds how many clients per round take a Flower app to its target soonest, from pilots."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern

from umbel.arrays import Floats
from umbel.planning.pilots.evidence import (
    PLAUSIBLE_CURVES,
    geometric_counts,
    interpolate,
    summarize_evidence,
)
from umbel.planning.results import NEAR_BEST, Cohort, Evidence, Pilot
from umbel.units import format_some

RunPilot = Callable[[int, int, float], Pilot]
"""Runs a pilot, given the clients per round, a seed, and a limit in simulated seconds."""

_GIVE_UP_RATIO = 3.0  # a pilot stops once it has taken this many times the best time so far
_REFINEMENTS = 6
_MIN_SCATTER = 0.02
_GRID_STEP = 1.04
# What is expected before any pilot: the time changes by a factor of 2 or so over a wide range of
# counts, and smoothly but for the steps that whole rounds make.
_PRIOR = 0.7**2 * Matern(length_scale=2.5, nu=1.5)


def run_pilots(run: RunPilot, max_count: int, seeds: Sequence[int]) -> list[Pilot]:
    """Run pilots from `max_count` down, halving the count each time, and then refine the best.

    Once some count has reached the target, the halving stops after two in a row that have not.
    """
    pilots: list[Pilot] = []
    best, failures = math.inf, 0

    def try_count(count: int) -> bool:
        """Run a count with seeds that it has not had, and say whether all reached the target."""
        nonlocal best
        earlier = sum(pilot.devices == count for pilot in pilots)
        for seed in seeds:
            pilots.append(run(count, seed + earlier, _GIVE_UP_RATIO * best))
            if not pilots[-1].is_finished:
                return False
        best = min(best, float(_seconds([p for p in pilots if p.devices == count]).mean()))
        return True

    for count in reversed(geometric_counts(max_count, 2)):
        failures = 0 if try_count(count) else failures + (best < math.inf)
        if failures == 2:
            break
    for step in reversed(range(_REFINEMENTS)):
        if not (next_count := _count_to_try(pilots, is_last=step < 2)):
            break
        try_count(next_count)
    return pilots


def fit_curve(pilots: Sequence[Pilot]) -> tuple[Cohort, tuple[Cohort, ...], Evidence] | None:
    """Return the advice, the curve around it, and the evidence, or None if no count will do.

    Only a count that was tried, and whose pilots all reached the target, is advised.
    """
    if not (runs := _runs_around_best(pilots)):
        return None
    tried, grid = list(runs), _grid(list(runs))
    model, offset = _regression(runs)
    counts, logs = np.arange(tried[0], tried[-1] + 1.0), np.log(grid)[:, None]
    seconds = interpolate(counts, grid, np.exp(model.predict(logs) + offset))
    mean_rounds = np.array([np.mean([pilot.rounds for pilot in each]) for each in runs.values()])
    rounds = interpolate(counts, tried, mean_rounds)
    curve = tuple(
        Cohort(devices=int(count), rounds=number, seconds=time)
        for count, number, time in np.column_stack([counts, rounds, seconds]).tolist()
    )
    best = min((curve[count - tried[0]] for count in tried), key=lambda cohort: cohort.seconds)
    # All counts have the same seeds, so their luck is also an error of the whole curve.
    luck = math.sqrt(_variance(runs) / len(runs[best.devices]))
    offsets = np.random.default_rng(0).normal(offset, luck, (PLAUSIBLE_CURVES, 1))
    draws = np.exp(model.sample_y(logs, PLAUSIBLE_CURVES, random_state=0).T + offsets)
    return best, curve, summarize_evidence(pilots, grid, draws, grid.index(best.devices))


def out_of_rounds_remarks(pilots: Sequence[Pilot], best: Cohort) -> list[str]:
    """Warn of counts whose pilots ran out of rounds while they could still have been the best."""
    ended = (p for p in pilots if not p.is_finished and _seconds([p])[0] * NEAR_BEST < best.seconds)
    counts = sorted({pilot.devices for pilot in ended})
    if not counts:
        return []
    return [
        f"with {format_some(counts)} clients a round, the app's rounds ran out before the target, "
        "and sooner than the best time; give it more rounds, with --run-config, to judge those"
    ]


def _seconds(pilots: Sequence[Pilot]) -> Floats:
    return np.array([max(pilot.simulated_seconds or 0, 1e-12) for pilot in pilots])


def _runs_around_best(pilots: Sequence[Pilot]) -> dict[int, list[Pilot]]:
    """The pilots of the best count, and of each count that no failed one separates from it."""
    tried = sorted({pilot.devices for pilot in pilots})
    runs = {count: [pilot for pilot in pilots if pilot.devices == count] for count in tried}
    failed = [count for count in tried if not all(pilot.is_finished for pilot in runs[count])]
    if len(failed) == len(tried):
        return {}
    best = min(set(tried) - set(failed), key=lambda count: _seconds(runs[count]).mean())
    return {k: runs[k] for k in tried if not any(min(k, best) <= f <= max(k, best) for f in failed)}


def _count_to_try(pilots: Sequence[Pilot], *, is_last: bool) -> int | None:
    """The count that could be best within the pilots' errors, or at last the one that seems best.

    It may lie beyond the counts that reached the target, up to halfway to one that did not.
    """
    if not (runs := _runs_around_best(pilots)):
        return None
    counts, first, last = {pilot.devices for pilot in pilots}, min(runs), max(runs)
    below = max((count for count in counts if count < first), default=first)
    above = min((count for count in counts if count > last), default=last)
    grid = _grid([math.ceil((below * first) ** 0.5), *runs, math.floor((last * above) ** 0.5)])
    means, errors = _regression(runs)[0].predict(np.log(grid)[:, None], return_std=True)
    index = int(np.argmin(means if is_last else means - 1.5 * errors))
    is_settled = grid[index] in runs and errors[index] < _MIN_SCATTER
    return None if is_settled else grid[index]


def _grid(counts: Sequence[int]) -> list[int]:
    """These counts, and closely spaced ones between them."""
    between = geometric_counts(max(counts), _GRID_STEP)
    return sorted({*counts, *(count for count in between if count > min(counts))})


def _variance(runs: Mapping[int, Sequence[Pilot]]) -> float:
    """How much the log of a pilot's time varies between seeds, pooled over the counts."""
    squares = sum(np.log(_seconds(each)).var() * len(each) for each in runs.values())
    return float(max(squares / sum(len(each) - 1 for each in runs.values()), _MIN_SCATTER**2))


def _regression(runs: Mapping[int, Sequence[Pilot]]) -> tuple[GaussianProcessRegressor, float]:
    """Fit the log of the mean time to the log of the count. The fit lacks the offset returned.

    It follows the pilots as closely as their scatter allows. A formula for the whole range would
    let distant counts bend the curve near the best.
    """
    noise = _variance(runs) / np.array([len(each) for each in runs.values()])
    logs = np.log([_seconds(each).mean() for each in runs.values()])
    model = GaussianProcessRegressor(_PRIOR, alpha=noise, optimizer=None)
    return model.fit(np.log(list(runs))[:, None], logs - logs.mean()), float(logs.mean())
