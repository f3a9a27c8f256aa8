"""Keeps training on motes from harming a model: standardises its data, and checks the rate.

A model whose scaler was folded into its weights takes raw readings, such as 1,013 hPa. A step of
gradient descent grows with the square of an input, so one step on such data would ruin the model.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from umbel.errors import RunError
from umbel.splitting.arrays import Floats
from umbel.splitting.models.activations import IDENTITY
from umbel.splitting.models.examples import ExampleSet
from umbel.splitting.models.losses import gives_logits, loss_and_gradient
from umbel.splitting.models.network import DenseLayer, DenseNetwork

_MAX_PLAIN_SIZE = 3.0
"""A column whose root mean square is no larger is trained on as it is."""
_RATE_FACTORS = 0.25 ** np.arange(8)


class _ColumnScaler(NamedTuple):
    """Maps each column x to (x - mean) / scale."""

    mean: Floats
    scale: Floats

    @classmethod
    def fit(cls, table: Floats) -> Self:
        is_large = np.sqrt(np.square(table).mean(axis=0)) > _MAX_PLAIN_SIZE
        scale = np.maximum(table.std(axis=0), 1)
        return cls(np.where(is_large, table.mean(axis=0), 0), np.where(is_large, scale, 1))

    def inverse(self) -> Self:
        return type(self)(-self.mean / self.scale, 1 / self.scale)

    def __call__(self, table: Floats) -> Floats:
        return (table - self.mean) / self.scale


@dataclass(frozen=True, slots=True)
class Standardisation:
    """A change of units that brings large inputs, and large targets of a regression, near 1."""

    inputs: _ColumnScaler
    outputs: _ColumnScaler

    @classmethod
    def fit(cls, network: DenseNetwork, examples: ExampleSet) -> Self:
        """Find the units for training this network on these examples."""
        assert examples.targets is not None
        is_linear = network.layers[-1].activation == IDENTITY and network.head is None
        outputs = _ColumnScaler.fit(examples.targets if is_linear else 0 * examples.targets)
        return cls(_ColumnScaler.fit(examples.inputs), outputs)

    def inverse(self) -> Self:
        """Return the change back to the model's own units."""
        return type(self)(self.inputs.inverse(), self.outputs.inverse())

    def of_examples(self, examples: ExampleSet) -> ExampleSet:
        """Return the examples in the new units."""
        assert examples.targets is not None
        inputs, targets = self.inputs(examples.inputs), self.outputs(examples.targets)
        return replace(examples, inputs=inputs, targets=targets)

    def of_network(self, network: DenseNetwork) -> DenseNetwork:
        """Return the network that computes the same function in the new units."""
        first, *rest = network.layers
        bias = first.bias + first.weights @ self.inputs.mean
        *rest, last = replace(first, weights=first.weights * self.inputs.scale, bias=bias), *rest
        weights = last.weights / self.outputs.scale[:, None]
        last = replace(last, weights=weights, bias=self.outputs(last.bias))
        return replace(network, layers=(*rest, last))


@np.errstate(all="ignore")
def rehearse_epoch(
    network: DenseNetwork, examples: ExampleSet, rows: list[int], rate: float
) -> tuple[DenseNetwork, float]:
    """Train the unsplit network for an epoch, at `rate` or as far below as keeps the loss down.

    Returns the trained network and the rate, which is 0 if every rate that was tried raised the
    loss over all examples.
    """
    before = _total_loss(network, examples)
    for factor in _RATE_FACTORS:
        trained = _descend(network, examples, rows, rate * factor)
        if not np.isfinite(after := _total_loss(trained, examples)):
            raise RunError(f"training diverged at --rate {rate:g}; lower it")
        if after <= before:
            return trained, float(rate * factor)
    return network, 0.0


def _total_loss(network: DenseNetwork, examples: ExampleSet) -> float:
    assert examples.targets is not None
    are_logits = gives_logits(network, examples.has_classes)
    return loss_and_gradient(network.scores(examples.inputs), examples.targets, are_logits)[0]


def _descend(
    network: DenseNetwork, examples: ExampleSet, rows: list[int], rate: float
) -> DenseNetwork:
    assert examples.targets is not None
    are_logits = gives_logits(network, examples.has_classes)
    for row in rows:
        sums, values = network.trace(examples.inputs[[row]])
        errors = loss_and_gradient(values[-1], examples.targets[[row]], are_logits)[1]
        gradients = network.gradients(sums, values, errors)
        layers = (
            DenseLayer(layer.weights - rate * weights, layer.bias - rate * bias, layer.activation)
            for layer, (weights, bias) in zip(network.layers, gradients, strict=True)
        )
        network = replace(network, layers=tuple(layers))
    return network
