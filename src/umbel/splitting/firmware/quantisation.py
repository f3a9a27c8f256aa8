"""A network in 8-bit integers, computed exactly as the firmware does.

A value stands for `offset + scale x q`. Offsets are folded into the next biases, so a node only
multiplies and adds, and since integer sums are exact, the result does not depend on the plan.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from umbel.splitting.arrays import Floats, Ints
from umbel.splitting.models.network import DenseLayer, DenseNetwork
from umbel.splitting.plan.footprint import TABLE_FREE_ACTIVATIONS

_STEPS = np.arange(-128, 128)
_FLAT_BEYOND = {"sigmoid": 7.0, "tanh": 3.5}
"""Further out, these change by less than half a step."""
_MIN_STEP = 1e-30
_MULTIPLIER_BITS, _BIAS_BITS = 16, 30


class Int8Quantiser(NamedTuple):
    """The 256 values that each neuron of a level can take."""

    offset: Floats
    scale: Floats

    @classmethod
    def between(cls, low: Floats, high: Floats) -> Self:
        """A neuron that never varied gets the median span of the others."""
        spans = high - low
        usual = np.median(spans[spans > 0]) if spans.any() else 1.0
        scale = np.maximum(np.where(spans > 0, spans, usual) / 255, _MIN_STEP).astype(np.float32)
        return cls((low + 128 * scale).astype(np.float32), scale)

    @classmethod
    def shared(cls, values: Floats) -> Self:
        """One grid for all the columns."""
        width = values.shape[1]
        return cls.between(np.full(width, values.min()), np.full(width, values.max()))

    def encode(self, values: Floats) -> Ints:
        """The nearest steps, in the arithmetic of `umbel_encode`."""
        steps = (values.astype(np.float32) - self.offset) / self.scale
        return np.asarray(np.floor(np.clip(steps, -128, 127) + np.float32(0.5)), np.int64)

    def decode(self, steps: Ints) -> Floats:
        """What the steps stand for."""
        return np.asarray(self.offset + self.scale * steps)


@dataclass(frozen=True, slots=True, eq=False)
class IntegerLayer:
    """Each sum is scaled by `multiplier / 2^shift`, clamped to 8 bits, and looked up in `table`."""

    weights: Ints
    bias: Ints
    multiplier: Ints
    shift: Ints
    table: Ints | None

    def __call__(self, values: Ints) -> Ints:
        """The values of the next level."""
        # Floats hold these sums exactly, and multiply much faster.
        sums = (values.astype(float) @ self.weights.T).astype(np.int64) + self.bias
        sizes = (np.abs(sums) * self.multiplier + (1 << (self.shift - 1))) >> self.shift
        steps: Ints = np.clip(np.sign(sums) * sizes, -128, 127)
        return steps if self.table is None else self.table[steps + 128]


@dataclass(frozen=True, slots=True, eq=False)
class IntegerNetwork:
    """The layers, and the grids of the inputs and of the scores."""

    layers: tuple[IntegerLayer, ...]
    inputs: Int8Quantiser
    outputs: Int8Quantiser

    @classmethod
    def of(cls, network: DenseNetwork, samples: Floats) -> Self:
        """Choose the grids so that they span what these rows of inputs bring about."""
        sums, values = network.trace(samples)
        first = grid = Int8Quantiser.between(samples.min(axis=0), samples.max(axis=0))
        layers = []
        for layer, before, after in zip(network.layers, sums, values[1:], strict=True):
            below, grid = grid, Int8Quantiser.shared(after)
            layers.append(_quantise(layer, below, before, grid))
        return cls(tuple(layers), first, grid)

    def scores(self, inputs: Floats) -> Floats:
        """The outputs before the head."""
        values = self.inputs.encode(inputs)
        for layer in self.layers:
            values = layer(values)
        return self.outputs.decode(values)


def _quantise(
    layer: DenseLayer, below: Int8Quantiser, sums: Floats, above: Int8Quantiser
) -> IntegerLayer:
    grid, table = above, None
    if layer.activation.name not in TABLE_FREE_ACTIVATIONS:
        reach = _FLAT_BEYOND.get(layer.activation.name, np.inf)
        grid = Int8Quantiser.shared(np.clip(sums, -reach, reach))
        table = above.encode(layer.activation(grid.decode(_STEPS[:, None])))[:, 0]
    weights = layer.weights.astype(float) * below.scale
    bias = layer.weights.astype(float) @ below.offset + layer.bias - grid.offset
    # The unit of each row's sum: as fine as its largest weight allows, and its bias, in 32 bits.
    coarsest = np.maximum(np.abs(bias), grid.scale) / 2**_BIAS_BITS
    unit = np.maximum(np.abs(weights).max(axis=1) / 127, coarsest)
    fraction, exponent = np.frexp(np.minimum(unit / grid.scale, 256))
    return IntegerLayer(
        weights=np.rint(weights / unit[:, None]).astype(np.int64),
        bias=np.rint(bias / unit).astype(np.int64),
        multiplier=(fraction * 2**_MULTIPLIER_BITS).astype(np.int64),
        shift=_MULTIPLIER_BITS - exponent.astype(np.int64),
        table=table,
    )
