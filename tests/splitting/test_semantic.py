from pathlib import Path

import numpy as np
import pytest

from tests.splitting.cases import random_plan
from umbel.errors import InputError
from umbel.splitting.plan.summary import summarise
from umbel.splitting.runtime.api import run_split
from umbel.splitting.semantic.api import semantic_split
from umbel.splitting.semantic.pruning import prune

INPUTS = np.random.default_rng(0).normal(size=(200, 12))


def test_on_digits_8_values_come_within_a_point_and_the_motes_agree(digits):
    model, train, test = digits
    result = semantic_split(model, train, test=test, sensors="2x2", method="distil", values=8)
    (point,) = result.points
    assert (result.whole.values_sent, result.whole.accuracy) == (64, model.score(*test))
    assert point.accuracy >= result.whole.accuracy - 0.01
    run = run_split(point.plan, test, radio="memory")
    assert [mote.tx / run.passes for mote in run.motes[:4]] == [2, 2, 2, 2]
    assert run.accuracy == point.accuracy


def test_low_rank_gains_with_each_value_and_ends_exact(digits):
    model, train, test = digits
    result = semantic_split(
        model, train, test=test, sensors="2x2", method="low-rank", values=[4, 8, 24, 64]
    )
    few, more, many, full = result.points
    assert [point.values_sent for point in result.points] == [4, 8, 24, 64]
    assert few.accuracy < more.accuracy < many.accuracy > result.whole.accuracy - 0.02
    assert full.deviation < 1e-5


def test_a_linear_network_collapses_to_one_value_a_sensor():
    model = summarise(
        random_plan([12, 6, 5, 1], 1, activations=["identity", "identity", "sigmoid"])
    )
    (point,) = semantic_split(model, INPUTS, sensors=3, method="collapse").points
    assert (point.values_sent, point.weights, point.accuracy) == (3, 12, None)
    assert point.deviation < 1e-6


def test_pruning_removes_the_smallest_weights_and_dead_ends_change_nothing():
    network = random_plan([12, 9, 7, 3], 1).network
    pruned = prune(network, 0.8)
    for layer in network.layers:
        layer.weights[
            np.abs(layer.weights)
            <= np.sort(np.abs(layer.weights), None)[round(0.8 * layer.weights.size) - 1]
        ] = 0
    np.testing.assert_allclose(pruned(INPUTS), network(INPUTS), atol=1e-6)
    assert sum(map(np.sum, pruned.masks)) < sum(map(np.sum, network.masks))


def test_a_regression_is_distilled_in_its_own_units():
    plan = random_plan([12, 6, 2], 1, activations=["tanh", "identity"])
    plan.network.layers[0].weights[:] /= 1000
    plan.network.layers[1].weights[:] *= 500
    inputs, sensors = 1000 * INPUTS + 300, {"left": "0-2,9-11", "right": range(3, 9)}
    result = semantic_split(summarise(plan), inputs, sensors=sensors, values=8, steps=1500)
    assert [p.method for p in result.points] == ["prune"] * 3 + ["low-rank", "distil"]
    assert result.points[-1].deviation < 0.2 * plan.network(inputs).std(axis=0).mean()
    assert [node.name for node in result.points[-1].plan.nodes] == ["left", "right", "merger"]


@pytest.mark.parametrize(
    ("text", "accuracy"),
    [
        ("a,b,kind\n1,0,cat\n0,1,dog\n0,2,cat\n3,0,cat\n", 0.75),
        ("0 1:1\n1 1:-1\n", 1),
        ("a;b\r\n1,5;0\r\n0;1\r\n", None),
    ],
)
def test_examples_come_from_tables_with_or_without_labels_and_from_libsvm(text, accuracy):
    plan = random_plan([2, 2], 1, activations=["identity"])
    plan.network.layers[0].weights[:], plan.network.layers[0].bias[:] = [[1, 1e-9], [1e-9, 1]], 0
    Path("data.txt").write_text(text)
    assert run_split(summarise(plan), "data.txt", radio="memory").accuracy == accuracy


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"method": "collapse"}, "uses tanh"),
        ({"sensors": {0: "0-9"}}, "leaves out input 10, 11"),
        ({"sensors": "2x2"}, "no square image"),
        ({"values": 13}, "from 1 to 12"),
        ({"held_out": 0}, "0 to judge on"),
        ({"test": INPUTS[:, :5]}, "5 inputs, and the network takes 12"),
        ({"test": INPUTS * np.inf}, "not finite"),
    ],
)
def test_a_wrong_setting_is_named(settings, cause):
    with pytest.raises(InputError, match=cause):
        semantic_split(summarise(random_plan([12, 4, 2], 1)), INPUTS, **{"sensors": 2} | settings)
