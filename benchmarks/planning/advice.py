"""How good the advice of `umbel plan --data` is, against running every count to the end."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from benchmarks.planning.problems import development_problems, unseen_problems
from benchmarks.suites import Table
from umbel.arrays import Floats
from umbel.cocoa.config import MAX_ROUNDS
from umbel.cocoa.loop import train
from umbel.cocoa.problem import CocoaProblem
from umbel.planning.completion.equal import EqualDevices
from umbel.planning.completion.round_bound import worst_case_rounds
from umbel.planning.pilots.cocoa import CocoaPilots, affordable_rounds
from umbel.planning.planner import make_plan
from umbel.planning.results import NEAR_BEST, Plan
from umbel.planning.scenario import Scenario

COUNTS = range(1, 33)
GAPS = (1e-2, 1e-3, 1e-4)
BANDWIDTHS_HZ = (1e5, 1e6, 1e7)
COMPUTE_COSTS = (1e-6, 1e-5, 1e-4, 1e-3)
JUDGING_SEEDS = range(100, 118)  # the pilots have 0 to 24
FEW = 3  # a second, noisier judgement rests on only this many of those partitions
_SLOW_ROUNDS = 100  # a problem that takes one device more is judged on FEW + 1, to save hours

_GapsOf = Callable[[int, int], Floats]
"""Takes devices and a seed, and returns the gap after each round of a whole training."""


def advice(data: Path) -> Table:
    """Judge by training time alone, because the time to distribute examples hides a bad count."""
    yield ["Problems", "Figure", "Value"]
    yield from summarize("Unseen", unseen_problems(data))
    yield from summarize("Development", development_problems(data))


def summarize(name: str, problems: Iterable[CocoaProblem]) -> Table:
    """Yield the figures of these problems, each in every scenario."""
    ratios: defaultdict[str, list[float]] = defaultdict(list)
    shares: defaultdict[str, list[float]] = defaultdict(list)
    work = []
    for problem in problems:
        gaps_of = cache(partial(_gaps, problem))
        for scenario in _scenarios(problem):
            plan, seconds = _plan_and_runs(problem, scenario, gaps_of)
            for adviser, ratio in _ratios_to_best(plan, seconds).items():
                ratios[adviser].append(ratio)
            for promise, share in _promises_kept(plan, seconds).items():
                shares[promise].append(share)
            assert plan.evidence
            work.append(sum(pilot.rounds for pilot in plan.evidence.pilots))
    yield [name, "Scenarios", f"{len(work):,}"]
    for adviser, values in ratios.items():
        extra = np.array(values) - 1
        figures = np.mean(extra <= NEAR_BEST - 1), np.quantile(extra, 0.9), extra.max()
        text = "{:.1%} within 5%; extra time {:,.0%} at the 90th percentile, {:,.0%} at worst"
        yield [name, adviser, text.format(*figures)]
    for promise, values in shares.items():
        yield [name, promise, f"{np.mean(values):.1%}"]
    yield [name, "Rounds of all a plan's pilots, median", f"{np.median(work):,.0f}"]


def _plan_and_runs(
    problem: CocoaProblem, scenario: Scenario, gaps_of: _GapsOf
) -> tuple[Plan, Floats]:
    """Return a plan, and for partitions that its pilots did not see, the time at each count."""

    def run(devices: int, seed: int, max_rounds: int) -> list[float]:
        return list(gaps_of(devices, seed)[: min(rounds(devices, seed), max_rounds) + 1])

    def rounds(devices: int, seed: int) -> int:
        return int(np.argmax(gaps_of(devices, seed) <= scenario.gap))

    pilots = CocoaPilots(run, scenario.gap, COUNTS[-1], affordable_rounds(problem), 0)
    is_slow = len(gaps_of(1, 0)) > _SLOW_ROUNDS
    seeds = JUDGING_SEEDS[: FEW + 1] if is_slow else JUDGING_SEEDS
    runs = np.array([[rounds(count, seed) for count in COUNTS] for seed in seeds])
    return make_plan(scenario, pilots=pilots), EqualDevices(scenario, COUNTS).seconds(runs)


def _ratios_to_best(plan: Plan, seconds: Floats) -> dict[str, float]:
    devices = EqualDevices(plan.scenario, COUNTS)
    bound = worst_case_rounds(replace(plan.scenario, local_accuracy=0.01), devices.counts)
    of_all, of_few = (mean / mean.min() for mean in (seconds.mean(0), seconds[:FEW].mean(0)))
    return {
        "Pilots": of_all[plan.best.devices - 1],
        "The paper's formula": of_all[devices.seconds(bound).argmin()],
        "Always one device": of_all[0],
        f"Pilots, judged on {FEW} partitions": of_few[plan.best.devices - 1],
        f"A full sweep of the others, judged on {FEW}": of_few[seconds[FEW:].mean(0).argmin()],
    }


def _promises_kept(plan: Plan, seconds: Floats) -> dict[str, float]:
    assert plan.evidence
    runs, (low, high) = seconds[:, plan.best.devices - 1], plan.evidence.seconds_range
    trial = plan.trial.seconds if plan.trial else math.inf
    return {
        "The 90% range holds a run": np.mean((low <= runs) & (runs <= high)),
        f"The 90% range holds the mean of {FEW}": low <= runs[:FEW].mean() <= high,
        "A run is within 25% of the advice": np.mean(abs(runs / plan.best.seconds - 1) <= 0.25),
        "The advised command was run, and is within 25%": abs(trial / plan.best.seconds - 1)
        <= 0.25,
    }


def _scenarios(problem: CocoaProblem) -> Iterator[Scenario]:
    for gap, bandwidth, cost in itertools.product(GAPS, BANDWIDTHS_HZ, COMPUTE_COSTS):
        yield Scenario(
            examples=problem.size,
            example_bits=0,
            update_bits=64 * problem.width * problem.outputs,
            model_bits=64 * problem.width * problem.outputs,
            bandwidth_hz=bandwidth,
            regularization=problem.config.regularization,
            gamma=1,
            local_accuracy=1,
            gap=gap,
            compute_cost_seconds=cost,
            max_devices=COUNTS[-1],
        )


def _gaps(problem: CocoaProblem, devices: int, seed: int) -> Floats:
    gaps = np.array([state.gap for state in train(problem, devices, seed, GAPS[-1], MAX_ROUNDS, 1)])
    if gaps[-1] > GAPS[-1]:
        raise AssertionError(f"CoCoA on {devices} devices did not converge")
    return gaps
