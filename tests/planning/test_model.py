import math
import tomllib
from pathlib import Path

import numpy as np
import pytest
from scipy.integrate import quad

import umbel
from umbel.planning.channels.fading import Leg, Transfer, capacity
from umbel.planning.channels.retransmit import Retransmit
from umbel.planning.percentile import percentile

CASES = tomllib.loads(Path(__file__).with_name("cases.toml").read_text())["case"]
CHANNELS = ("jensen", "retransmit", "blocks")


def figures(timing):
    each_round = (timing.compute_seconds, timing.upload_seconds, timing.multicast_seconds)
    whole = [timing.devices, timing.rounds, timing.seconds, timing.distribute_seconds]
    return whole + [seconds / timing.rounds for seconds in each_round]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_eqs_5_to_19_give_the_reference_figures(case):
    plan = umbel.plan(channel="jensen", **case["settings"])
    assert figures(plan.best) == pytest.approx(case["best"], rel=1e-9)
    assert figures(plan.curve[case["point"][0] - 1]) == pytest.approx(case["point"], rel=1e-9)


@pytest.mark.parametrize(
    ("channel", "devices", "seconds"),
    [
        ("jensen", [4, 7, 12, 18], [1569, 562, 309, 214]),
        ("retransmit", [4, 7, 11, 15], [1629, 585, 329, 230]),
        ("blocks", [6, 12, 18, 22], [1477, 512, 286, 202]),
    ],
)
def test_channels_give_the_known_best_counts(channel, devices, seconds):
    plans = umbel.sweep_plan("snr", [0, 10, 20, 30], channel=channel, max_devices=30).plans
    assert [plan.best.devices for plan in plans] == devices
    assert [plan.best.seconds for plan in plans] == pytest.approx(seconds, abs=0.6)


@pytest.mark.parametrize("snr", [1e-7, 1 / 710, 1 / 501, 1 / 499, 1, 1e6])
def test_capacity_is_the_mean_rate_even_where_its_factors_overflow(snr):
    def integrand(log_fade):
        fade = math.exp(log_fade)
        return math.log1p(snr * fade) * fade * math.exp(-fade)

    mean, _ = quad(integrand, -40, 5, epsabs=0, limit=200)
    assert capacity(snr) == pytest.approx(mean / math.log(2), rel=1e-8)


@pytest.mark.parametrize("channel", CHANNELS)
@pytest.mark.parametrize("snr", [-30, 60])
@pytest.mark.parametrize("examples", [1, 1e10])
def test_results_stay_finite(channel, snr, examples):
    plan = umbel.plan(channel=channel, snr=snr, examples=examples, max_devices=20)
    assert all(0 < figure < math.inf for timing in plan.curve for figure in figures(timing))
    assert plan.best.seconds * 0.999 < plan.p95_seconds < math.inf


@pytest.mark.parametrize("channel", CHANNELS)
def test_percentile_holds_over_a_trillion_rounds(channel):
    plan = umbel.plan(channel=channel, regularization=1e-11, max_devices=8)
    assert plan.best.rounds > 1e12
    assert 1 <= plan.p95_seconds / plan.best.seconds < (20 if channel == "jensen" else 1.0001)


@pytest.mark.parametrize("snr", [1e-3, 10, 1e6])
@pytest.mark.parametrize("devices", [1, 7, 3000])
def test_retransmit_finds_the_best_of_all_rates(snr, devices):
    rates = np.log2(1 + snr * np.geomspace(1e-7, 1.5, 4000))
    failures = 1 - np.exp(-(2**rates - 1) / snr)
    attempts = (1 - (1 - failures[:, None] ** np.arange(150)) ** devices).sum(axis=1)
    mean = Retransmit().transfer(Leg(1, snr, devices)).mean
    assert mean == pytest.approx((attempts / rates).min(), rel=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"channel": "retransmit"},
        {"channel": "retransmit", "snr": -10, "regularization": 5, "gap": 0.5},
        {"channel": "blocks"},
        {"channel": "blocks", "coherence": "0.1ms", "snr_up": 0},
    ],
)
def test_monte_carlo_agrees_with_the_formulas(settings):
    plan = umbel.plan(example_size=0, max_devices=12, check=True, **settings)
    check = plan.monte_carlo
    assert check.seconds == pytest.approx(plan.best.seconds, rel=2e-3)
    margin = plan.p95_seconds - plan.best.seconds
    assert check.p95_seconds - check.seconds == pytest.approx(margin, rel=0.15)


def test_jensens_percentile_is_that_of_the_true_times():
    plan = umbel.plan(channel="jensen", regularization=0.1)
    best, rng = plan.best, np.random.default_rng(0)
    fades = rng.exponential(10 / best.devices, (2, 20_000, best.rounds))
    up, down = (0.01 / np.log2(1 + fades)).sum(axis=2)
    runs = best.distribute_seconds + best.compute_seconds + best.devices * up + down
    assert np.mean(runs <= plan.p95_seconds) == pytest.approx(0.95, abs=0.005)


def test_percentile_of_a_single_round_is_one_of_its_times():
    transfer = Transfer.of([1, 2, 3], [0.9, 0.07, 0.03])
    assert percentile([transfer], 1) == pytest.approx(2, rel=1e-3)


def test_deadline_gets_the_fewest_devices_on_average_and_in_95_percent_of_runs():
    at_five = umbel.plan().curve[4].seconds
    deadline = umbel.plan(deadline=at_five + 0.1).deadline
    assert (deadline.devices, deadline.p95_devices) == (5, 6)
    assert umbel.plan(deadline="1min").deadline.devices is None


def test_best_count_beyond_100_is_found_unless_a_limit_is_given():
    plan, wide = umbel.plan(compute_cost=0.01), umbel.plan(compute_cost=0.01, max_devices=5000)
    assert 100 < plan.best.devices == wide.best.devices < plan.scenario.max_devices
    assert plan.remarks == ()
    assert umbel.plan(compute_cost=0.01, max_devices=100).best.devices == 100


def test_best_count_at_the_limit_is_remarked_on():
    assert "raise --max-devices" in umbel.plan(max_devices=3).remarks[0]
    assert umbel.plan(examples=3, max_devices=3, compute_cost=1).remarks == ()
