"""Forecasts CoCoA's rounds at each count of devices, from short runs on this machine.

Each of a geometric series of counts gets a short pilot. The counts that could be the best then get
longer pilots, on several partitions of the examples, until no such count is left.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from umbel.arrays import Floats
from umbel.planning.pilots.evidence import (
    PLAUSIBLE_CURVES,
    geometric_counts,
    interpolate,
    summarize_evidence,
)
from umbel.planning.results import Evidence, Pilot, Timing

RunPilot = Callable[[int, int, int], Sequence[float]]
"""Runs a pilot, given devices, a seed and a round limit. Returns the gap after each round."""

_SHORT_PILOT_ROUNDS = 10
_PARTITIONS = 3
_INFORMATIVE_PROGRESS = 0.4  # the share of the way to the target gap, on a log scale
_MAX_DOUBLINGS = 5
_CONTENDER_RATIO = 1.15  # a count within this ratio of the best time gets long pilots
_OPTIMISM = 1.5  # a count is first credited with this many standard deviations fewer rounds
_MIN_SCATTER = 0.08
_EXTRAPOLATION_ERROR = 0.4  # the deviation of a log forecast, per log(forecast / pilot's rounds)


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


def is_informative(gaps: Sequence[float], target: float) -> bool:
    """Return whether the gap has fallen far enough, on a log scale, to extrapolate from."""
    far_enough = gaps[0] ** (1 - _INFORMATIVE_PROGRESS) * target**_INFORMATIVE_PROGRESS
    return bool(min(gaps) <= far_enough or gaps[-1] <= target)


class CocoaPilots:
    """Runs the pilots of one plan, and keeps their results."""

    def __init__(self, run: RunPilot, gap: float, max_devices: int, rounds: int, seed: int) -> None:
        self._run, self._gap, self._rounds, self._seed = run, gap, rounds, seed
        self._counts = np.arange(1.0, max_devices + 1)
        self._tried = geometric_counts(max_devices, math.sqrt(2))
        self._gaps = {
            count: [run(count, seed, min(_SHORT_PILOT_ROUNDS, rounds))] for count in self._tried
        }
        self._with_long_pilots: set[int] = set()

    def rounds(self) -> Floats:
        """Return the forecast rounds for 1, 2, 3... devices."""
        return interpolate(self._counts, self._tried, self._forecasts()).round(2)

    def refine(self, curve: Sequence[Timing]) -> None:
        """Run long pilots wherever the best count may lie. `curve` gives the time of a round."""
        counts, fixed, per_round = _costs(curve)
        fixed -= fixed.min()
        self._run_long_pilots(1)  # one device is often best, and no other count predicts it
        while True:
            forecasts = self._forecasts()
            best_seconds = (fixed + per_round * interpolate(counts, self._tried, forecasts)).min()
            optimistic = forecasts / np.exp(_OPTIMISM * self._log_errors())
            seconds = fixed + per_round * interpolate(counts, self._tried, optimistic)
            contenders = counts[seconds <= _CONTENDER_RATIO * best_seconds]
            below = np.searchsorted(self._tried, contenders, "right") - 1
            near = {self._tried[i] for i in (*below, *np.searchsorted(self._tried, contenders))}
            if not (pending := sorted(near - self._with_long_pilots)):
                return
            self._run_long_pilots(min(pending, key=lambda count: np.interp(count, counts, seconds)))

    def evidence(self, curve: Sequence[Timing], best: Timing) -> Evidence:
        """Estimate the uncertainty from the scatter between partitions and from extrapolation."""
        logs = [np.log([forecast(g, self._gap) for g in runs]) for runs in self._gaps.values()]
        variance = np.mean([x.var(ddof=1) for x in logs if len(x) > 1] or [0])
        scatter = max(math.sqrt(variance), _MIN_SCATTER)
        rng = np.random.default_rng(self._seed)
        independent, correlated = rng.standard_normal((2, PLAUSIBLE_CURVES, len(logs)))
        # Extrapolation errs alike at all counts, so half of its variance is common to them.
        correlated = (correlated + rng.standard_normal((PLAUSIBLE_CURVES, 1))) / math.sqrt(2)
        errors = independent * scatter / np.sqrt([len(x) for x in logs])
        errors += correlated * self._log_errors()
        counts, fixed, per_round = _costs(curve)
        draws = self._forecasts() * np.exp(errors)
        seconds = [fixed + per_round * interpolate(counts, self._tried, draw) for draw in draws]
        pilots = [
            Pilot(devices=count, seed=seed, rounds=len(gaps) - 1, is_finished=gaps[-1] <= self._gap)
            for count, runs in self._gaps.items()
            for seed, gaps in enumerate(runs, start=self._seed)
        ]
        return summarize_evidence(
            pilots, [t.devices for t in curve], np.array(seconds), curve.index(best)
        )

    def remarks(self) -> list[str]:
        """Warn if a count that could be the best has no informative pilot."""
        if all(is_informative(self._gaps[count][0], self._gap) for count in self._with_long_pilots):
            return []
        return [
            "even the longest pilots came only a short way to the gap, so this plan is a rough "
            "guess; raise --pilot-rounds, or ease the problem with --scale or --regularization"
        ]

    def _run_long_pilots(self, count: int) -> None:
        """Run pilots on several partitions, or a single longer one if the usual length fails."""
        self._with_long_pilots.add(count)
        for doublings in range(_MAX_DOUBLINGS + 1):
            gaps = self._run(count, self._seed, self._rounds << doublings)
            if is_informative(gaps, self._gap):
                break
        others = () if doublings else range(self._seed + 1, self._seed + _PARTITIONS)
        self._gaps[count] = [gaps, *(self._run(count, seed, self._rounds) for seed in others)]

    def _forecasts(self) -> Floats:
        means = np.array(
            [np.mean([forecast(g, self._gap) for g in r]) for r in self._gaps.values()]
        )
        # Where a pilot is not informative, let the rounds grow no faster than the count.
        for index, count in enumerate(self._tried[1:], start=1):
            if not is_informative(gaps := self._gaps[count][0], self._gap):
                in_step = means[index - 1] * count / self._tried[index - 1]
                means[index] = min(means[index], max(in_step, 2 * len(gaps)))
        return means

    def _log_errors(self) -> Floats:
        """Return the standard deviation of the log forecast at each tried count."""
        seen = [np.mean([max(len(g) - 1, 1) for g in runs]) for runs in self._gaps.values()]
        errors: Floats = _EXTRAPOLATION_ERROR * np.log(self._forecasts() / seen)
        return errors


def _costs(curve: Sequence[Timing]) -> tuple[Floats, Floats, Floats]:
    """Return the counts, the seconds that each count pays once, and its seconds per round."""
    counts, rounds, whole, fixed = np.array(
        [(t.devices, t.rounds, t.seconds, t.distribute_seconds) for t in curve]
    ).T
    return counts, fixed, (whole - fixed) / rounds
