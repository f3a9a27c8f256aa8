import numpy as np

from tests.splitting.cases import random_plan
from umbel.splitting.plan.summary import summarise
from umbel.splitting.runtime.api import run_split
from umbel.splitting.semantic.api import semantic_split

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


def test_a_regression_is_distilled_in_its_own_units():
    plan = random_plan([12, 6, 2], 1, activations=["tanh", "identity"])
    plan.network.layers[0].weights[:] /= 1000
    plan.network.layers[1].weights[:] *= 500
    inputs, sensors = 1000 * INPUTS + 300, {"left": "0-2,9-11", "right": range(3, 9)}
    result = semantic_split(summarise(plan), inputs, sensors=sensors, values=8, steps=1500)
    assert [p.method for p in result.points] == ["prune"] * 3 + ["low-rank", "distil"]
    assert result.points[-1].deviation < 0.2 * plan.network(inputs).std(axis=0).mean()
    assert [node.name for node in result.points[-1].plan.nodes] == ["left", "right", "merger"]
