import numpy as np

from tests.splitting.cases import random_plan
from umbel.splitting.plan.summary import summarise
from umbel.splitting.semantic.api import semantic_split

INPUTS = np.random.default_rng(0).normal(size=(200, 12))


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
