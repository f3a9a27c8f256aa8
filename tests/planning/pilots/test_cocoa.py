import math
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file, load_digits
from sklearn.preprocessing import normalize

import umbel
from tests.apps import fleet_file
from umbel.planning import findings
from umbel.planning.pilots.cocoa import CocoaPilots, forecast
from umbel.planning.planner import make_plan


@pytest.fixture
def digits():
    images, labels = load_digits(return_X_y=True)
    dump_svmlight_file(normalize(images), labels % 2, "digits.svm")
    return Path("digits.svm")


def test_advice_is_near_the_best_of_real_runs(digits):
    settings = {"gap": 1e-3, "compute_cost": "1ms", "bandwidth": "200kHz", "example_size": 0}
    plan = umbel.plan(data=digits, max_devices=16, **settings)
    settings |= {"seed": 99, "holdout": False}
    runs = {k: umbel.train_cocoa(digits, k, **settings).wireless for k in range(1, 17)}
    assert plan.best.devices > 1
    assert runs[plan.best.devices].seconds < 1.2 * min(run.seconds for run in runs.values())
    assert plan.best.seconds == pytest.approx(runs[plan.best.devices].seconds, rel=0.3)
    low, high = plan.evidence.seconds_range
    assert low < plan.best.seconds < high
    assert plan.evidence.pilots[0].devices == 1


def test_one_device_is_best_where_computing_is_cheap(digits):
    plan = umbel.plan(data=digits, compute_cost=1e-9, max_devices=8)
    assert (plan.best.devices, plan.evidence.devices_range) == (1, (1, 1))


def test_pilots_serve_a_fleet_too(digits):
    fleet = fleet_file('[[device]]\nname = "d"\ncount = 4\ncompute = "1ms"\nsnr = 20')
    plan = umbel.plan(data=digits, fleet=fleet, gap=0.01)
    assert sum(share.examples for share in plan.shares) == 1797
    assert plan.best.rounds < 20
    assert plan.command is None


def planned(rounds_of, max_rounds=10_000, **settings):
    """Plan with made-up pilots, whose gap falls evenly for `rounds_of(devices, seed)` rounds."""

    def run(devices, seed, limit):
        return np.geomspace(1, 0.99e-4, rounds_of(devices, seed) + 1)[: limit + 1]

    scenario = umbel.Scenario(gap=1e-4, example_bits=0, max_devices=32, **settings)
    return make_plan(scenario, pilots=CocoaPilots(run, scenario.gap, 32, max_rounds, 0))


def test_counts_that_are_clearly_beaten_are_cut_short():
    plan = planned(lambda devices, seed: 10 * devices**2)
    assert (plan.best.devices, plan.best.rounds) == (1, 10)
    assert max(pilot.rounds for pilot in plan.evidence.pilots) < 100  # 32 devices need 10,240


def test_count_that_was_lucky_once_is_not_advised():
    def rounds_of(devices, seed):
        return 60 if (devices, seed) == (16, 0) else 100 if devices == 1 else 100 * devices

    plan = planned(rounds_of, compute_cost_seconds=1e-6)
    assert (plan.best.devices, plan.trial.rounds) == (1, 100)


def test_trial_is_a_typical_partition_and_the_range_holds_the_others():
    rounds = [40, 100, 90, 110, 100, 95, 105, 100, 100]
    plan = planned(lambda devices, seed: rounds[seed % 9] * devices**2)
    assert plan.trial.seconds == pytest.approx(plan.best.seconds, rel=0.1)
    assert plan.trial.rounds == rounds[plan.trial.seed]
    low, high = np.array(plan.evidence.seconds_range) / plan.best.seconds * plan.best.rounds
    assert low < 90 < 110 < high


def test_leading_count_gets_the_longest_pilot_or_the_plan_says_that_it_extrapolated():
    checked, hasty = (planned(lambda k, seed: 150 * k**2, budget) for budget in (160, 40))
    assert (checked.trial.rounds, checked.remarks) == (150, ())
    assert "extrapolated" not in findings.headline(checked)
    assert hasty.trial is None
    assert max(pilot.rounds for pilot in hasty.evidence.pilots) == 40
    for text in (findings.headline(hasty), findings.findings(hasty)[-1], hasty.remarks[-1]):
        assert "only extrapolated" in text


def test_forecast_lies_between_a_geometric_fall_and_a_power_law():
    gaps = 0.5 ** np.arange(11)
    assert forecast(gaps, 0.5**10) == 10
    assert 20 < forecast(gaps, 0.5**20) < 40
    assert 1000 < forecast(np.ones(11), 0.01) < math.inf
