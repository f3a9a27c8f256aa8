"""The semantic splits that need no training."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from umbel.errors import InputError
from umbel.splitting.activations import IDENTITY
from umbel.splitting.arrays import Floats, Ints, on_one_thread
from umbel.splitting.network import Layer, Network
from umbel.splitting.semantic.shapes import Split, by_sensor, repeated


def prune(network: Network, share: float) -> Network:
    """Remove this share of each layer's weights, the smallest first, and what that cuts off."""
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


def send_the_fewer(network: Network, sensors: Ints) -> Split:
    """Each sensor sends the inputs that are used, or its partial sums if those are fewer."""
    mask, merger = network.masks[0], int(sensors.max()) + 1
    holders = np.full(len(sensors), merger)
    for sensor in range(merger):
        own = mask[:, sensors == sensor]
        if own.any(axis=1).sum() < own.any(axis=0).sum():
            holders[sensors == sensor] = sensor
    return Split.placed(network, sensors, [holders, *[np.array(merger)] * len(network.layers[1:])])


def is_linear(network: Network) -> bool:
    """Whether it can be collapsed. The last activation comes after the merge, so it may be any."""
    return all(layer.activation == IDENTITY for layer in network.layers[:-1])


def collapse(network: Network) -> Network:
    """Section VII-A: a linear network is one matrix of constants c_i, and c_0."""
    weights, bias = network.layers[0].weights.astype(float), network.layers[0].bias.astype(float)
    for below, layer in pairwise(network.layers):
        if below.activation != IDENTITY:
            raise InputError(
                f"only a linear network collapses exactly, and this one uses "
                f"{below.activation.name}; use --method low-rank or distil"
            )
        weights, bias = layer.weights @ weights, layer.weights @ bias + layer.bias
    return replace(network, layers=(Layer(weights, bias, network.layers[-1].activation),))


@on_one_thread()
def low_rank(network: Network, sensors: Ints, inputs: Floats, values: int) -> Split:
    """Each sensor sends the main components of its partial sums, as they vary over `inputs`.

    The values go to the components that carry the most variance, at whichever sensor.
    """
    first, count = network.layers[0], int(sensors.max()) + 1
    mean = inputs.mean(axis=0)
    blocks = [first.weights[:, sensors == sensor].astype(float) for sensor in range(count)]
    strengths, directions = [], []
    for sensor, block in enumerate(blocks):
        sums = (inputs - mean)[:, sensors == sensor] @ block.T
        _, singular, rows = np.linalg.svd(sums, full_matrices=False)
        strengths.append(singular[: min(block.shape)])
        directions.append(rows)
    strongest = np.argsort(-np.concatenate(strengths), kind="stable")[:values]
    ranks = np.bincount(repeated([len(each) for each in strengths])[strongest], minlength=count)
    bases = [rows[:rank] for rows, rank in zip(directions, ranks, strict=True)]
    code = by_sensor([basis @ block for basis, block in zip(bases, blocks, strict=True)], sensors)
    layers = (
        Layer(code, -code @ mean),
        Layer(np.vstack(bases).T, first.bias + first.weights @ mean, first.activation),
        *network.layers[1:],
    )
    return Split.of(replace(network, layers=layers), sensors, [repeated(ranks)])
