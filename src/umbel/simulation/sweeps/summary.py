"""The mean and the spread of each setting's runs, for the terminal and for `umbel report`."""

import math
import statistics
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace

from umbel.runs.events import Round
from umbel.runs.metrics import direction, rank_metrics
from umbel.runs.target import Target, TargetProgress
from umbel.simulation.sweeps.results import SettingSummary, Spread, SweepRun, VariedValues

SEED_KEY = "seed"
"""An app may take its seed from the run config. Runs that differ in it are of one setting."""

_CONFIDENCE = 0.95


def with_figures(run: SweepRun, rounds: Sequence[Round], target: Target | None) -> SweepRun:
    """Fill in what a run's rounds say. A run whose loss ends as NaN has diverged, however else."""
    last = {
        (source, name): finite(value)
        for finished in rounds
        for source, metrics in finished.metrics.items()
        for name, value in metrics.items()
        if isinstance(value, int | float | None)
    }
    times = [r.simulated_seconds for r in rounds if r.simulated_seconds is not None]
    lost = [
        metric for metric, value in last.items() if value is None and "loss" in metric[1].lower()
    ]
    if lost and run.state == "done":
        run = replace(run, state="diverged", error=f"its {' '.join(lost[0])} is NaN or infinite")
    return replace(
        run,
        rounds=len(rounds),
        metrics={".".join(metric): last[metric] for metric in rank_metrics([last])},
        simulated_seconds=math.fsum(times) if times else None,
        reached=TargetProgress(target, rounds).reached if target else None,
    )


def finite(value: object) -> float | None:
    """A metric's value as a float, or None unless it is a finite number."""
    is_finite = isinstance(value, int | float) and abs(value) <= sys.float_info.max
    return float(value) if is_finite else None  # type: ignore[arg-type]


def setting_of(run: SweepRun) -> VariedValues:
    """What a run has in common with those that differ from it only by seed."""
    return {key: value for key, value in run.settings.items() if key != SEED_KEY}


def by_setting(runs: Iterable[SweepRun]) -> list[list[SweepRun]]:
    """Group the runs that differ only by seed, in the order of their first."""
    groups: dict[frozenset[tuple[str, object]], list[SweepRun]] = {}
    for run in runs:
        groups.setdefault(frozenset(setting_of(run).items()), []).append(run)
    return list(groups.values())


def summarise(runs: Sequence[SweepRun]) -> SettingSummary:
    """Sum up the runs of one setting."""
    done = [run for run in runs if run.state == "done"]
    last = [run.metrics or {} for run in done]
    spreads = {name: spread_of(each.get(name) for each in last) for name in ranked_names(last)}
    reached = [run.reached for run in done if run.reached]
    return SettingSummary(
        settings=setting_of(runs[0]),
        runs=len(runs),
        done=len(done),
        diverged=sum(run.state == "diverged" for run in runs),
        failed=sum(run.state == "failed" for run in runs),
        metrics={name: spread for name, spread in spreads.items() if spread},
        simulated_seconds=spread_of(run.simulated_seconds for run in done),
        rounds_to_target=spread_of(each.round for each in reached),
        seconds_to_target=spread_of(each.simulated_seconds for each in reached),
        bytes_to_target=spread_of(each.download_bytes + each.upload_bytes for each in reached),
    )


def ranked_names(reported: Iterable[Iterable[str]]) -> list[str]:
    """Metrics with names such as "server.accuracy", with the most informative first."""
    pairs = ([name.partition(".")[::2] for name in names] for names in reported)
    return [".".join(metric) for metric in rank_metrics(pairs)]


def direction_of(name: str) -> int:
    """Return 1 if higher is better for a metric such as "server.accuracy", -1 if lower, or 0."""
    return direction(name.partition(".")[::2])


def spread_of(values: Iterable[float | None]) -> Spread | None:
    """The mean and the sample standard deviation of the values that are known, if any is."""
    if not (known := [float(value) for value in values if value is not None]):
        return None
    try:
        deviation = statistics.stdev(known) if len(known) > 1 else None
    except OverflowError:
        deviation = sys.float_info.max
    return Spread(statistics.mean(known), deviation, len(known))


def are_apart(one: Spread, other: Spread) -> bool:
    """Whether two means differ by more than their spreads together, and by Welch's t-test.

    The first alone would take chance for a difference in one case of five, with two seeds each.
    """
    if one.deviation is None or other.deviation is None:
        return False
    gap = abs(one.mean - other.mean)
    if gap <= one.deviation + other.deviation:
        return False
    first, second = (
        (one.deviation / gap) ** 2 / one.count,
        (other.deviation / gap) ** 2 / other.count,
    )
    if first + second < 1e-3:  # t is over 30, which is enough for any number of seeds
        return True
    from scipy.special import stdtrit

    freedom = (first + second) ** 2 / (first**2 / (one.count - 1) + second**2 / (other.count - 1))
    return bool((first + second) ** -0.5 > stdtrit(freedom, (1 + _CONFIDENCE) / 2))
