"""Builds a network from the operations that a model's reader finds, one after another."""

from dataclasses import replace
from typing import Any

import numpy as np

from umbel.errors import InputError
from umbel.splitting.arrays import Floats
from umbel.splitting.models.activations import IDENTITY, Activation
from umbel.splitting.models.network import DenseLayer, DenseNetwork, Head, check_sizes

_TOLERANCE = 1e-3
_MAX_PRECISE_SHIFT = 1e4


class NetworkBuilder:
    """Collects operations into layers.

    Scaling and normalisation are folded into a neighbouring layer, so they cost a node nothing.
    """

    def __init__(self, inputs: int) -> None:
        self.width = inputs
        self.classes: tuple[str, ...] = ()
        self.remarks: list[str] = []
        self._layers: list[DenseLayer] = []
        self._head: Head | None = None
        self._is_open = False
        """Whether the last layer has no activation yet, so that a scaling can be folded into it."""
        self._pending: tuple[Floats, Floats] | None = None
        """A scale and a shift that will be folded into the next layer."""

    def linear(self, weights: Any, bias: Any = 0.0) -> None:
        """Multiply by a matrix with a row for each output, and add a bias."""
        self._refuse_after_head()
        weights = np.asarray(weights, float)
        if weights.ndim != 2 or weights.shape[1] != self.width:
            raise InputError(
                f"layer {len(self._layers) + 1} does not take all {self.width:,} values of an "
                "example at once; Umbel splits only fully connected layers"
            )
        # Check before copying: a small file can use one matrix for any number of layers.
        inputs = [layer.weights.shape[1] for layer in self._layers]
        check_sizes([*inputs, self.width, len(weights)], is_whole=False)
        bias = np.zeros(len(weights)) + bias
        if self._pending:
            (scale, shift), self._pending = self._pending, None
            if (far := np.abs(shift).max()) > _MAX_PRECISE_SHIFT:
                self.remarks.append(
                    f"some inputs lie {far:.1g} times their spread from zero, so in 32-bit floats "
                    "the nodes' answers can differ from the model's; subtract a constant first"
                )
            weights, bias = weights * scale, bias + weights @ shift
        self._layers.append(DenseLayer(weights, bias))
        self.width, self._is_open = len(weights), True

    def affine(self, scale: Any = 1.0, shift: Any = 0.0) -> None:
        """Scale each value, and then shift it."""
        self._refuse_after_head()
        scale, shift = np.zeros(self.width) + scale, np.zeros(self.width) + shift
        if self._is_open:
            last = self._layers[-1]
            self._layers[-1] = DenseLayer(last.weights * scale[:, None], last.bias * scale + shift)
        else:
            before, offset = self._pending or (1.0, 0.0)
            self._pending = before * scale, offset * scale + shift

    def arithmetic(self, kind: str, constant: Any, *, is_data_first: bool) -> bool:
        """Fold in an "add", "sub", "mul" or "div" with a constant.

        Returns False for a division by the data or by zero, which cannot be folded.
        """
        if kind == "add":
            self.affine(shift=constant)
        elif kind == "mul":
            self.affine(constant)
        elif kind == "sub":
            self.affine(*((1, -constant) if is_data_first else (-1, constant)))
        elif is_data_first and np.all(constant):
            self.affine(1 / constant)
        else:
            return False
        return True

    def normalise(self, mean: Any, variance: Any, scale: Any, shift: Any) -> None:
        """Fold in batch normalisation, with the running statistics from training."""
        factor = scale / np.sqrt(np.asarray(variance, float))
        self.affine(factor, shift - mean * factor)

    def activate(self, activation: Activation) -> None:
        """Apply an activation function to each value."""
        if activation != IDENTITY:
            self._refuse_after_head()
            self._ensure_open_layer()
            self._layers[-1] = replace(self._layers[-1], activation=activation)
            self._is_open = False

    def end_with(self, head: Head) -> None:
        """Apply softmax, or its logarithm."""
        self._refuse_after_head()
        if self._pending:
            self._ensure_open_layer()
        self._head = head

    def build(self, probe: Floats, expected: Any) -> DenseNetwork:
        """Return the network, after checking that it gives `expected` for the rows of `probe`."""
        if not self._layers:
            raise InputError("it has no fully connected layer")
        if self._pending:
            self._ensure_open_layer()
        with np.errstate(over="ignore"):
            network = DenseNetwork(tuple(self._layers), self._head, self.classes).as_float32()
        check_sizes(network.sizes)
        arrays = (array for layer in network.layers for array in (layer.weights, layer.bias))
        if not all(np.isfinite(array).all() for array in arrays):
            raise InputError("some of its weights are NaN or infinite; train it again")
        found, expected = network(probe).ravel(), np.asarray(expected, float).ravel()
        tolerance = _TOLERANCE * max(1, np.abs(expected).max())
        if found.shape != expected.shape or not np.allclose(found, expected, 0, tolerance):
            raise InputError(
                "read as fully connected layers, it gives other outputs than the model itself; "
                "export it in 32-bit floats, with each operator working on one whole example"
            )
        return network

    def _ensure_open_layer(self) -> None:
        """Add an identity layer for an activation or a final scaling that follows no layer."""
        if not self._is_open:
            check_sizes([self.width, self.width])
            self.linear(np.eye(self.width))

    def _refuse_after_head(self) -> None:
        if self._head:
            raise InputError(f"it has a {self._head} before its end; Umbel takes one only last")


def probe_inputs(*shape: int) -> Floats:
    """Return fixed random inputs, for comparing a network with the model that it was read from."""
    return np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32).astype(float)
