"""The semantic splits by linear algebra, which need no training: collapse and low rank."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from umbel.errors import InputError
from umbel.splitting.arrays import Floats, Ints, single_threaded_blas
from umbel.splitting.models.activations import IDENTITY
from umbel.splitting.models.network import DenseLayer, DenseNetwork
from umbel.splitting.semantic.sensor_split import (
    SensorSplit,
    join_sensor_blocks,
    sensor_of_each_neuron,
)


def is_linear(network: DenseNetwork) -> bool:
    """Return whether the network can be collapsed into one layer.

    The last activation may be any, since it is applied after the sensors' values are merged.
    """
    return all(layer.activation == IDENTITY for layer in network.layers[:-1])


def collapse(network: DenseNetwork) -> DenseNetwork:
    """Multiply a linear network out into one layer: the constants c_i and c_0 of Section VII-A."""
    weights, bias = network.layers[0].weights.astype(float), network.layers[0].bias.astype(float)
    for below, layer in pairwise(network.layers):
        if below.activation != IDENTITY:
            raise InputError(
                f"only a linear network collapses exactly, and this one uses "
                f"{below.activation.name}; use --method low-rank or distil"
            )
        weights, bias = layer.weights @ weights, layer.weights @ bias + layer.bias
    return replace(network, layers=(DenseLayer(weights, bias, network.layers[-1].activation),))


@single_threaded_blas()
def low_rank(network: DenseNetwork, sensors: Ints, inputs: Floats, values: int) -> SensorSplit:
    """Let each sensor send the principal components of its partial sums, measured on `inputs`.

    In all, `values` components are sent: those with the most variance, at whichever sensor.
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
    ranks = np.bincount(
        sensor_of_each_neuron([len(each) for each in strengths])[strongest], minlength=count
    )
    bases = [rows[:rank] for rows, rank in zip(directions, ranks, strict=True)]
    code = join_sensor_blocks(
        [basis @ block for basis, block in zip(bases, blocks, strict=True)], sensors
    )
    layers = (
        DenseLayer(code, -code @ mean),
        DenseLayer(np.vstack(bases).T, first.bias + first.weights @ mean, first.activation),
        *network.layers[1:],
    )
    return SensorSplit.of(replace(network, layers=layers), sensors, [sensor_of_each_neuron(ranks)])
