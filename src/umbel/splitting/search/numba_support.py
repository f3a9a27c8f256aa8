"""The few tools that the compiled searches need."""

import numpy as np

from umbel.jit import compiled
from umbel.splitting.arrays import Ints


@compiled
def reseed(seed: int) -> None:
    """Compiled code has a random source of its own, apart from numpy's."""
    np.random.seed(seed)


@compiled
def below(count: int) -> int:
    """A random whole number."""
    return int(np.random.random() * count)


@compiled
def copy_into(target: Ints, source: Ints) -> None:
    """Numba compiles this loop many times faster than an assignment to a slice."""
    for index in range(source.size):
        target.flat[index] = source.flat[index]
