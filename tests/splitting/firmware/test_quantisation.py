import numpy as np
import pytest

from tests.splitting.cases import random_plan
from umbel.splitting.firmware.quantisation import IntegerNetwork
from umbel.splitting.loading import load_network
from umbel.splitting.models.activations import ACTIVATIONS


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_int8_stays_close_with_any_activation_and_inputs_of_any_scale(name):
    network = random_plan([12, 16, 4], 1, activations=[name, "identity"]).network
    scales = np.geomspace(1e-3, 1e4, 12)
    network.layers[0].weights[:] /= scales
    inputs = np.random.default_rng(0).normal(1, 1, (300, 12)) * scales
    exact = network.scores(inputs)
    assert np.abs(IntegerNetwork.of(network, inputs).scores(inputs) - exact).max() < 0.03 * np.ptp(
        exact
    )


def test_int8_keeps_the_accuracy_of_a_network_whose_neurons_differ_in_scale(digits):
    """Folding batch normalisation into a layer gives such a network."""
    model, (inputs, _), (test_inputs, labels) = digits
    network = load_network(model, 0)[0]
    first, second = network.layers
    factors = np.random.default_rng(0).lognormal(0, 1.5, len(first.bias))
    first.weights[:] *= factors[:, None]
    first.bias[:] *= factors
    second.weights[:] /= factors
    scores = IntegerNetwork.of(network, inputs).scores(test_inputs)
    assert np.mean(scores.argmax(axis=1) == labels) > model.score(test_inputs, labels) - 0.005
