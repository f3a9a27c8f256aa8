import numpy as np

from tests.splitting.cases import random_plan
from umbel.splitting.semantic.pruning import prune

INPUTS = np.random.default_rng(0).normal(size=(200, 12))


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
