"""Reads arrays in numpy's `.npy` format without copying them, and summarizes their values.

An `.npy` header is Python source, which is slow to parse and to write. A model has few distinct
headers, so they are cached.
"""

import io
import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

NUMERIC_KINDS = "biufc"
"""numpy's letters for booleans, signed and unsigned integers, floats and complex numbers."""

_MAGIC = npy.magic(1, 0)
_MAX_CACHED_HEADERS = 4096


class ArraySummary(NamedTuple):
    """What screening needs to know about an array, from one pass over its values."""

    shape: tuple[int, ...] | None
    """None if the array does not hold numbers in numpy's format."""
    is_finite: bool
    kind: str
    """numpy's letter for the type, such as "f". Empty if the array does not hold numbers."""
    item_bytes: int
    norm: float
    """The Euclidean norm of the finite values."""


def view_of(data: bytes) -> NDArray[Any] | None:
    """Return a read-only view of `.npy` bytes, or None unless they hold numbers in C order."""
    if type(data) is bytes and data.startswith(_MAGIC):
        start = len(_MAGIC) + 2 + int.from_bytes(data[len(_MAGIC) : len(_MAGIC) + 2], "little")
        if layout := _read_header(data[:start]):
            shape, dtype, size = layout
            if len(data) - start == size:
                return np.ndarray(shape, dtype, data, start)
    return None


def values_of(data: bytes) -> NDArray[Any] | None:
    """Return an array's values, which must not be changed, or None if they are not `.npy` bytes.

    An array from the legacy API has no shape and can have any `stype`, so only its bytes are read.
    """
    view = view_of(data)
    if view is not None or bytes(data[: len(npy.MAGIC_PREFIX)]) != npy.MAGIC_PREFIX:
        return view
    try:
        values: NDArray[Any] = np.load(io.BytesIO(data), allow_pickle=False)
    except (ValueError, EOFError, MemoryError):  # a header can claim any size
        return None
    return values


def summarize_bytes(data: bytes) -> ArraySummary:
    """Summarize a serialized array."""
    return summarize_values(values_of(data))


def summarize_values(values: NDArray[Any] | None) -> ArraySummary:
    """Summarize a numpy array. None stands for an array in another format."""
    if values is None or values.dtype.kind not in NUMERIC_KINDS:
        return ArraySummary(None, True, "", 0, 0.0)
    norm, is_finite = norm_of(values)
    return ArraySummary(values.shape, is_finite, values.dtype.kind, values.itemsize, norm)


def norm_of(values: NDArray[Any]) -> tuple[float, bool]:
    """Return the Euclidean norm of the finite values, and whether all the values are finite."""
    if values.dtype.char not in "fdFD":
        values = values.astype(np.promote_types(values.dtype, np.float32))
    if math.isfinite(squares := float(np.vdot(values, values).real)):
        return math.sqrt(squares), True
    finite = np.abs(values[np.isfinite(values)])
    largest = finite.max(initial=0)  # the squares may have overflowed
    norm = float(largest) * float(np.linalg.norm(finite / largest)) if largest else 0.0
    return norm, finite.size == values.size


@lru_cache(_MAX_CACHED_HEADERS)
def _read_header(header: bytes) -> tuple[tuple[int, ...], np.dtype[Any], int] | None:
    """Return the shape, the type and the size in bytes, or None unless a view can be made."""
    try:
        shape, is_fortran, dtype = npy.read_array_header_1_0(io.BytesIO(header[len(_MAGIC) :]))
    except ValueError:
        return None
    if is_fortran or dtype.kind not in NUMERIC_KINDS:
        return None
    return shape, dtype, math.prod(shape) * dtype.itemsize


@lru_cache(_MAX_CACHED_HEADERS)
def header_for(dtype: np.dtype[Any], shape: tuple[int, ...]) -> tuple[bytes, str]:
    """Return the `.npy` header for an array in C order, and the name of its type."""
    buffer = io.BytesIO()
    fields = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(buffer, fields)
    return buffer.getvalue(), str(dtype)
