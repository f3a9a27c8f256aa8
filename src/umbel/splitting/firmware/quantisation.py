"""Quantises a network to 8-bit integers, and computes it exactly as the firmware does.

An integer q stands for `offset + scale x q`. Offsets are folded into the next layer's biases, so a
node only multiplies and adds. Integer sums are exact, so the result does not depend on the plan.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from umbel.splitting.arrays import Floats, Ints
from umbel.splitting.models.network import DenseLayer, DenseNetwork
from umbel.splitting.plan.footprint import TABLE_FREE_ACTIVATIONS

_STEPS = np.arange(-128, 128)
_FLAT_BEYOND = {"sigmoid": 7.0, "tanh": 3.5}
"""Beyond these sums, the activations change by less than half a quantisation step."""
_MIN_STEP = 1e-30
_MARGIN_DEVIATIONS = 1.0
_MULTIPLIER_BITS, _BIAS_BITS = 16, 30


class Int8Quantiser(NamedTuple):
    """Maps the values of each neuron of a level to 256 evenly spaced steps, and back."""

    offset: Floats
    scale: Floats

    @classmethod
    def between(cls, low: Floats, high: Floats) -> Self:
        """Span each neuron's own range. A neuron that never varied gets the median span."""
        spans = high - low
        usual = np.median(spans[spans > 0]) if spans.any() else 1.0
        scale = np.maximum(np.where(spans > 0, spans, usual) / 255, _MIN_STEP).astype(np.float32)
        return cls((low + 128 * scale).astype(np.float32), scale)

    @classmethod
    def shared(cls, values: Floats) -> Self:
        """Span the range of all these values, with the same steps for every neuron."""
        width = values.shape[1]
        return cls.between(np.full(width, values.min()), np.full(width, values.max()))

    def encode(self, values: Floats) -> Ints:
        """Round values to the nearest step, with the same arithmetic as `umbel_encode` in C."""
        steps = (values.astype(np.float32) - self.offset) / self.scale
        return np.asarray(np.floor(np.clip(steps, -128, 127) + np.float32(0.5)), np.int64)

    def decode(self, steps: Ints) -> Floats:
        """Return the values that these steps stand for."""
        return np.asarray(self.offset + self.scale * steps)


@dataclass(frozen=True, slots=True, eq=False)
class IntegerLayer:
    """A quantised layer.

    Each sum is scaled by `multiplier / 2^shift`, clamped to 8 bits, and then looked up in `table`
    if the activation needs one.
    """

    weights: Ints
    bias: Ints
    multiplier: Ints
    shift: Ints
    table: Ints | None

    def __call__(self, values: Ints) -> Ints:
        """Compute the layer's int8 outputs from its int8 inputs."""
        # Floats hold these sums exactly, and multiply much faster.
        sums = (values.astype(float) @ self.weights.T).astype(np.int64) + self.bias
        sizes = (np.abs(sums) * self.multiplier + (1 << (self.shift - 1))) >> self.shift
        steps: Ints = np.clip(np.sign(sums) * sizes, -128, 127)
        return steps if self.table is None else self.table[steps + 128]


@dataclass(frozen=True, slots=True, eq=False)
class IntegerNetwork:
    """The quantised layers, with the quantisers of the inputs and of the scores."""

    layers: tuple[IntegerLayer, ...]
    inputs: Int8Quantiser
    outputs: Int8Quantiser

    @classmethod
    def of(cls, network: DenseNetwork, samples: Floats) -> Self:
        """Quantise a network, with ranges that cover its values on these rows of inputs."""
        sums, values = network.trace(samples)
        first = quantiser = Int8Quantiser.between(samples.min(axis=0), samples.max(axis=0))
        layers, steps = [], first.encode(samples)
        for layer, before, after in zip(network.layers, sums, values[1:], strict=True):
            # All neurons of a layer use one lookup table, and all scores must be comparable.
            is_shared = layer.activation.name not in TABLE_FREE_ACTIVATIONS or after is values[-1]
            below = quantiser
            quantiser = Int8Quantiser.shared(after) if is_shared else _by_neuron(layer, before)
            layers.append(_quantise(layer, below, steps.mean(axis=0), before, quantiser))
            steps = layers[-1](steps)
        return cls(tuple(layers), first, quantiser)

    def scores(self, inputs: Floats) -> Floats:
        """Compute the outputs before the head is applied, as floats."""
        values = self.inputs.encode(inputs)
        for layer in self.layers:
            values = layer(values)
        return self.outputs.decode(values)


def _by_neuron(layer: DenseLayer, sums: Floats) -> Int8Quantiser:
    """Give each neuron its own range, with a margin for inputs that the samples do not include."""
    margin = _MARGIN_DEVIATIONS * sums.std(axis=0)
    low, high = sums.min(axis=0) - margin, sums.max(axis=0) + margin
    return Int8Quantiser.between(layer.activation(low), layer.activation(high))


def _quantise(
    layer: DenseLayer, below: Int8Quantiser, mean_steps: Floats, sums: Floats, above: Int8Quantiser
) -> IntegerLayer:
    """Quantise a layer whose int8 inputs have the mean `mean_steps` on the samples."""
    quantiser, table = above, None
    if layer.activation.name not in TABLE_FREE_ACTIVATIONS:
        reach = _FLAT_BEYOND.get(layer.activation.name, np.inf)
        quantiser = Int8Quantiser.shared(np.clip(sums, -reach, reach))
        table = above.encode(layer.activation(quantiser.decode(_STEPS[:, None])))[:, 0]
    weights = layer.weights.astype(float) * below.scale
    bias = layer.weights.astype(float) @ below.offset + layer.bias - quantiser.offset
    # Each row's sum gets the finest unit at which its weights fit in 8 bits and its bias in 32.
    coarsest = np.maximum(np.abs(bias), quantiser.scale) / 2**_BIAS_BITS
    unit = np.maximum(np.abs(weights).max(axis=1) / 127, coarsest)
    fraction, exponent = np.frexp(np.minimum(unit / quantiser.scale, 256))
    rounded = np.rint(weights / unit[:, None])
    # The bias takes up the mean effect of rounding the weights. Without that, each input at rest
    # (a ReLU's zero is step -128) would add 128 times its weight's rounding error.
    correction = (weights / unit[:, None] - rounded) @ mean_steps
    return IntegerLayer(
        weights=rounded.astype(np.int64),
        bias=np.rint(bias / unit + correction).astype(np.int64),
        multiplier=(fraction * 2**_MULTIPLIER_BITS).astype(np.int64),
        shift=_MULTIPLIER_BITS - exponent.astype(np.int64),
        table=table,
    )
