"""Forecasts CoCoA's rounds at each count of devices, from short runs on this machine.

Every rung of a ladder of counts gets a glance. Then those that could be the best get longer runs,
on several partitions of the examples, until the best is among them.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from umbel.arrays import Floats
from umbel.planning.evidence import DRAWS, between, ladder, weigh
from umbel.planning.results import Evidence, Pilot, Timing

RunPilot = Callable[[int, int, int], Sequence[float]]
"""Takes devices, a seed and the most rounds. Gives the gap after 0, 1, 2... rounds."""

_GLANCE_ROUNDS = 10
_PARTITIONS = 3
_TELLING = 0.4  # the share of the way that a pilot must come, for its forecast to mean much
_MAX_DOUBLINGS = 5
_CONTENDING = 1.15
_HOPE = 1.5  # deviations by which a rung may beat its forecast, and still get a closer look
_MIN_SCATTER = 0.08
_DOUBT = 0.4  # the deviation of a log forecast, as a share of how far it reaches past its pilot


def forecast(gaps: Sequence[float], target: float) -> float:
    """The rounds to the target, if the gap goes on as in the second half of a pilot.

    At first it falls as a power of the rounds, and in the end geometrically. The forecast is the
    geometric mean of the two.
    """
    rounds = len(gaps) - 1
    if gaps[-1] <= target:
        return max(rounds, 1)
    # Round 0 is left out, since on a hard problem the gap leaps before it falls.
    least, half = np.log(np.minimum.accumulate(gaps[1:])), rounds // 2
    stretches = (least[-1] - math.log(target)) / max(least[half - 1] - least[-1], 0.01)
    geometric = rounds + stretches * (rounds - half)
    power = rounds * math.exp(min(stretches * math.log(rounds / half), 12))
    return float(math.sqrt(geometric * min(power, 100 * geometric)))


def is_telling(gaps: Sequence[float], target: float) -> bool:
    """Whether the gap has come enough of the way to the target, on a log scale."""
    return bool(min(gaps) <= gaps[0] ** (1 - _TELLING) * target**_TELLING or gaps[-1] <= target)


class Pilots:
    """The pilots of one plan."""

    def __init__(self, run: RunPilot, gap: float, max_devices: int, rounds: int, seed: int) -> None:
        self._run, self._gap, self._rounds, self._seed = run, gap, rounds, seed
        self._counts = np.arange(1.0, max_devices + 1)
        self._rungs = ladder(max_devices, math.sqrt(2))
        self._gaps = {rung: [run(rung, seed, min(_GLANCE_ROUNDS, rounds))] for rung in self._rungs}
        self._examined: set[int] = set()

    def rounds(self) -> Floats:
        """The forecast for 1, 2, 3... devices."""
        return between(self._counts, self._rungs, self._means()).round(2)

    def refine(self, curve: Sequence[Timing]) -> None:
        """Look closely wherever the best count may lie. `curve` gives what a round costs."""
        counts, fixed, each = _costs(curve)
        fixed -= fixed.min()
        self._examine(1)  # it is often the best, and no other count tells of it
        while True:
            least = (fixed + each * between(counts, self._rungs, self._means())).min()
            hopeful = self._means() / np.exp(_HOPE * self._doubts())
            seconds = fixed + each * between(counts, self._rungs, hopeful)
            contenders = counts[seconds <= _CONTENDING * least]
            below = np.searchsorted(self._rungs, contenders, "right") - 1
            near = {self._rungs[i] for i in (*below, *np.searchsorted(self._rungs, contenders))}
            if not (waiting := sorted(near - self._examined)):
                return
            self._examine(min(waiting, key=lambda rung: np.interp(rung, counts, seconds)))

    def evidence(self, curve: Sequence[Timing], best: Timing) -> Evidence:
        """Shake each rung by its scatter between partitions, and by how far it is extrapolated."""
        logs = [np.log([forecast(g, self._gap) for g in runs]) for runs in self._gaps.values()]
        variance = np.mean([x.var(ddof=1) for x in logs if len(x) > 1] or [0])
        scatter = max(math.sqrt(variance), _MIN_SCATTER)
        rng = np.random.default_rng(self._seed)
        own, further = rng.standard_normal((2, DRAWS, len(logs)))
        further = (further + rng.standard_normal((DRAWS, 1))) / math.sqrt(2)  # rungs err alike
        errors = own * scatter / np.sqrt([len(x) for x in logs]) + further * self._doubts()
        counts, fixed, each = _costs(curve)
        draws = self._means() * np.exp(errors)
        seconds = [fixed + each * between(counts, self._rungs, draw) for draw in draws]
        pilots = [
            Pilot(devices=rung, seed=seed, rounds=len(gaps) - 1, is_finished=gaps[-1] <= self._gap)
            for rung, runs in self._gaps.items()
            for seed, gaps in enumerate(runs, start=self._seed)
        ]
        return weigh(pilots, [t.devices for t in curve], np.array(seconds), curve.index(best))

    def remarks(self) -> list[str]:
        """A warning, if a count that could be the best has only been guessed at."""
        if all(is_telling(self._gaps[rung][0], self._gap) for rung in self._examined):
            return []
        return [
            "even the longest pilots came only a short way to the gap, so this plan is a rough "
            "guess; raise --pilot-rounds, or ease the problem with --scale or --regularization"
        ]

    def _examine(self, rung: int) -> None:
        """A pilot that tells nothing yet is run for longer, and then on one partition only."""
        self._examined.add(rung)
        for doublings in range(_MAX_DOUBLINGS + 1):
            gaps = self._run(rung, self._seed, self._rounds << doublings)
            if is_telling(gaps, self._gap):
                break
        others = () if doublings else range(self._seed + 1, self._seed + _PARTITIONS)
        self._gaps[rung] = [gaps, *(self._run(rung, seed, self._rounds) for seed in others)]

    def _means(self) -> Floats:
        means = np.array(
            [np.mean([forecast(g, self._gap) for g in r]) for r in self._gaps.values()]
        )
        # Where a pilot tells nothing, let the rounds grow no faster than the count.
        for index, rung in enumerate(self._rungs[1:], start=1):
            if not is_telling(gaps := self._gaps[rung][0], self._gap):
                in_step = means[index - 1] * rung / self._rungs[index - 1]
                means[index] = min(means[index], max(in_step, 2 * len(gaps)))
        return means

    def _doubts(self) -> Floats:
        """The deviation of each rung's log forecast."""
        seen = [np.mean([max(len(g) - 1, 1) for g in runs]) for runs in self._gaps.values()]
        doubts: Floats = _DOUBT * np.log(self._means() / seen)
        return doubts


def _costs(curve: Sequence[Timing]) -> tuple[Floats, Floats, Floats]:
    """The counts, the seconds that each pays once, and those of each of its rounds."""
    counts, rounds, whole, fixed = np.array(
        [(t.devices, t.rounds, t.seconds, t.distribute_seconds) for t in curve]
    ).T
    return counts, fixed, (whole - fixed) / rounds
