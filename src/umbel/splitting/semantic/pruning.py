"""The semantic split that removes small weights."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from umbel.splitting.arrays import Ints
from umbel.splitting.models.network import DenseNetwork
from umbel.splitting.semantic.sensor_split import SensorSplit


def prune(network: DenseNetwork, share: float) -> DenseNetwork:
    """Remove this share of each layer's weights, the smallest first.

    The weights of neurons that are then left with no input or no output are removed too.
    """
    layers = []
    for layer in network.layers:
        smallest = np.argsort(np.abs(layer.weights), axis=None, kind="stable")
        layers.append(replace(layer, weights=layer.weights.copy(), bias=layer.bias.copy()))
        layers[-1].weights.flat[smallest[: round(share * len(smallest))]] = 0
    for below, above in pairwise(layers):
        is_constant = ~below.weights.any(axis=1)
        above.bias[:] += above.weights[:, is_constant] @ below.activation(below.bias)[is_constant]
        above.weights[:, is_constant] = 0
    for above, below in pairwise(reversed(layers)):
        below.weights[~above.weights.any(axis=0)] = 0
    return replace(network, layers=tuple(layers))


def place_to_send_least(network: DenseNetwork, sensors: Ints) -> SensorSplit:
    """Let each sensor send its used inputs or its partial sums, whichever are fewer."""
    mask, merger = network.masks[0], int(sensors.max()) + 1
    holders = np.full(len(sensors), merger)
    for sensor in range(merger):
        own = mask[:, sensors == sensor]
        if own.any(axis=1).sum() < own.any(axis=0).sum():
            holders[sensors == sensor] = sensor
    return SensorSplit.placed(
        network, sensors, [holders, *[np.array(merger)] * len(network.layers[1:])]
    )
