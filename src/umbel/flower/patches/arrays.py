"""Faster conversions between Flower's `Array` and numpy, with the same results.

Flower calls `np.save` and `np.load`, which write or parse a header every time and copy the data
twice. That is a tenth of a small client's call, and most of FedAvg on the server. These conversions
use cached headers, and copy once.
"""

from typing import Any

import numpy as np
from flwr.app import Array
from numpy.typing import NDArray

from umbel.flower.codec.arrays import NUMERIC_KINDS, header_for, view_of
from umbel.flower.patches.internals import SType, new_array

stock_to_numpy = Array.numpy
stock_from_numpy = Array.from_numpy_ndarray


def patch_array_conversions() -> None:
    """Replace Flower's two conversions with the faster ones."""
    Array.numpy = to_numpy  # type: ignore[method-assign,assignment]
    Array.from_numpy_ndarray = staticmethod(from_numpy)  # type: ignore[method-assign]


def to_numpy(array: Array) -> NDArray[Any]:
    """Convert to a new, writable numpy array. Unusual arrays are left to Flower."""
    view = view_of(array.data) if array.stype == SType.NUMPY else None
    return stock_to_numpy(array) if view is None else view.copy()


def from_numpy(ndarray: NDArray[Any]) -> Array:
    """Convert to an `Array` with exactly the bytes that Flower would give it."""
    is_plain = type(ndarray) is np.ndarray and ndarray.dtype.kind in NUMERIC_KINDS
    if not (is_plain and ndarray.flags.c_contiguous and ndarray.size):
        return stock_from_numpy(ndarray)
    header, name = header_for(ndarray.dtype, ndarray.shape)
    return new_array(name, ndarray.shape, SType.NUMPY, b"".join((header, ndarray.data)))
