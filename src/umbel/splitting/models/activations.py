"""The activation functions, each with its derivative and its expression in C."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from umbel.splitting.arrays import Floats

_erf = np.vectorize(math.erf, otypes=[float])


def sigmoid(x: Floats) -> Floats:
    """1 / (1 + exp(-x)), in a form that cannot overflow. The paper drops the minus sign."""
    return np.asarray(0.5 * (1 + np.tanh(0.5 * x)))


def _normal_cdf(x: Floats) -> Any:
    return 0.5 * (1 + _erf(x / math.sqrt(2)))


class _ActivationFormulas(NamedTuple):
    value: Callable[[Floats, float], Any]
    slope: Callable[[Floats, float], Any]
    c: str


ACTIVATIONS = {
    "identity": _ActivationFormulas(lambda x, _: x, lambda x, _: np.ones_like(x), "x"),
    "relu": _ActivationFormulas(lambda x, _: np.maximum(x, 0), lambda x, _: x > 0, "x < 0 ? 0 : x"),
    "relu6": _ActivationFormulas(
        lambda x, _: np.clip(x, 0, 6), lambda x, _: (x > 0) & (x < 6), "x < 0 ? 0 : x > 6 ? 6 : x"
    ),
    "leaky_relu": _ActivationFormulas(
        lambda x, alpha: np.where(x > 0, x, alpha * x),
        lambda x, alpha: np.where(x > 0, 1, alpha),
        "x > 0 ? x : {alpha} * x",
    ),
    "elu": _ActivationFormulas(
        lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0))),
        lambda x, alpha: np.where(x > 0, 1, alpha * np.exp(np.minimum(x, 0))),
        "x > 0 ? x : {alpha} * (expf(x) - 1)",
    ),
    "sigmoid": _ActivationFormulas(
        lambda x, _: sigmoid(x), lambda x, _: sigmoid(x) * sigmoid(-x), "1 / (1 + expf(-x))"
    ),
    "tanh": _ActivationFormulas(
        lambda x, _: np.tanh(x), lambda x, _: 1 - np.tanh(x) ** 2, "tanhf(x)"
    ),
    "silu": _ActivationFormulas(
        lambda x, _: x * sigmoid(x),
        lambda x, _: sigmoid(x) * (1 + x * sigmoid(-x)),
        "x / (1 + expf(-x))",
    ),
    "gelu": _ActivationFormulas(
        lambda x, _: x * _normal_cdf(x),
        lambda x, _: _normal_cdf(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi),
        "0.5f * x * (1 + erff(0.70710678f * x))",
    ),
}
DEFAULT_ALPHAS = {"leaky_relu": 0.01, "elu": 1.0}
"""The `alpha` that ONNX and torch both use if a model gives none."""


@dataclass(frozen=True, slots=True)
class Activation:
    """A function that each neuron of a layer applies to its own sum."""

    name: str = "identity"
    alpha: float = 0.0
    """The factor on the negative side of `leaky_relu` and `elu`."""

    def __call__(self, sums: Floats) -> Floats:
        """Apply the function to the neurons' sums."""
        return np.asarray(ACTIVATIONS[self.name].value(sums, self.alpha))

    def slope(self, sums: Floats) -> Floats:
        """Return the derivative at these sums."""
        return np.asarray(ACTIVATIONS[self.name].slope(sums, self.alpha), sums.dtype)


IDENTITY = Activation()
RELU = Activation("relu")
