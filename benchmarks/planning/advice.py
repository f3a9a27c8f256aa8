"""How good the advice of `umbel plan --data` is, against running every count to the end.

The pilots were designed on other problems: digits, breast_cancer, a dense synthetic set, and two
tables of raw sensor readings.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.datasets import load_diabetes, load_wine, make_friedman1
from sklearn.preprocessing import PolynomialFeatures, normalize, scale

from benchmarks.suites import Table
from umbel.cocoa.config import LOSS_NAMES, CocoaConfig
from umbel.cocoa.loop import train
from umbel.cocoa.problem import CocoaProblem
from umbel.planning.api import PILOT_ROUNDS
from umbel.planning.channels.fading import Floats
from umbel.planning.completion.equal import EqualDevices
from umbel.planning.completion.round_bound import worst_case_rounds
from umbel.planning.pilots.cocoa import CocoaPilots
from umbel.planning.planner import make_plan
from umbel.planning.results import NEAR_BEST
from umbel.planning.scenario import Scenario

COUNTS = range(1, 33)
REGULARIZATIONS = (1e-2, 1e-3, 1e-4)
GAPS = (1e-2, 1e-3, 1e-4)
BANDWIDTHS_HZ = (1e5, 1e6, 1e7)
COMPUTE_COSTS = (1e-6, 1e-5, 1e-4, 1e-3)
JUDGING_SEEDS = (100, 101, 102)  # the pilots have 0, 1 and 2
_MAX_ROUNDS = 20_000


def advice(data: Path) -> Table:
    """Judge by training time alone, because the time to distribute examples hides a bad count."""
    ratios: defaultdict[str, list[float]] = defaultdict(list)
    covered, work = [], []
    for (features, labels, losses), regularization in itertools.product(
        _sets(data), REGULARIZATIONS
    ):
        for loss in losses:
            problem = CocoaProblem(
                features, labels, CocoaConfig(loss=loss, regularization=regularization)
            )
            gaps_of = cache(partial(_gaps, problem))
            for scenario in _scenarios(problem):
                runs = np.array(
                    [
                        [
                            len(_until(gaps_of(k, seed, _MAX_ROUNDS), scenario.gap)) - 1
                            for k in COUNTS
                        ]
                        for seed in JUDGING_SEEDS
                    ]
                )
                devices = EqualDevices(scenario, COUNTS)
                truth = devices.seconds(runs.mean(axis=0))
                pilots = CocoaPilots(
                    partial(_pilot, gaps_of, scenario.gap),
                    scenario.gap,
                    COUNTS[-1],
                    PILOT_ROUNDS,
                    0,
                )
                plan = make_plan(scenario, pilots=pilots)
                bound = worst_case_rounds(replace(scenario, local_accuracy=0.01), devices.counts)
                choices = {
                    "Pilots": plan.best.devices - 1,
                    "The paper's formula": int(devices.seconds(bound).argmin()),
                    "Always one device": 0,
                }
                for name, index in choices.items():
                    ratios[name].append(truth[index] / truth.min())
                assert plan.evidence
                low, high = plan.evidence.seconds_range
                covered.append(low <= truth[plan.best.devices - 1] <= high)
                work.append(sum(pilot.rounds for pilot in plan.evidence.pilots))
    yield [
        f"{len(covered):,} scenarios",
        "Within 5% of the best",
        "Extra time, 90th percentile",
        "Worst",
    ]
    for name, values in ratios.items():
        extra = np.array(values) - 1
        yield [
            name,
            f"{np.mean(extra <= NEAR_BEST - 1):.1%}",
            f"{np.quantile(extra, 0.9):,.0%}",
            f"{extra.max():,.0%}",
        ]
    yield ["The pilots' 90% range holds the true time", f"{np.mean(covered):.1%}", "", ""]
    yield ["Rounds of all a plan's pilots, median", f"{np.median(work):.0f}", "", ""]


def _sets(data: Path) -> Iterator[tuple[Any, Floats, Sequence[str]]]:
    images, kinds = np.load(data / "images.npy")[:2000], np.load(data / "labels.npy")[:2000]
    pooled = images.reshape(-1, 14, 2, 14, 2).mean(axis=(2, 4)).reshape(len(images), -1)
    yield normalize(pooled), np.where(kinds < 5, 1.0, -1.0), LOSS_NAMES
    wines, growers = load_wine(return_X_y=True)
    yield normalize(scale(wines)), np.where(growers == 1, 1.0, -1.0), LOSS_NAMES
    patients, progress = load_diabetes(return_X_y=True)
    yield scale(patients), scale(progress), ["ridge"]
    yield load_diabetes(scaled=False).data / 10, scale(progress), ["ridge"]  # badly conditioned
    inputs, outputs = make_friedman1(1500, noise=1, random_state=0)
    yield normalize(PolynomialFeatures().fit_transform(scale(inputs))), scale(outputs), ["ridge"]
    rng = np.random.default_rng(0)  # texts of 30 words, by Zipf's law
    words = np.minimum(rng.zipf(1.3, (3000, 30)), 2000) - 1
    rows = np.repeat(np.arange(3000), 30)
    texts = normalize(sparse.csr_array((np.ones(words.size), (rows, words.ravel()))).log1p())
    scores = texts @ rng.standard_normal(2000) + rng.normal(0, 0.3, 3000)
    yield texts, np.where(scores > np.median(scores), 1.0, -1.0), LOSS_NAMES


def _scenarios(problem: CocoaProblem) -> Iterator[Scenario]:
    for gap, bandwidth, cost in itertools.product(GAPS, BANDWIDTHS_HZ, COMPUTE_COSTS):
        yield Scenario(
            examples=problem.size,
            example_bits=0,
            update_bits=64 * problem.width,
            model_bits=64 * problem.width,
            bandwidth_hz=bandwidth,
            regularization=problem.config.regularization,
            gamma=1,
            local_accuracy=1,
            gap=gap,
            compute_cost_seconds=cost,
            max_devices=COUNTS[-1],
        )


def _gaps(problem: CocoaProblem, devices: int, seed: int, max_rounds: int) -> Floats:
    return np.array([s.gap for s in train(problem, devices, seed, GAPS[-1], max_rounds, 1)])


def _until(gaps: Floats, gap: float) -> Floats:
    return gaps[: int(np.argmax(gaps <= gap)) + 1] if gaps.min() <= gap else gaps


def _pilot(gaps_of: Any, gap: float, devices: int, seed: int, max_rounds: int) -> list[float]:
    return list(_until(gaps_of(devices, seed, max_rounds), gap))
