from pathlib import Path

import pytest

from tests.splitting.cases import FEW_STEPS
from tests.splitting.models.tflite_models import residual
from umbel.splitting.search.api import cost_split, plan_split


def worst_bytes(plan):
    return max(node.rx_bytes + node.tx_bytes for node in plan.nodes)


@pytest.mark.parametrize(
    ("sizes", "nodes"), [([784, 128, 64, 10], 16), ([64, 32, 10], 4), ([6, 5, 3], 3)]
)
def test_int8_loses_in_bytes_to_no_layout_that_is_as_balanced(sizes, nodes):
    settings = {"nodes": nodes, "precision": "int8", "steps": FEW_STEPS}
    best = plan_split(sizes, **settings)
    for layout in ("horizontal", "vertical", "columns", "tiling"):
        assert worst_bytes(best) <= worst_bytes(plan_split(sizes, layout=layout, **settings))
    assert best.lower_bound <= best.cost == max(node.rx + node.tx for node in best.nodes)


def test_int8_says_when_the_balance_costs_the_bytes():
    settings = {"nodes": 8, "precision": "int8", "steps": FEW_STEPS}
    balanced, free = (plan_split([16, 64, 64, 4], imbalance=i, **settings) for i in (None, "inf"))
    assert f"from {worst_bytes(balanced)} to" in balanced.remarks[0]
    assert worst_bytes(free) < worst_bytes(balanced) / 2
    assert not any("balance" in remark for remark in free.remarks)


def fleet(speed, rate):
    Path("fleet.toml").write_text(
        f'[[device]]\nname = "mote"\ncount = 3\nspeed = {speed}\nuplink = "{rate}"\n'
        f'downlink = "{rate}"\ntraits = {{ cpu_mw = 10, tx_mw = 100, rx_mw = 50 }}'
    )
    return "fleet.toml"


def test_time_and_energy_follow_from_the_fleet_and_stay_with_the_plan():
    plan_split([10, 5], fleet=fleet(1e-7, "8kbit/s"), nodes=1).save("plan.json")
    plan = cost_split("plan.json")
    # 50 products at 100 a second; two packets of 28 bytes in and one out, at 1,000 bytes a second.
    assert plan.seconds == pytest.approx(0.5 + 0.056 + 0.028)
    assert plan.joules == pytest.approx(0.5 * 0.01 + 0.056 * 0.05 + 0.028 * 0.1)
    assert plan_split([10, 5], nodes=1).seconds is None


@pytest.mark.parametrize("model", [residual, lambda: [30, 30, 6]], ids=["graph", "dense"])
def test_each_objective_wins_at_its_own_figure(model):
    settings = {"fleet": fleet(1e-6, "1Mbit/s"), "imbalance": "inf", "steps": 400}
    time, energy = (plan_split(model(), objective=each, **settings) for each in ("time", "energy"))
    assert time.seconds < 0.6 * energy.seconds
    assert energy.joules < time.joules
