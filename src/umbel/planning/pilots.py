"""Forecasts CoCoA's rounds at each count of devices, from short runs on this machine.

Every rung of a ladder of counts gets a glance. Then those that could be the best get longer runs,
on several partitions of the examples, until the best is among them.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from umbel.planning.channels.fading import Floats
from umbel.planning.evidence import DRAWS, between, ladder, weigh
from umbel.planning.results import Evidence, Pilot, Timing

RunPilot = Callable[[int, int, int], Sequence[float]]
"""Takes devices, a seed and the most rounds. Gives the gap after 0, 1, 2... rounds."""

_GLANCE_ROUNDS = 10
_PARTITIONS = 3
_CONTENDING = 1.15
_HOPE = 1.5  # deviations by which a rung may beat its forecast, and still get a closer look
_LEAST_SCATTER = 0.08
_DOUBT = 0.4  # the deviation of a log forecast, as a share of how far it reaches past its pilot


def forecast(gaps: Sequence[float], target: float) -> float:
    """The rounds to the target, if the gap goes on as in the second half of a pilot.

    At first it falls as a power of the rounds, and in the end geometrically. The forecast is the
    geometric mean of the two.
    """
    rounds = len(gaps) - 1
    if gaps[-1] <= target:
        return max(rounds, 1)
    least, half = np.log(np.minimum.accumulate(gaps)), rounds // 2
    stretches = (least[-1] - math.log(target)) / max(least[half] - least[-1], 0.01)
    geometric = rounds + stretches * (rounds - half)
    power = rounds * math.exp(min(stretches * math.log(rounds / half), 12))
    return float(math.sqrt(geometric * min(power, 100 * geometric)))


class Pilots:
    """Runs each pilot once, however many plans ask for it."""

    def __init__(
        self, run: RunPilot, gap: float, most_devices: int, most_rounds: int, seed: int
    ) -> None:
        self._run, self._gap, self._most_rounds, self._seed = run, gap, most_rounds, seed
        self._counts = np.arange(1.0, most_devices + 1)
        self._rungs = ladder(most_devices, math.sqrt(2))
        glance = min(_GLANCE_ROUNDS, most_rounds)
        self._gaps = {rung: [run(rung, seed, glance)] for rung in self._rungs}

    def rounds(self) -> Floats:
        """The forecast for 1, 2, 3... devices."""
        return between(self._counts, self._rungs, self._means()).round(2)

    def refine(self, curve: Sequence[Timing]) -> None:
        """Look closely wherever the best count may lie. `curve` gives what a round costs."""
        counts, fixed, each = _costs(curve)
        while True:
            least = (fixed + each * between(counts, self._rungs, self._means())).min()
            hopeful = self._means() / np.exp(_HOPE * self._doubts())
            seconds = fixed + each * between(counts, self._rungs, hopeful)
            contenders = counts[seconds - fixed.min() <= _CONTENDING * (least - fixed.min())]
            sides = (
                np.searchsorted(self._rungs, contenders, "right") - 1,
                np.searchsorted(self._rungs, contenders),
            )
            rungs = {self._rungs[index] for index in np.concatenate(sides)}
            if not (waiting := [rung for rung in rungs if len(self._gaps[rung]) == 1]):
                return
            rung = min(waiting, key=lambda rung: np.interp(rung, counts, seconds))
            seeds = range(self._seed, self._seed + _PARTITIONS)
            self._gaps[rung] = [self._run(rung, seed, self._most_rounds) for seed in seeds]

    def evidence(self, curve: Sequence[Timing], best: Timing) -> Evidence:
        """Shake each rung by its scatter between partitions, and by how far it is extrapolated."""
        logs = [
            np.log([forecast(gaps, self._gap) for gaps in runs]) for runs in self._gaps.values()
        ]
        scatter = max(
            math.sqrt(np.mean([x.var(ddof=1) for x in logs if len(x) > 1])), _LEAST_SCATTER
        )
        means = self._means()
        rng = np.random.default_rng(self._seed)
        own, further = rng.standard_normal((2, DRAWS, len(means)))
        further = (further + rng.standard_normal((DRAWS, 1))) / math.sqrt(2)  # rungs err alike
        errors = own * scatter / np.sqrt([len(x) for x in logs])
        errors += further * self._doubts()
        counts, fixed, each = _costs(curve)
        seconds = [
            fixed + each * between(counts, self._rungs, draw) for draw in means * np.exp(errors)
        ]
        pilots = [
            Pilot(devices=rung, seed=seed, rounds=len(gaps) - 1, is_finished=gaps[-1] <= self._gap)
            for rung, runs in self._gaps.items()
            for seed, gaps in enumerate(runs, start=self._seed)
        ]
        return weigh(pilots, [t.devices for t in curve], np.array(seconds), curve.index(best))

    def _doubts(self) -> Floats:
        """The deviation of each rung's log forecast."""
        seen = [np.mean([max(len(g) - 1, 1) for g in runs]) for runs in self._gaps.values()]
        doubts: Floats = _DOUBT * np.log(self._means() / seen)
        return doubts

    def _means(self) -> Floats:
        runs = self._gaps.values()
        return np.array([np.mean([forecast(gaps, self._gap) for gaps in run]) for run in runs])


def _costs(curve: Sequence[Timing]) -> tuple[Floats, Floats, Floats]:
    """The counts, the seconds that each pays once, and those of each of its rounds."""
    counts, rounds, whole, fixed = np.array(
        [(t.devices, t.rounds, t.seconds, t.distribute_seconds) for t in curve]
    ).T
    return counts, fixed, (whole - fixed) / rounds
