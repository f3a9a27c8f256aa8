import math
import tomllib
from pathlib import Path

import pytest

import umbel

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


@pytest.mark.parametrize("channel", CHANNELS)
@pytest.mark.parametrize("snr", [-30, 60])
@pytest.mark.parametrize("examples", [1, 1e10])
def test_results_stay_finite(channel, snr, examples):
    plan = umbel.plan(channel=channel, snr=snr, examples=examples, max_devices=20)
    assert all(0 < figure < math.inf for timing in plan.curve for figure in figures(timing))
    assert plan.best.seconds * 0.999 < plan.p95_seconds < math.inf
