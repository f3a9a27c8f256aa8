"""scikit-learn's digits, split among the clients. Odd digits have the label 1, and even ones -1."""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits

Floats = NDArray[np.float64]

FEATURES = 64
EXAMPLES = 1797
"""The total over all clients. Each client needs it, because the objective is a mean over all."""


class Partition(NamedTuple):
    """One client's examples, one per row, with their labels."""

    features: Floats
    labels: Floats


@cache
def partition(client: int, clients: int) -> Partition:
    """One client's examples. No example may be on two clients."""
    images, digits = load_digits(return_X_y=True)
    rows = np.random.default_rng(0).permutation(EXAMPLES)[client::clients]
    # Rows of length 1 keep the problem well conditioned.
    features = images[rows] / np.linalg.norm(images[rows], axis=1, keepdims=True)
    return Partition(features, np.where(digits[rows] % 2, 1.0, -1.0))
