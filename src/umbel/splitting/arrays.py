"""The kinds of array that this package passes around."""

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
    """For many small products. On a busy machine, threads that wait for each other take ages."""
    with threadpool_limits(1, "blas"):
        yield
