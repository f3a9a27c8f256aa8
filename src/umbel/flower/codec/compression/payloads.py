"""A compressed array in a message: a Flower `Array` whose `stype` has a prefix.

Its bytes are a CRC-32 of the rest, a letter for the type of its values, and a body. Its `dtype`,
its `shape` and the rest of its `stype` stay as the app has given them.
"""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, RecordDict
from numpy.typing import NDArray

from umbel.flower.codec.arrays import header_for, values_of
from umbel.flower.codec.compression.vectors import BLOCK, PayloadError
from umbel.flower.patches.internals import new_array

Place = tuple[str, str]
"""Where an array is in a content: the name of its record, and its key in that."""

_PREFIX = "umbel.compressed:"
_CHECKSUM_BYTES = 4
_FLOATS = {letter.encode(): np.dtype(letter) for letter in "efd"}
_MAX_EXACT_VECTOR = 8192


def arrays_by_place(content: RecordDict) -> dict[Place, Array]:
    """All of a content's arrays, in order."""
    records = ((name, r) for name, r in content.items() if isinstance(r, ArrayRecord))
    return {(name, key): array for name, record in records for key, array in record.items()}


def with_arrays(content: RecordDict, new: Mapping[Place, Array]) -> RecordDict:
    """A content with these arrays replaced. It shares everything else with `content`."""
    changed, result = {name for name, _ in new}, RecordDict()
    for name, record in content.items():
        result[name] = record
        if name in changed and isinstance(record, ArrayRecord):
            result[name] = arrays = ArrayRecord()
            for key, array in record.items():
                arrays[key] = new.get((name, key), array)
    return result


def floats_of(array: Array) -> NDArray[Any] | None:
    """An array's values, which must not be changed, if they are floats of 16, 32 or 64 bits."""
    values = values_of(array.data)
    return values if values is not None and values.dtype in _FLOATS.values() else None


def compressible(arrays: Mapping[Place, Array]) -> dict[Place, NDArray[Any]]:
    """The values of the arrays that are worth compressing, and that can bear it.

    A vector that is small beside the rest is a bias, or a norm layer's scale or statistics. It
    costs few bytes, and a variance that is rounded to zero would ruin the layer. The legacy API has
    no names, so only the shape can tell.
    """
    floats = {place: v for place, array in arrays.items() if (v := floats_of(array)) is not None}
    largest = max((values.size for values in floats.values()), default=0)
    longest_exact = min(_MAX_EXACT_VECTOR, largest // 2)
    return {
        place: values
        for place, values in floats.items()
        if values.size >= BLOCK and not (values.ndim == 1 and values.size <= longest_exact)
    }


def is_compressed(array: Array) -> bool:
    """Whether an array is marked as one that `seal` has made."""
    return array.stype.startswith(_PREFIX)


def payload_of(dtype: np.dtype[Any], body: bytes) -> bytes:
    """The bytes of a compressed array."""
    checked = dtype.char.encode() + body
    return zlib.crc32(checked).to_bytes(_CHECKSUM_BYTES, "little") + checked


def open_payload(payload: bytes) -> tuple[np.dtype[Any], memoryview]:
    """Undo `payload_of`, or raise `PayloadError`."""
    checked = memoryview(payload)[_CHECKSUM_BYTES:]
    if zlib.crc32(checked).to_bytes(_CHECKSUM_BYTES, "little") != payload[:_CHECKSUM_BYTES]:
        raise PayloadError("fails its checksum")
    if (dtype := _FLOATS.get(bytes(checked[:1]))) is None:
        raise PayloadError("is of no known type")
    return dtype, checked[1:]


def seal(array: Array, payload: bytes) -> Array:
    """The array that travels in place of this one."""
    return new_array(array.dtype, array.shape, _PREFIX + array.stype, payload)


def unseal(array: Array, data: bytes) -> Array:
    """The ordinary array for a compressed one, given its decoded `.npy` bytes."""
    return new_array(array.dtype, array.shape, array.stype.removeprefix(_PREFIX), data)


def npy_bytes(values: NDArray[Any], dtype: np.dtype[Any]) -> bytes:
    """Serialize values as Flower does."""
    with np.errstate(over="ignore"):  # screening finds the infinity
        flat = np.ascontiguousarray(values, dtype).reshape(-1)
    return b"".join([header_for(dtype, values.shape)[0], flat.data])
