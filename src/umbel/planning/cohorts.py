"""How many clients a round take an app to its target soonest, from simulated pilots."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy.optimize import nnls

from umbel.arrays import Floats
from umbel.planning.evidence import DRAWS, between, ladder, weigh
from umbel.planning.results import NEAR_BEST, Cohort, Evidence, Pilot
from umbel.units import format_some

RunPilot = Callable[[int, int, float], Pilot]
"""Takes the clients a round, a seed, and the simulated seconds after which to give up."""

_HOPELESS = 3.0  # times the best so far
_MIN_SCATTER = 0.05


def run_pilots(run: RunPilot, most: int, seeds: Sequence[int]) -> list[Pilot]:
    """Halve the count, from the most. Stop where two in a row are hopeless, after a good one."""
    pilots: list[Pilot] = []
    best, failures = math.inf, 0
    for count in reversed(ladder(most, 2)):
        for seed in seeds:
            pilots.append(run(count, seed, _HOPELESS * best))
            if not pilots[-1].is_finished:
                failures += best < math.inf
                break
        else:
            best, failures = min(best, float(_seconds(pilots[-len(seeds) :]).mean())), 0
        if failures == 2:
            break
    return pilots


def fit(pilots: Sequence[Pilot]) -> tuple[tuple[Cohort, ...], Evidence] | None:
    """The curve around the best count that always finished, or None if there is no such count.

    Rounds are fitted as a + b / K + c K: more clients quiet the noise of a round, and in some
    methods they also hold each other back. A round's length is taken as it was measured.
    """
    rungs = sorted({pilot.devices for pilot in pilots})
    runs = {rung: [pilot for pilot in pilots if pilot.devices == rung] for rung in rungs}
    failed = [rung for rung in rungs if not all(pilot.is_finished for pilot in runs[rung])]
    if len(failed) == len(rungs):
        return None
    best = min(set(rungs) - set(failed), key=lambda rung: _seconds(runs[rung]).mean())
    rungs = [r for r in rungs if not any(min(r, best) <= f <= max(r, best) for f in failed)]
    counts = np.arange(rungs[0], rungs[-1] + 1.0)
    rounds = np.array([[pilot.rounds for pilot in runs[rung]] for rung in rungs], float)
    lengths = np.array([_seconds(runs[rung]) for rung in rungs]) / rounds

    def predict(mean_rounds: Floats, mean_lengths: Floats) -> tuple[Floats, Floats]:
        needed = np.maximum(_smoothed(counts, rungs, mean_rounds), 1)
        return needed, needed * between(counts, rungs, mean_lengths)

    rng = np.random.default_rng(0)
    draws = [predict(_shaken(rounds, rng), _shaken(lengths, rng))[1] for _ in range(DRAWS)]
    needed, seconds = predict(rounds.mean(axis=1), lengths.mean(axis=1))
    curve = tuple(
        Cohort(devices=int(count), rounds=number, seconds=time)
        for count, number, time in np.column_stack([counts, needed, seconds]).tolist()
    )
    return curve, weigh(pilots, [c.devices for c in curve], np.array(draws), int(seconds.argmin()))


def doubts(pilots: Sequence[Pilot], best: Cohort) -> list[str]:
    """A remark on the counts whose pilots ran out of rounds while they could still have won."""
    ended = (p for p in pilots if not p.is_finished and _seconds([p])[0] * NEAR_BEST < best.seconds)
    counts = sorted({pilot.devices for pilot in ended})
    return [
        f"with {format_some(counts)} clients a round, the app's rounds ran out before the target, "
        "and sooner than the best time; give it more rounds, with --run-config, to judge those"
    ] * bool(counts)


def _seconds(pilots: Sequence[Pilot]) -> Floats:
    return np.array([max(pilot.simulated_seconds or 0, 1e-12) for pilot in pilots])


def _smoothed(counts: Floats, rungs: Sequence[int], rounds: Floats) -> Floats:
    if len(rungs) < 4:  # too few for three terms
        return between(counts, rungs, rounds)
    powers = np.array([0.0, -1, 1])
    factors, _ = nnls(np.array(rungs)[:, None] ** powers / rounds[:, None], np.ones(len(rungs)))
    fitted: Floats = counts[:, None] ** powers @ factors
    return fitted


def _shaken(samples: Floats, rng: np.random.Generator) -> Floats:
    """Each row's mean, off by its standard error. The scatter is pooled over the rows."""
    scatter = max(math.sqrt(np.log(samples).var(axis=1, ddof=1).mean()), _MIN_SCATTER)
    errors = rng.normal(0, scatter / math.sqrt(samples.shape[1]), len(samples))
    means: Floats = samples.mean(axis=1) * np.exp(errors)
    return means
