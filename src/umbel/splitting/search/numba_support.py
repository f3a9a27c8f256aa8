"""Small functions that the searches call from code that numba compiles."""

import numpy as np

from umbel.jit import compiled
from umbel.splitting.arrays import Ints


@compiled
def reseed(seed: int) -> None:
    """Seed the random generator of compiled code, which is separate from numpy's."""
    np.random.seed(seed)


@compiled
def random_below(count: int) -> int:
    """Return a random whole number from 0 to `count` - 1."""
    return int(np.random.random() * count)


@compiled
def copy_into(target: Ints, source: Ints) -> None:
    """Copy an array. Numba compiles this loop many times faster than an assignment to a slice."""
    for index in range(source.size):
        target.flat[index] = source.flat[index]
