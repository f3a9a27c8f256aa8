import warnings

import numpy as np
import pytest
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.splitting.cases import random_plan
from tests.splitting.runtime.cases import examples_for
from umbel.errors import RunError
from umbel.splitting.plan.summary import summarise
from umbel.splitting.runtime.api import run_split
from umbel.splitting.search.api import plan_split


def test_a_dead_radio_is_reported_and_gives_no_answer():
    with pytest.raises(RunError, match="node-0, node-1 are still missing"):
        run_split(summarise(random_plan([4, 3, 2], 2)), radio="memory", loss="100%")


def test_training_on_motes_learns_digits(digits):
    _, (inputs, labels), _ = digits
    plan = plan_split([64, 12, 10], nodes=2, layout="tiling", packet_size=255)
    run = run_split(plan, (inputs, labels), examples=300, epochs=3, rate=0.05, radio="memory")
    assert run.losses[-1] < run.losses[0] / 2
    assert run.accuracy > 0.85


def test_training_that_diverges_is_reported():
    plan = random_plan([4, 3, 2], 2, activations=["identity"])
    examples = examples_for(plan, 20)
    with pytest.raises(RunError, match="lower"):
        run_split(
            summarise(plan), (examples.inputs, examples.targets), epochs=2, rate=100, radio="memory"
        )


def raw_weather(target_scale):
    """A trained regressor with its scalers folded in, and examples in their raw units."""
    rng = np.random.default_rng(0)
    inputs = rng.normal([20, 50, 1013], [5, 15, 8], (60, 3))
    targets = (inputs - [20, 50, 1013]) @ [0.1, -0.03, 0.05]
    model = make_pipeline(StandardScaler(), MLPRegressor(hidden_layer_sizes=(6,), random_state=0))
    with warnings.catch_warnings(action="ignore"):
        model.fit(inputs, targets)
    model[-1].coefs_[-1] *= target_scale
    model[-1].intercepts_[-1] *= target_scale
    return model, inputs, targets * target_scale


@pytest.mark.parametrize("target_scale", [1, 5000])
def test_training_improves_a_model_whose_scalers_were_folded_in(target_scale):
    model, inputs, targets = raw_weather(target_scale)
    plan = plan_split(model, nodes=2, layout="vertical")
    run = run_split(plan, (inputs, targets), epochs=2, radio="memory")
    saved = run_split(run.plan, inputs, radio="memory").outputs[:, 0]
    np.testing.assert_allclose(saved, run.outputs[:, 0], atol=1e-3 * target_scale)
    assert np.abs(saved - targets).mean() < 0.9 * np.abs(model.predict(inputs) - targets).mean()


def test_an_epoch_that_would_raise_the_loss_runs_at_a_lower_rate():
    plan = random_plan([4, 6, 2], 2)
    inputs = examples_for(plan, 30).inputs
    targets = plan.network(inputs) + np.random.default_rng(0).normal(0, 0.05, (30, 2))
    run = run_split(summarise(plan), (inputs, targets), epochs=1, rate=0.3, radio="memory")
    assert np.square(run.outputs - targets).sum() < np.square(plan.network(inputs) - targets).sum()
    assert "would have raised the loss" in run.remarks[-1]
