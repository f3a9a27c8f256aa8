"""How good the advice of `umbel plan --app` is, against runs with seeds that no pilot has had."""

import itertools
import math
import statistics
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import umbel
from benchmarks.suites import Table
from umbel.planning.pilots.app import fit_curve, run_pilots
from umbel.planning.pilots.evidence import geometric_counts
from umbel.runs.target import TargetProgress, read_target
from umbel.simulation.api import run_settings
from umbel.simulation.options import SimulationOptions
from umbel.simulation.settings import SimulationSettings, resolve_settings
from umbel.simulation.sweeps.launcher import EngineServer, SweepLauncher

CLIENTS = 40
RUN_CONFIG = "rounds=100 fraction-evaluate=0"
TARGETS = ("accuracy>=0.8", "accuracy>=0.87", "accuracy>=0.91")
FLEETS = {
    "a slow link": 'server_downlink = "200kbit/s"\n[[device]]\ncompute = "10ms"\n',
    "stragglers": '[[device]]\ncompute = "10ms"\ncompute_spread = 1.0\ndropout = "5%"\n',
}
FIRST_SEEDS = (0, 1, 2)  # of the plans for one fleet and target
JUDGING_SEEDS = range(100, 116)

RoundsOf = Callable[[int, int], tuple[umbel.Round, ...]]
"""Takes the clients a round and a seed, and returns the rounds up to the last of TARGETS."""


class _Quiet(umbel.Observer):
    def printed(self, text: str) -> None:
        """Hundreds of runs would print the same."""


def app_advice(_data: Path) -> Table:
    """Plan for the numpy template on each fleet and for each target, and judge each plan."""
    ratios, errors, in_range = [], [], []
    for rounds_of, target in ((each, target) for each in simulators() for target in TARGETS):
        pilot = partial(replayed_pilot, rounds_of, target)
        mean_seconds = partial(judged_seconds, rounds_of, target)
        plans = [fit_curve(run_pilots(pilot, CLIENTS, range(s, s + 3))) for s in FIRST_SEEDS]
        least = min(map(mean_seconds, geometric_counts(CLIENTS, 1.5)[1:]))
        for best, _, evidence in filter(None, plans):
            seconds, (low, high) = mean_seconds(best.devices), evidence.seconds_range
            ratios.append(max(1, seconds / least))
            errors.append(abs(best.seconds / seconds - 1))
            in_range.append(low <= seconds <= high)
    yield ["`umbel plan --app`", "Value"]
    yield ["Plans", str(len(ratios))]
    for limit in (0.1, 0.25):
        share = statistics.mean(ratio <= 1 + limit for ratio in ratios)
        yield [f"Within {limit:.0%} of the best time", f"{share:.0%}"]
    yield ["Extra time, median", f"{statistics.median(ratios) - 1:.0%}"]
    yield ["Extra time, worst", f"{max(ratios) - 1:.0%}"]
    yield ["Error of the advised time, median", f"{statistics.median(errors):.0%}"]
    yield ["The plan's 90% range holds the mean time", f"{statistics.mean(in_range):.0%}"]


def simulators() -> Iterator[RoundsOf]:
    """For each fleet, yield the function that simulates the app, once for each of its arguments."""
    with tempfile.TemporaryDirectory() as name:
        app, fleet = umbel.new(Path(name, "app"), "numpy"), Path(name, "fleet.toml")
        for text in FLEETS.values():
            fleet.write_text(f'{text}name = "device"\ncount = {CLIENTS}\n', "utf-8")
            options = SimulationOptions(
                app, fleet=fleet, run_config=RUN_CONFIG, target=TARGETS[-1], checkpoints=False
            )
            with EngineServer(settings := resolve_settings(options)) as server:
                server.open()
                yield cache(partial(_simulate, settings, server))


def _simulate(
    settings: SimulationSettings, server: EngineServer, count: int, seed: int
) -> tuple[umbel.Round, ...]:
    with tempfile.TemporaryDirectory() as out:
        options = replace(settings.options, clients_per_round=count, seed=seed, out=out)
        launcher = SweepLauncher(server, {})
        return run_settings(replace(settings, options=options), _Quiet(), launcher)[1]


def replayed_pilot(
    rounds_of: RoundsOf, target: str, count: int, seed: int, max_seconds: float
) -> umbel.Pilot:
    """The pilot that the planner would have run, read from a run that may have gone further."""
    progress, rounds = TargetProgress(read_target(target)), rounds_of(count, seed)
    times = itertools.accumulate(finished.simulated_seconds or 0 for finished in rounds)
    for finished, seconds in zip(rounds, times, strict=True):
        progress.add(finished)
        if progress.reached or seconds > max_seconds:
            break
    return umbel.Pilot(
        devices=count,
        seed=seed,
        rounds=finished.round,
        is_finished=bool(progress.reached),
        simulated_seconds=seconds,
    )


def judged_seconds(rounds_of: RoundsOf, target: str, count: int) -> float:
    """The mean time to the target over the judging seeds, or infinity if a run falls short."""
    seconds = []
    for seed in JUDGING_SEEDS:
        if not (run := replayed_pilot(rounds_of, target, count, seed, math.inf)).is_finished:
            return math.inf
        seconds.append(run.simulated_seconds or 0)
    return statistics.mean(seconds)
