"""The form that every semantic split has: a small network at each sensor, and one that merges."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import block_diag

from umbel.splitting.arrays import Floats, Ints
from umbel.splitting.models.network import DenseLayer, DenseNetwork
from umbel.splitting.plan.placement import NO_NODE, WeightPlacement


class SensorSplit(NamedTuple):
    """The a_1 ... a_n and M of Section VII, side by side in one network."""

    network: DenseNetwork
    placement: WeightPlacement

    @classmethod
    def of(cls, network: DenseNetwork, sensors: Ints, makers: Sequence[Ints] = ()) -> Self:
        """`makers` has the sensor of each neuron of the first layers. A last node has the rest."""
        merger = int(sensors.max()) + 1
        rows = [*makers, *(np.full(size, merger) for size in network.sizes[len(makers) + 1 :])]
        return cls.placed(network, sensors, [each[:, None] for each in rows])

    @classmethod
    def placed(cls, network: DenseNetwork, sensors: Ints, holders: Sequence[Ints]) -> Self:
        """Each of `holders` is broadcast over its layer. Weights are rounded to 32 bits."""
        layers = (
            DenseLayer(layer.weights.astype("f4"), layer.bias.astype("f4"), layer.activation)
            for layer in network.layers
        )
        network = replace(network, layers=tuple(layers))
        assignment = tuple(
            np.where(mask, nodes, NO_NODE).astype(np.int16)
            for mask, nodes in zip(network.masks, holders, strict=True)
        )
        return cls(
            network,
            WeightPlacement(nodes=int(sensors.max()) + 2, assignment=assignment, sensors=sensors),
        )


def by_sensor(blocks: Sequence[Floats], sensors: Ints) -> Floats:
    """One matrix over all inputs, from a matrix over each sensor's own."""
    return np.asarray(block_diag(*blocks)[:, np.argsort(np.argsort(sensors, kind="stable"))])


def repeated(counts: Sequence[int] | Ints) -> Ints:
    """The sensor of each neuron, if each has this many in turn."""
    return np.repeat(np.arange(len(counts)), counts)
