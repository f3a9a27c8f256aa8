"""The array types of this package.

Unlike those of `umbel.arrays` they allow any width, because weights are stored in 32 bits and node
numbers in 16, while sums are computed in 64.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Limit BLAS to one thread, for code that multiplies many small matrices.

    On a busy machine, BLAS threads spend far longer waiting for each other than computing.
    """
    with threadpool_limits(1, "blas"):
        yield
