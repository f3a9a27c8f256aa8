"""Turns a chain of operations, in any library's order, into layers."""

from dataclasses import replace
from typing import Any

import numpy as np

from umbel.errors import InputError
from umbel.splitting.arrays import Floats
from umbel.splitting.models.activations import IDENTITY, Activation
from umbel.splitting.models.network import DenseLayer, DenseNetwork, Head, check_sizes

_TOLERANCE = 1e-3
_FAR = 1e4


class NetworkBuilder:
    """Scaling and normalisation cost a mote nothing: they are folded into a neighbouring layer."""

    def __init__(self, inputs: int) -> None:
        self.width = inputs
        self.classes: tuple[str, ...] = ()
        self.remarks: list[str] = []
        self._layers: list[DenseLayer] = []
        self._head: Head | None = None
        self._is_open = False
        """Whether the last layer's activation is yet to come."""
        self._pending: tuple[Floats, Floats] | None = None
        """A scale and a shift that wait for the next layer."""

    def linear(self, weights: Any, bias: Any = 0.0) -> None:
        """Multiply by a matrix with a row for each output, and add a bias."""
        self._refuse_after_head()
        weights = np.asarray(weights, float)
        if weights.ndim != 2 or weights.shape[1] != self.width:
            raise InputError(
                f"layer {len(self._layers) + 1} does not take all {self.width:,} values of an "
                "example at once; Umbel splits only fully connected layers"
            )
        # One matrix of a file may serve any number of layers, and each gets a copy.
        inputs = [layer.weights.shape[1] for layer in self._layers]
        check_sizes([*inputs, self.width, len(weights)], is_whole=False)
        bias = np.zeros(len(weights)) + bias
        if self._pending:
            (scale, shift), self._pending = self._pending, None
            if (far := np.abs(shift).max()) > _FAR:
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
        """Fold in an "add", "sub", "mul" or "div" with a constant. Returns whether it can be."""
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
        """Batch normalisation, with the statistics that training left."""
        factor = scale / np.sqrt(np.asarray(variance, float))
        self.affine(factor, shift - mean * factor)

    def activate(self, activation: Activation) -> None:
        """Apply a function to each value."""
        if activation != IDENTITY:
            self._refuse_after_head()
            self._open()
            self._layers[-1] = replace(self._layers[-1], activation=activation)
            self._is_open = False

    def end_with(self, head: Head) -> None:
        """Apply softmax, or its logarithm."""
        self._refuse_after_head()
        if self._pending:
            self._open()
        self._head = head

    def network(self, probe: Floats, expected: Any) -> DenseNetwork:
        """The result, which must give the model's own outputs for the rows of `probe`."""
        if not self._layers:
            raise InputError("it has no fully connected layer")
        if self._pending:
            self._open()
        with np.errstate(over="ignore"):
            layers = [
                DenseLayer(layer.weights.astype("f4"), layer.bias.astype("f4"), layer.activation)
                for layer in self._layers
            ]
        network = DenseNetwork(tuple(layers), self._head, self.classes)
        check_sizes(network.sizes)
        if not all(np.isfinite(a).all() for layer in layers for a in (layer.weights, layer.bias)):
            raise InputError("some of its weights are NaN or infinite; train it again")
        found, expected = network(probe).ravel(), np.asarray(expected, float).ravel()
        tolerance = _TOLERANCE * max(1, np.abs(expected).max())
        if found.shape != expected.shape or not np.allclose(found, expected, 0, tolerance):
            raise InputError(
                "read as fully connected layers, it gives other outputs than the model itself; "
                "export it in 32-bit floats, with each operator working on one whole example"
            )
        return network

    def _open(self) -> None:
        """An activation or a last scaling that follows no layer needs one of its own."""
        if not self._is_open:
            check_sizes([self.width, self.width])
            self.linear(np.eye(self.width))

    def _refuse_after_head(self) -> None:
        if self._head:
            raise InputError(f"it has a {self._head} before its end; Umbel takes one only last")


def probe_inputs(*shape: int) -> Floats:
    """Inputs on which to compare a network with the model that it was read from."""
    return np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32).astype(float)


def class_name(label: object) -> str:
    """1, 1.0 and "1" are one class."""
    text = label.decode(errors="replace") if isinstance(label, bytes) else str(label)
    try:
        return f"{float(text):.15g}"
    except ValueError:
        return text.strip()
