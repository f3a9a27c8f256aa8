import math
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file, load_digits
from sklearn.preprocessing import normalize

import umbel
from tests.apps import fleet_file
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
    runs = {k: umbel.train_cocoa(digits, k, seed=9, **settings).wireless for k in range(1, 17)}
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
    assert plan.best.rounds < 10


def test_only_counts_that_could_win_get_long_pilots():
    def run(devices, seed, max_rounds):
        gaps = [math.exp(-number / devices**2) for number in range(max_rounds + 1)]
        return gaps[: 10 * devices**2 + 1]

    scenario = umbel.Scenario(gap=math.exp(-10), example_bits=0)
    plan = make_plan(scenario, pilots=CocoaPilots(run, scenario.gap, 100, 50, 0))
    assert (plan.best.devices, plan.best.rounds) == (1, 10)
    assert {pilot.rounds for pilot in plan.evidence.pilots if pilot.devices > 8} == {10}


def test_pilots_that_are_not_informative_are_run_for_longer():
    def run(devices, seed, max_rounds):
        stalled = round(150 * devices**0.5)
        return ([0.5] + [9.0] * stalled + [0.01, 1e-5])[: max_rounds + 1]

    scenario = umbel.Scenario(gap=1e-4, example_bits=0, max_devices=8)
    plan = make_plan(scenario, pilots=CocoaPilots(run, scenario.gap, 8, 50, 0))
    assert plan.best.rounds == pytest.approx(150 * plan.best.devices**0.5, rel=0.02)
    assert plan.curve[0].rounds == 152
    assert "rough guess" not in " ".join(plan.remarks)
    hasty = make_plan(scenario, pilots=CocoaPilots(run, scenario.gap, 8, 4, 0))
    assert "a rough guess; raise --pilot-rounds" in hasty.remarks[-1]


def test_forecast_lies_between_a_geometric_fall_and_a_power_law():
    gaps = 0.5 ** np.arange(11)
    assert forecast(gaps, 0.5**10) == 10
    assert 20 < forecast(gaps, 0.5**20) < 40
    assert 1000 < forecast(np.ones(11), 0.01) < math.inf
