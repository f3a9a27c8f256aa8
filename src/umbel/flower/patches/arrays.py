"""Faster conversions between Flower's `Array` and numpy, with the same results.

Flower calls `np.save` and `np.load`, which write and parse a header as Python source every time
and copy the data twice. A model has few distinct headers, so they are remembered here. For a small
client that is a tenth of its call, and for the server most of FedAvg.
"""

import io
import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from flwr.app import Array, ArrayRecord, RecordDict
from flwr.common.constant import SType
from numpy.lib import format as npy
from numpy.typing import NDArray

_MAGIC = npy.magic(1, 0)
_PLAIN_KINDS = "biufc"
_HEADERS = 4096

stock_to_numpy = Array.numpy
stock_from_numpy = Array.from_numpy_ndarray


class Facts(NamedTuple):
    """What screening asks of an array."""

    shape: tuple[int, ...] | None
    """None if it is not numbers in numpy's format."""
    is_finite: bool
    kind: str
    """numpy's letter for its type, such as "f". Empty if it is not numbers."""
    item_bytes: int
    norm: float
    """The Euclidean norm of its finite values."""


def install_fast_arrays() -> None:
    """Put the two conversions in place of Flower's."""
    Array.numpy = to_numpy  # type: ignore[method-assign,assignment]
    Array.from_numpy_ndarray = staticmethod(from_numpy)  # type: ignore[method-assign]


def arrays_in(content: RecordDict) -> dict[str, ArrayRecord]:
    """Its `array_records`. Flower's view is slow, and is a cycle that keeps the arrays alive."""
    return {name: record for name, record in content.items() if isinstance(record, ArrayRecord)}


def new_array(dtype: str, shape: tuple[int, ...], stype: str, data: bytes) -> Array:
    """An `Array`, without the constructor, which spends its time telling overloads apart."""
    array = Array.__new__(Array)
    vars(array).update(dtype=dtype, shape=shape, stype=stype, data=data, _is_dirty=True)
    return array


def to_numpy(array: Array) -> NDArray[Any]:
    """A new, writable numpy array. Whatever is unusual is left to Flower."""
    view = _view(array.data) if array.stype == SType.NUMPY else None
    return stock_to_numpy(array) if view is None else view.copy()


def values_of(data: bytes) -> NDArray[Any] | None:
    """An array's values, not to be written to, or None if they are not in numpy's format.

    A legacy array carries no shape and any `stype`, so the bytes themselves are asked.
    """
    view = _view(data)
    if view is not None or bytes(data[: len(npy.MAGIC_PREFIX)]) != npy.MAGIC_PREFIX:
        return view
    try:
        values: NDArray[Any] = np.load(io.BytesIO(data), allow_pickle=False)
    except (ValueError, EOFError):
        return None
    return values


def facts_of(data: bytes) -> Facts:
    """Look at all the values of a serialised array."""
    return facts_of_values(values_of(data))


def facts_of_values(values: NDArray[Any] | None) -> Facts:
    """Look at all of an array's values."""
    if values is None or values.dtype.kind not in _PLAIN_KINDS:
        return Facts(None, True, "", 0, 0.0)
    norm, is_finite = norm_of(values)
    return Facts(values.shape, is_finite, values.dtype.kind, values.itemsize, norm)


def norm_of(values: NDArray[Any]) -> tuple[float, bool]:
    """The Euclidean norm of the finite values, and whether all are finite. Usually one pass."""
    if values.dtype.char not in "fdFD":
        values = values.astype(np.promote_types(values.dtype, np.float32))
    if math.isfinite(squares := float(np.vdot(values, values).real)):
        return math.sqrt(squares), True
    finite = np.abs(values[np.isfinite(values)])
    largest = finite.max(initial=0)  # the squares may have overflowed
    norm = float(largest) * float(np.linalg.norm(finite / largest)) if largest else 0.0
    return norm, finite.size == values.size


def _view(data: bytes) -> NDArray[Any] | None:
    if type(data) is bytes and data.startswith(_MAGIC):
        start = len(_MAGIC) + 2 + int.from_bytes(data[len(_MAGIC) : len(_MAGIC) + 2], "little")
        if layout := _read_header(data[:start]):
            shape, dtype, size = layout
            if len(data) - start == size:
                return np.ndarray(shape, dtype, data, start)
    return None


def from_numpy(ndarray: NDArray[Any]) -> Array:
    """An `Array` with the very bytes that Flower would give it."""
    is_plain = type(ndarray) is np.ndarray and ndarray.dtype.kind in _PLAIN_KINDS
    if not (is_plain and ndarray.flags.c_contiguous and ndarray.size):
        return stock_from_numpy(ndarray)
    header, name = _write_header(ndarray.dtype, ndarray.shape)
    return new_array(name, ndarray.shape, SType.NUMPY, b"".join((header, ndarray.data)))


@lru_cache(_HEADERS)
def _read_header(header: bytes) -> tuple[tuple[int, ...], np.dtype[Any], int] | None:
    try:
        shape, is_fortran, dtype = npy.read_array_header_1_0(io.BytesIO(header[len(_MAGIC) :]))
    except ValueError:
        return None
    if is_fortran or dtype.kind not in _PLAIN_KINDS:
        return None
    return shape, dtype, math.prod(shape) * dtype.itemsize


@lru_cache(_HEADERS)
def _write_header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> tuple[bytes, str]:
    buffer = io.BytesIO()
    fields = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(buffer, fields)
    return buffer.getvalue(), str(dtype)
