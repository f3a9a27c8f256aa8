"""The form that every semantic split has: a small network at each sensor, and one that merges."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import block_diag

from umbel.splitting.arrays import Floats, Ints
from umbel.splitting.models.network import DenseNetwork
from umbel.splitting.plan.placement import NO_NODE, WeightPlacement


class SensorSplit(NamedTuple):
    """The sensors' networks a_1 ... a_n and the merger M of Section VII, joined in one network."""

    network: DenseNetwork
    placement: WeightPlacement

    @classmethod
    def of(cls, network: DenseNetwork, sensors: Ints, makers: Sequence[Ints] = ()) -> Self:
        """Place the first layers on the sensors, and the rest on a last node, the merger.

        `makers` has, for each of those first layers, the sensor that computes each neuron.
        """
        merger = int(sensors.max()) + 1
        rows = [*makers, *(np.full(size, merger) for size in network.sizes[len(makers) + 1 :])]
        return cls.placed(network, sensors, [each[:, None] for each in rows])

    @classmethod
    def placed(cls, network: DenseNetwork, sensors: Ints, holders: Sequence[Ints]) -> Self:
        """Place each layer on `holders`, which is broadcast to its shape. Weights become 32-bit."""
        network = network.as_float32()
        assignment = tuple(
            np.where(mask, nodes, NO_NODE).astype(np.int16)
            for mask, nodes in zip(network.masks, holders, strict=True)
        )
        return cls(
            network,
            WeightPlacement(nodes=int(sensors.max()) + 2, assignment=assignment, sensors=sensors),
        )


def join_sensor_blocks(blocks: Sequence[Floats], sensors: Ints) -> Floats:
    """Join a matrix over each sensor's own inputs into one matrix over all inputs."""
    return np.asarray(block_diag(*blocks)[:, np.argsort(np.argsort(sensors, kind="stable"))])


def sensor_of_each_neuron(counts: Sequence[int] | Ints) -> Ints:
    """Return the sensor of each neuron, given how many consecutive neurons each sensor has."""
    return np.repeat(np.arange(len(counts)), counts)
