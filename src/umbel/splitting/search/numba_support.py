"""Small functions that the searches call from code that numba compiles."""

from typing import cast

import numpy as np

from umbel.jit import compiled
from umbel.splitting.arrays import Ints

# Numba compiles a function once more for each plain literal that is passed to it, which takes
# seconds in all. It does not do so for numpy's integers.
ZERO, ADD, SUBTRACT = (cast(int, np.int64(number)) for number in (0, 1, -1))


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
