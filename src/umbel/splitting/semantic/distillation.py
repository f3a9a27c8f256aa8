"""Trains a small network at each sensor, and one that merges them, to imitate the whole network.

The whole network (the teacher) can label any input, so the students are trained on the examples
with fresh noise added each time.
"""

from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag

from umbel.splitting.arrays import Floats, Ints, single_threaded_blas
from umbel.splitting.models.activations import IDENTITY, RELU
from umbel.splitting.models.examples import ExampleSet
from umbel.splitting.models.losses import gives_logits, loss_and_gradient
from umbel.splitting.models.network import DenseLayer, DenseNetwork, apply_head
from umbel.splitting.semantic.sensor_split import (
    SensorSplit,
    join_sensor_blocks,
    sensor_of_each_neuron,
)

_BATCH = 128
_RATE = 0.01
_NOISE = 0.6
"""The most noise that is added to an input, in standard deviations of that input."""
_TEMPERATURE = 2.0


@single_threaded_blas()
def distil(
    teacher: DenseNetwork,
    sensors: Ints,
    examples: ExampleSet,
    values: int,
    *,
    width: int,
    steps: int,
    seed: int,
) -> SensorSplit:
    """Train the students, with `width` hidden neurons at each sensor and twice that to merge."""
    rng, count = np.random.default_rng(seed), int(sensors.max()) + 1
    codes = np.bincount(np.arange(values) % count, minlength=count)
    student = _student(np.bincount(sensors), codes, width, teacher.sizes[-1], sensors, rng)
    inputs = examples.inputs.astype(np.float32)
    mean, spread = inputs.mean(axis=0), inputs.std(axis=0)
    # Normalising must not magnify an input that hardly varies.
    scale = np.maximum(spread, _min_scale(spread, teacher))
    are_logits = gives_logits(teacher, examples.has_classes)
    last = teacher.layers[-1]
    centre, unit = _output_units(teacher.trace(inputs)[0][-1], are_logits)
    optimiser = _Adam([array for layer in student.layers for array in (layer.weights, layer.bias)])
    for step in range(steps):
        noise = rng.standard_normal((_BATCH, len(mean)), np.float32) * spread
        batch = inputs[rng.integers(len(inputs), size=_BATCH)]
        batch += _NOISE * rng.random((_BATCH, 1), np.float32) * noise
        targets: Floats = (teacher.trace(batch)[0][-1] - centre) / unit
        sums, levels = student.trace((batch - mean) / scale)
        targets = apply_head("softmax", targets) if are_logits else targets
        errors = loss_and_gradient(levels[-1], targets, are_logits)[1] / _BATCH
        gradients = [each for pair in student.gradients(sums, levels, errors) for each in pair]
        optimiser.step(gradients, _RATE * (1 + np.cos(np.pi * step / steps)) / 2)
    first, *middle, final = student.layers
    layers = (
        DenseLayer(first.weights / scale, first.bias - first.weights @ (mean / scale), RELU),
        *middle,
        DenseLayer(final.weights * unit[:, None], final.bias * unit + centre, last.activation),
    )
    makers = [sensor_of_each_neuron(np.where(codes, width, 0)), sensor_of_each_neuron(codes)]
    return SensorSplit.of(replace(teacher, layers=layers), sensors, makers)


def _min_scale(spread: Floats, teacher: DenseNetwork) -> Floats:
    """Return the deviation at which each input would affect the first layer like a typical one."""
    reach = np.linalg.norm(teacher.layers[0].weights, axis=0)
    typical = np.sqrt(np.mean(np.square(spread * reach))) or 1.0
    return np.asarray(typical / np.where(reach > 0, reach, 1e-12), np.float32)


def _output_units(sums: Floats, are_logits: bool) -> tuple[Floats, Floats]:
    """Return the offset and the scale that normalise the teacher's last sums for training."""
    if are_logits:
        return np.zeros_like(sums[0]), np.full_like(sums[0], _TEMPERATURE)
    return sums.mean(axis=0), np.maximum(sums.std(axis=0), 1e-12)


def _student(
    inputs: Ints, codes: Ints, width: int, outputs: int, sensors: Ints, rng: np.random.Generator
) -> DenseNetwork:
    def fresh(rows: int, columns: int) -> Floats:
        return rng.normal(0, np.sqrt(1 / max(columns, 1)), (rows, columns))

    widths = np.where(codes, width, 0)
    matrices = (
        join_sensor_blocks(list(map(fresh, widths, inputs)), sensors),
        block_diag(*map(fresh, codes, widths)),
        fresh(2 * width, int(codes.sum())),
        fresh(outputs, 2 * width),
    )
    return DenseNetwork(
        tuple(
            DenseLayer(matrix.astype(np.float32), np.zeros(len(matrix), np.float32), activation)
            for matrix, activation in zip(matrices, (RELU, IDENTITY, RELU, IDENTITY), strict=True)
        )
    )


class _Adam:
    """The Adam optimiser, updating arrays in place. A weight whose gradient is always 0 stays 0."""

    def __init__(self, arrays: list[Floats]) -> None:
        self._states = [(array, np.zeros_like(array), np.zeros_like(array)) for array in arrays]
        self._steps = 0

    def step(self, gradients: list[Floats], rate: float) -> None:
        self._steps += 1
        rate = float(rate * np.sqrt(1 - 0.999**self._steps) / (1 - 0.9**self._steps))
        for (array, mean, square), gradient in zip(self._states, gradients, strict=True):
            mean += 0.1 * (gradient - mean)
            square += 0.001 * (gradient * gradient - square)
            array -= rate * mean / (np.sqrt(square) + 1e-8)
