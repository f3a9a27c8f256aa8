"""How the searches are compiled, and the few tools that compiled code needs."""

from collections.abc import Callable
from typing import TypeVar, cast

import numpy as np
from numba import njit

from umbel.splitting.arrays import Ints

_Function = TypeVar("_Function", bound=Callable[..., object])


def compiled(function: _Function) -> _Function:
    """Compile on first use, and keep the machine code on disk if there is a place for it."""
    try:
        return cast(_Function, njit(cache=True, error_model="numpy")(function))
    except RuntimeError:
        return cast(_Function, njit(error_model="numpy")(function))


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
