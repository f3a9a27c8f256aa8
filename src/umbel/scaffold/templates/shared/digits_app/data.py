"""scikit-learn's digits, split so that each client sees mostly a few of the ten classes."""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits

PIXELS, CLASSES = 64, 10
TEST_EXAMPLES = 360
MIN_EXAMPLES = 8


class Examples(NamedTuple):
    """Images, one to a row, with their labels."""

    images: NDArray[np.float32]
    labels: NDArray[np.int64]


@cache
def _shuffled() -> Examples:
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    return Examples((images[order] / 16).astype(np.float32), labels[order].astype(np.int64))


def test_set() -> Examples:
    """The examples that no client holds."""
    images, labels = _shuffled()
    return Examples(images[:TEST_EXAMPLES], labels[:TEST_EXAMPLES])


def partition(client: int, clients: int, alpha: float) -> Examples:
    """One client's examples. The smaller `alpha` is, the fewer classes a client sees.

    Each client draws from the training set by a Dirichlet mix of classes that is its own. So there
    can be any number of clients, and some of them share an example.
    """
    images, labels = _shuffled()
    images, labels = images[TEST_EXAMPLES:], labels[TEST_EXAMPLES:]
    rng = np.random.default_rng(client)
    odds = rng.dirichlet(np.full(CLASSES, alpha))[labels] + 1e-9
    size = max(MIN_EXAMPLES, len(labels) // clients)
    rows = rng.choice(len(labels), size, replace=False, p=odds / odds.sum())
    return Examples(images[rows], labels[rows])
