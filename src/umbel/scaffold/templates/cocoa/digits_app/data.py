"""scikit-learn's digits, dealt out among the clients. Odd ones have the label 1, and even -1."""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits

Floats = NDArray[np.float64]

FEATURES = 64
EXAMPLES = 1797
"""Over all clients. The objective is a mean over them, so each client must know it."""


class Examples(NamedTuple):
    """One to a row."""

    features: Floats
    labels: Floats


@cache
def partition(client: int, clients: int) -> Examples:
    """One client's examples. No example may be on two clients."""
    images, digits = load_digits(return_X_y=True)
    rows = np.random.default_rng(0).permutation(EXAMPLES)[client::clients]
    # Rows of length 1 keep the problem well conditioned.
    features = images[rows] / np.linalg.norm(images[rows], axis=1, keepdims=True)
    return Examples(features, np.where(digits[rows] % 2, 1.0, -1.0))
