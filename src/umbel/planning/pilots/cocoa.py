"""Measures CoCoA's rounds at each count of devices, by running it on this machine.

First, each of a geometric series of counts trains until it reaches the gap or is clearly beaten.
The counts that could be the best then train again, on other partitions of the examples, while the
budget lasts. A pilot that does not reach the gap is extrapolated.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from umbel.arrays import Floats
from umbel.cocoa.config import MAX_ROUNDS
from umbel.planning.pilots.evidence import (
    PLAUSIBLE_CURVES,
    geometric_counts,
    interpolate,
    summarize_evidence,
)
from umbel.planning.results import Evidence, Pilot, Timing

if TYPE_CHECKING:  # it needs Numba, and a plan without pilots does not
    from umbel.cocoa.problem import CocoaProblem

RunPilot = Callable[[int, int, int], Sequence[float]]
"""Runs a pilot, given devices, a seed and a round limit. Returns the gap after each round."""

_MIN_ROUNDS = 10  # fewer say too little to extrapolate from
_SURVEY_SHARE = 8  # a count's first pilot gets at most this part of the rounds of the longest
_LEADER_BUDGETS = 3  # how many longest pilots may be spent on getting the leading count to the end
_GIVE_UP_RATIO = 1.5  # a first pilot stops once it has taken this many times the best time so far
_MIN_PARTITIONS, _MAX_PARTITIONS = 5, 25  # for the leading count, and for any
_OPTIMISM = 2.0  # a count contends if it would lead with this many standard errors fewer rounds
_MIN_GAIN = 0.02  # and if it would then save this share of the time
_MIN_SPACING = 1.1  # the least ratio between a tried count and a new one, unless that one leads
_TYPICAL_SCATTER = 0.08  # the deviation of the log rounds between partitions, until it is measured
_ROUNDING_ERROR = 0.3  # in rounds, since a run takes a whole number of them
_EXTRAPOLATION_ERROR = 0.4  # the deviation of a log forecast, per log(forecast / pilot's rounds)
_MAX_DISCREPANCY = 1.2  # between a count's rounds and those of the partition that is advised
_RANGE_DEVIATIONS = 1.8  # 90% of Student's t, with about ten degrees of freedom

# A round's work, counted in operations so that the same plan comes out on every machine.
_BUDGET_OPERATIONS = 10**10
_OPERATIONS_PER_ROUND, _OPERATIONS_PER_SCORE, _OPERATIONS_PER_WEIGHT = 100_000, 60, 50
_MIN_BUDGET_ROUNDS = 400


def affordable_rounds(problem: "CocoaProblem") -> int:
    """Return about as many rounds as one core runs in ten seconds."""
    per_pass = len(problem.values) + _OPERATIONS_PER_SCORE * problem.size
    per_output = problem.config.passes * per_pass + _OPERATIONS_PER_WEIGHT * problem.width
    operations = per_output * problem.outputs
    rounds = _BUDGET_OPERATIONS // (operations + _OPERATIONS_PER_ROUND)
    return min(max(rounds, _MIN_BUDGET_ROUNDS), MAX_ROUNDS)


def forecast(gaps: Sequence[float], target: float) -> float:
    """Extrapolate the second half of a pilot, and return the rounds to reach the target gap.

    The gap first falls as a power of the rounds, and in the end geometrically. The forecast is the
    geometric mean of what those two laws predict.
    """
    rounds = len(gaps) - 1
    if gaps[-1] <= target:
        return max(rounds, 1)
    # Round 0 is left out, since on a hard problem the gap leaps before it falls.
    log_best, half = np.log(np.minimum.accumulate(gaps[1:])), rounds // 2
    # How many times the fall of the pilot's second half is still needed to reach the target.
    stretches = (log_best[-1] - math.log(target)) / max(log_best[half - 1] - log_best[-1], 0.01)
    geometric = rounds + stretches * (rounds - half)
    power = rounds * math.exp(min(stretches * math.log(rounds / half), 12))
    return float(math.sqrt(geometric * min(power, 100 * geometric)))


class _Outcome(NamedTuple):
    """A pilot, and the rounds that it needed or is forecast to need."""

    pilot: Pilot
    needed: float


class _RoundEstimates(NamedTuple):
    """What the pilots say about each of the tried counts. Deviations are those of logarithms."""

    tried: list[int]
    rounds: Floats
    lower_bounds: Floats
    """The rounds that a count needs at least, if none of its pilots has reached the gap."""
    scatter: Floats
    """The deviation between partitions."""
    sampling_errors: Floats
    extrapolation_errors: Floats

    def shifted(self, counts: Floats, errors: Floats) -> Floats:
        """Return the rounds at all `counts`, if the estimates have these errors."""
        rounds = np.maximum(self.rounds * np.exp(errors), self.lower_bounds)
        return interpolate(counts, self.tried, rounds)


class CocoaPilots:
    """Runs the pilots of one plan, and keeps their results.

    Args:
        run: Runs one pilot.
        gap: The duality gap to reach.
        max_devices: The largest count to try.
        max_rounds: The length of the longest pilot, and the budget for trying more partitions.
        seed: That of each count's first partition. The next ones count up from it.
    """

    def __init__(
        self, run: RunPilot, gap: float, max_devices: int, max_rounds: int, seed: int
    ) -> None:
        self._run, self._gap, self._max_rounds, self._seed = run, gap, max_rounds, seed
        self._counts = np.arange(1.0, max_devices + 1)
        self._survey_rounds = min(max(max_rounds // _SURVEY_SHARE, _MIN_ROUNDS), max_rounds)
        self._outcomes: dict[int, list[_Outcome]] = {}
        self._run_pilot(1, self._survey_rounds)

    def rounds(self) -> Floats:
        """Return the mean rounds for 1, 2, 3... devices."""
        estimates = self._estimates()
        return interpolate(self._counts, estimates.tried, estimates.rounds).round(2)

    def refine(self, curve: Sequence[Timing]) -> None:
        """Run the pilots. `curve` gives the time of a round at each count."""
        counts, fixed, per_round = _costs(curve)
        fixed -= fixed.min()
        best_seconds = fixed[0] + per_round[0] * self._outcomes[1][0].needed
        for count in geometric_counts(int(counts[-1]), math.sqrt(2))[1:]:
            once, each = np.interp(count, counts, fixed), np.interp(count, counts, per_round)
            beaten_after = (_GIVE_UP_RATIO * best_seconds - once) / each if each else 0
            limit = min(max(beaten_after, _MIN_ROUNDS), self._survey_rounds)
            needed = self._run_pilot(count, int(limit)).needed
            best_seconds = min(best_seconds, once + each * needed)
        spent = 0
        while chosen := self._next_count(counts, fixed, per_round, spent / self._max_rounds):
            is_last = spent >= _LEADER_BUDGETS * self._max_rounds
            limit = self._survey_rounds if is_last else self._max_rounds
            spent += self._run_pilot(chosen, limit).pilot.rounds

    def typical_pilot(self, devices: int) -> Pilot | None:
        """Return a pilot that reached the gap in about the mean rounds, if any reached it.

        The first is preferred, since it has the seed that the user gave.
        """
        pilots = [outcome.pilot for outcome in self._outcomes.get(devices, ())]
        mean = self.rounds()[devices - 1]
        return min(
            (pilot for pilot in pilots if pilot.is_finished),
            key=lambda pilot: max(abs(pilot.rounds / mean - 1), _TYPICAL_SCATTER),
            default=None,
        )

    def evidence(self, curve: Sequence[Timing], best: Timing) -> Evidence:
        """Estimate the uncertainty from the scatter between partitions and from extrapolation."""
        estimates, rng = self._estimates(), np.random.default_rng(self._seed)
        own, shared = rng.standard_normal((2, PLAUSIBLE_CURVES, len(estimates.tried)))
        # Extrapolation errs alike at all counts, so half of its variance is common to them.
        shared = (shared + rng.standard_normal((PLAUSIBLE_CURVES, 1))) / math.sqrt(2)
        errors = own * estimates.sampling_errors + shared * estimates.extrapolation_errors
        counts, fixed, per_round = _costs(curve)
        seconds = np.array([fixed + per_round * estimates.shifted(counts, row) for row in errors])
        pilots = [each.pilot for outcomes in self._outcomes.values() for each in outcomes]
        place = curve.index(best)
        evidence = summarize_evidence(pilots, [t.devices for t in curve], seconds, place)
        # The range of the time is for one run, on whichever partition the devices then have.
        spread = _RANGE_DEVIATIONS * np.linalg.norm(
            [estimates.scatter, estimates.sampling_errors, estimates.extrapolation_errors], axis=0
        )
        low, high = (
            float((fixed + per_round * estimates.shifted(counts, side * spread))[place])
            for side in (-1, 1)
        )
        return replace(evidence, seconds_range=(low, high))

    def _run_pilot(self, count: int, max_rounds: int) -> _Outcome:
        """Train on the count's next partition, or for longer on one that was cut short."""
        outcomes = self._outcomes.setdefault(count, [])
        if outcomes and not outcomes[-1].pilot.is_finished:
            outcomes.pop()
        seed = self._seed + len(outcomes)
        gaps = self._run(count, seed, max_rounds)
        is_finished = bool(gaps[-1] <= self._gap)
        pilot = Pilot(devices=count, seed=seed, rounds=len(gaps) - 1, is_finished=is_finished)
        outcomes.append(_Outcome(pilot, forecast(gaps, self._gap)))
        return outcomes[-1]

    def _next_count(
        self, counts: Floats, fixed: Floats, per_round: Floats, budgets_spent: float
    ) -> int | None:
        """Return the count that another pilot would say most about, or None to stop."""
        estimates = self._estimates()
        seconds = fixed + per_round * interpolate(counts, estimates.tried, estimates.rounds)
        leader = int(counts[seconds.argmin()])
        if leader not in self._outcomes:
            return leader
        is_unfinished = not self._outcomes[leader][0].pilot.is_finished
        if is_unfinished and self._can_go_on(leader) and budgets_spent < _LEADER_BUDGETS:
            return leader
        if budgets_spent >= 1:
            return None
        if len(self._outcomes[leader]) < _MIN_PARTITIONS and self._can_go_on(leader):
            return leader
        errors = np.hypot(estimates.sampling_errors, estimates.extrapolation_errors)
        optimistic = fixed + per_round * estimates.shifted(counts, -_OPTIMISM * errors)
        contenders = np.flatnonzero(optimistic < (1 - _MIN_GAIN) * seconds.min())
        ranked = counts[contenders[optimistic[contenders].argsort()]].astype(int).tolist()
        return next(filter(self._can_go_on, ranked), None)

    def _can_go_on(self, count: int) -> bool:
        """Return whether one more pilot of this count could tell something new."""
        if count not in self._outcomes:
            return all(max(count / k, k / count) >= _MIN_SPACING for k in self._outcomes)
        last = self._outcomes[count][-1].pilot
        if last.is_finished:
            return len(self._outcomes[count]) < _MAX_PARTITIONS
        return last.rounds < self._max_rounds

    def _estimates(self) -> _RoundEstimates:
        tried = sorted(self._outcomes)
        runs = [self._outcomes[count] for count in tried]
        needed = [np.array([each.needed for each in outcomes]) for outcomes in runs]
        seen = np.array([np.mean([max(each.pilot.rounds, 1) for each in r]) for r in runs])
        is_measured = np.array([outcomes[0].pilot.is_finished for outcomes in runs])
        rounds = np.array([_mean_rounds(outcomes) for outcomes in runs])
        # A short pilot's gap may hardly fall, but the rounds grow no faster than the count.
        for index in np.flatnonzero(~is_measured[1:]) + 1:
            in_step = rounds[index - 1] * tried[index] / tried[index - 1]
            rounds[index] = min(rounds[index], max(in_step, 2 * seen[index]))
        sizes = np.array([len(samples) for samples in needed])
        squares = np.array([np.log(samples).var() for samples in needed]) * sizes
        # A few partitions say little about the scatter, so it leans on that of all counts.
        pooled = (squares.sum() + _TYPICAL_SCATTER**2) / ((sizes - 1).sum() + 1)
        scatter = np.hypot(np.sqrt((squares + 2 * pooled) / (sizes + 1)), _ROUNDING_ERROR / rounds)
        return _RoundEstimates(
            tried=tried,
            rounds=rounds,
            lower_bounds=np.where(is_measured, 1, seen),
            scatter=scatter,
            sampling_errors=scatter / np.sqrt(sizes),
            extrapolation_errors=_EXTRAPOLATION_ERROR * np.log(np.maximum(rounds / seen, 1)),
        )


def _mean_rounds(outcomes: Sequence[_Outcome]) -> float:
    """Return the mean, moved towards the nearest finished pilot if none took about that long."""
    mean = float(np.mean([outcome.needed for outcome in outcomes]))
    finished = (outcome.needed for outcome in outcomes if outcome.pilot.is_finished)
    nearest = min(finished, key=lambda rounds: abs(rounds - mean), default=mean)
    return min(max(mean, nearest / _MAX_DISCREPANCY), nearest * _MAX_DISCREPANCY)


def _costs(curve: Sequence[Timing]) -> tuple[Floats, Floats, Floats]:
    """Return the counts, the seconds that each count pays once, and its seconds per round."""
    counts, rounds, whole, fixed = np.array(
        [(t.devices, t.rounds, t.seconds, t.distribute_seconds) for t in curve]
    ).T
    return counts, fixed, (whole - fixed) / rounds
