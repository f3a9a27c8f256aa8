"""A fully connected network, with the forward and backward pass of the unsplit whole."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import ClassVar, Literal, Self

import numpy as np

from umbel.errors import InputError
from umbel.splitting.arrays import Bools, Floats
from umbel.splitting.models.activations import IDENTITY, RELU, Activation

MAX_WEIGHTS = 5_000_000
MAX_LAYERS = 24
MAX_NEURONS = 60_000  # the firmware numbers them in 16 bits

Head = Literal["softmax", "log_softmax"]


@dataclass(frozen=True, slots=True, eq=False)
class DenseLayer:
    """One fully connected layer. `weights` has a row for each output; a zero is a pruned weight."""

    weights: Floats
    bias: Floats
    activation: Activation = IDENTITY


@dataclass(frozen=True, slots=True, eq=False)
class DenseNetwork:
    """A chain of fully connected layers.

    The `head` is a final softmax or log-softmax. It needs all outputs at once, so in a split the
    sink applies it. The outputs before the head are called scores.
    """

    layers: tuple[DenseLayer, ...]
    head: Head | None = None
    classes: tuple[str, ...] = ()
    """The label of each output, if the model names them."""
    is_int8: ClassVar[bool] = False
    """It is quantised only when it is exported."""

    @classmethod
    def random(cls, sizes: Sequence[int], seed: int, hidden: Activation = RELU) -> Self:
        """Create an untrained network, with He initialisation."""
        check_sizes(sizes)
        rng = np.random.default_rng(seed)
        layers = []
        for depth, (inputs, outputs) in enumerate(pairwise(sizes), start=2):
            weights = rng.normal(0, np.sqrt(2 / inputs), (outputs, inputs)).astype(np.float32)
            activation = hidden if depth < len(sizes) else IDENTITY
            layers.append(DenseLayer(weights, np.zeros(outputs, np.float32), activation))
        return cls(tuple(layers))

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of inputs, and then the number of neurons in each layer."""
        return (self.layers[0].weights.shape[1], *(len(layer.bias) for layer in self.layers))

    @property
    def masks(self) -> tuple[Bools, ...]:
        """For each layer, which of its weights are not pruned."""
        return tuple(layer.weights != 0 for layer in self.layers)

    def as_float32(self) -> Self:
        """Round the weights and biases to 32 bits, in which nodes and plan files store them."""
        layers = (
            DenseLayer(layer.weights.astype("f4"), layer.bias.astype("f4"), layer.activation)
            for layer in self.layers
        )
        return replace(self, layers=tuple(layers))

    def trace(self, inputs: Floats) -> tuple[list[Floats], list[Floats]]:
        """Run a forward pass on rows of inputs, and keep what backpropagation needs.

        Returns each layer's sums, and the inputs followed by each layer's activations.
        """
        sums, values = list[Floats](), [inputs]
        for layer in self.layers:
            sums.append(values[-1] @ layer.weights.T + layer.bias)
            values.append(layer.activation(sums[-1]))
        return sums, values

    def scores(self, inputs: Floats) -> Floats:
        """Compute the outputs before the head is applied."""
        return self.trace(inputs)[1][-1]

    def __call__(self, inputs: Floats) -> Floats:
        """Compute the outputs for rows of inputs."""
        return apply_head(self.head, self.scores(inputs))

    def gradients(
        self, sums: Sequence[Floats], values: Sequence[Floats], errors: Floats
    ) -> list[tuple[Floats, Floats]]:
        """Return the gradients of each layer's weights and biases.

        `sums` and `values` come from `trace`, and `errors` is the loss's gradient at the scores.
        """
        found = []
        for depth, layer in reversed(list(enumerate(self.layers))):
            deltas = errors * layer.activation.slope(sums[depth])
            found.append((deltas.T @ values[depth] * (layer.weights != 0), deltas.sum(axis=0)))
            errors = deltas @ layer.weights
        return found[::-1]


def log_softmax(scores: Floats) -> Floats:
    """Return the logarithm of each class's probability."""
    shifted = scores - scores.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def apply_head(head: Head | None, scores: Floats) -> Floats:
    """Turn scores into outputs."""
    if head is None:
        return scores
    return np.exp(log_softmax(scores)) if head == "softmax" else log_softmax(scores)


def check_sizes(sizes: Sequence[int], *, is_whole: bool = True) -> None:
    """Refuse a network that is too large to plan.

    A reader that has seen only the first layers so far passes `is_whole=False`.
    """
    if len(sizes) < 2 or min(sizes) < 1:
        raise InputError("a network needs two or more sizes above zero, such as 64,32,10")
    for count, limit, noun in (
        (len(sizes) - 1, MAX_LAYERS, "layers"),
        (sum(sizes), MAX_NEURONS, "neurons"),
        (sum(a * b for a, b in pairwise(sizes)), MAX_WEIGHTS, "weights"),
    ):
        if count > limit:
            raise InputError(
                f"the network has {count:,} {noun}{'' if is_whole else ' or more'}, "
                f"and Umbel splits up to {limit:,}; use a smaller network"
            )
