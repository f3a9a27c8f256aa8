"""Finds how many clients per round take a Flower app to its target soonest, from pilots."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy.optimize import nnls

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
_MIN_SCATTER = 0.05


def run_pilots(run: RunPilot, max_count: int, seeds: Sequence[int]) -> list[Pilot]:
    """Run pilots from `max_count` down, halving the count each time.

    Once some count has reached the target, stop after two in a row that have not.
    """
    pilots: list[Pilot] = []
    best, failures = math.inf, 0
    for count in reversed(geometric_counts(max_count, 2)):
        for seed in seeds:
            pilots.append(run(count, seed, _GIVE_UP_RATIO * best))
            if not pilots[-1].is_finished:
                if best < math.inf:
                    failures += 1
                break
        else:
            best, failures = min(best, float(_seconds(pilots[-len(seeds) :]).mean())), 0
        if failures == 2:
            break
    return pilots


def fit_curve(pilots: Sequence[Pilot]) -> tuple[tuple[Cohort, ...], Evidence] | None:
    """Fit the curve around the best count whose pilots all finished. Return None if none did.

    Rounds are fitted as a + b / K + c K: more clients reduce the noise of a round, and in some
    methods they also hold each other back. A round's length is taken as it was measured.
    """
    tried = sorted({pilot.devices for pilot in pilots})
    runs = {count: [pilot for pilot in pilots if pilot.devices == count] for count in tried}
    failed = [count for count in tried if not all(pilot.is_finished for pilot in runs[count])]
    if len(failed) == len(tried):
        return None
    best = min(set(tried) - set(failed), key=lambda count: _seconds(runs[count]).mean())
    # Keep the counts that no failed count separates from the best.
    tried = [k for k in tried if not any(min(k, best) <= f <= max(k, best) for f in failed)]
    counts = np.arange(tried[0], tried[-1] + 1.0)
    rounds = np.array([[pilot.rounds for pilot in runs[count]] for count in tried], float)
    lengths = np.array([_seconds(runs[count]) for count in tried]) / rounds

    def predict(mean_rounds: Floats, mean_lengths: Floats) -> tuple[Floats, Floats]:
        needed = np.maximum(_fit_rounds(counts, tried, mean_rounds), 1)
        return needed, needed * interpolate(counts, tried, mean_lengths)

    rng = np.random.default_rng(0)
    draws = [
        predict(_perturbed_means(rounds, rng), _perturbed_means(lengths, rng))[1]
        for _ in range(PLAUSIBLE_CURVES)
    ]
    needed, seconds = predict(rounds.mean(axis=1), lengths.mean(axis=1))
    curve = tuple(
        Cohort(devices=int(count), rounds=number, seconds=time)
        for count, number, time in np.column_stack([counts, needed, seconds]).tolist()
    )
    return curve, summarize_evidence(
        pilots, [c.devices for c in curve], np.array(draws), int(seconds.argmin())
    )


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


def _fit_rounds(counts: Floats, tried: Sequence[int], rounds: Floats) -> Floats:
    if len(tried) < 4:  # too few for three terms
        return interpolate(counts, tried, rounds)
    powers = np.array([0.0, -1, 1])
    factors, _ = nnls(np.array(tried)[:, None] ** powers / rounds[:, None], np.ones(len(tried)))
    fitted: Floats = counts[:, None] ** powers @ factors
    return fitted


def _perturbed_means(samples: Floats, rng: np.random.Generator) -> Floats:
    """Return each row's mean with a random error of one standard error, pooled over the rows."""
    scatter = max(math.sqrt(np.log(samples).var(axis=1, ddof=1).mean()), _MIN_SCATTER)
    errors = rng.normal(0, scatter / math.sqrt(samples.shape[1]), len(samples))
    means: Floats = samples.mean(axis=1) * np.exp(errors)
    return means
