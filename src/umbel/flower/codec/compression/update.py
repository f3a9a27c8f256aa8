"""Compresses the arrays of a reply, as their differences from the arrays that the client got.

The client subtracts the model as it has decoded it, and the server adds the difference to the model
in full precision. So the rounding on the way down never gets into the server's model.
"""

import math
import struct
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from flwr.app import Array, RecordDict
from numpy.typing import NDArray

from umbel.flower.codec.compression import payloads, vectors
from umbel.flower.codec.compression.payloads import Place
from umbel.flower.codec.compression.scheme import CompressionScheme
from umbel.flower.codec.compression.vectors import PayloadError, Vector

Residuals = Mapping[Place, Vector]
"""For each array of a reply, what the client has yet to send of its earlier updates."""

MAX_USES = 4
"""How many arrays of a reply may refer to one that was sent. It bounds a reply's decoded size."""

# Which of the message's arrays has this one's shape, whether the values are a difference from it,
# and whether the client's array had no negative value.
_HEADER = struct.Struct("<I??")


class _Change(NamedTuple):
    """One way to express an array of a reply."""

    squared_norm: float
    base: int
    is_difference: bool
    values: Vector


def compress_update(
    reply: RecordDict,
    received: RecordDict,
    scheme: CompressionScheme,
    residuals: Residuals,
    random: np.random.PCG64,
) -> tuple[RecordDict, Residuals]:
    """Return the reply as it travels, and the residuals that the client must keep.

    An array is compressed if the `received` content has one with its key and its shape. One with
    NaN or infinity travels as it is, for screening to find, and no residual then changes.
    """
    arrays, bases = payloads.arrays_by_place(reply), _bases_by_key(received)
    sealed, kept, uses, is_finite = {}, dict(residuals), Counter[int](), True
    for place, values in payloads.compressible(arrays).items():
        alike = {
            index: base
            for index, base in bases.get(place[1], {}).items()
            if base.shape == values.shape and uses[index] < MAX_USES
        }
        if not alike:
            continue
        if not (change := _smallest_change(values, alike)):
            is_finite = False
            continue
        uses[change.base] += 1
        owed = residuals.get(place)
        due = change.values if owed is None or owed.size != values.size else change.values + owed
        body = vectors.encode(scheme, due, random)
        if scheme.is_sparse:
            kept[place] = due - vectors.decode(scheme, body, due.size)
        header = _HEADER.pack(change.base, change.is_difference, values.min() >= 0)
        sealed[place] = payloads.seal(
            arrays[place], payloads.payload_of(values.dtype, header + body)
        )
    return payloads.with_arrays(reply, sealed), kept if is_finite else residuals


def decompress_update(reply: RecordDict, sent: RecordDict, scheme: CompressionScheme) -> RecordDict:
    """Return the reply in full precision, given the content that was `sent`, before compression.

    Raises:
        PayloadError: The reply is damaged, or would unpack to more than a reply may.
    """
    bases, uses, unsealed = list(payloads.arrays_by_place(sent).values()), Counter[int](), {}
    for place, array in payloads.arrays_by_place(reply).items():
        if payloads.is_compressed(array):
            unsealed[place] = payloads.unseal(array, _decode(array.data, bases, uses, scheme))
    return payloads.with_arrays(reply, unsealed)


def _bases_by_key(received: RecordDict) -> dict[str, dict[int, NDArray[Any]]]:
    """The float arrays by their key, since a reply may name its record otherwise, and by index."""
    bases: dict[str, dict[int, NDArray[Any]]] = {}
    for index, ((_, key), array) in enumerate(payloads.arrays_by_place(received).items()):
        if (values := payloads.floats_of(array)) is not None:
            bases.setdefault(key, {})[index] = values
    return bases


def _smallest_change(values: NDArray[Any], bases: Mapping[int, NDArray[Any]]) -> _Change | None:
    """The array's difference from the nearest base, or the array itself if zero is nearer.

    The error of rounding grows with what is rounded. An app may reply with gradients or with
    differences of its own, which the error of a difference from the model would drown.
    """

    def change(base: int, is_difference: bool, array: NDArray[Any]) -> _Change:
        flat = array.astype(np.float32, copy=False).reshape(-1)
        return _Change(float(np.dot(flat, flat)), base, is_difference, flat)

    with np.errstate(all="ignore"):
        changes = [
            change(index, True, np.subtract(values, base, dtype=np.result_type(values, base, "f")))
            for index, base in bases.items()
        ]
        changes.append(change(min(bases), False, values))
    finite = (change for change in changes if math.isfinite(change.squared_norm))
    return min(finite, key=lambda change: change.squared_norm, default=None)


def _decode(
    payload: bytes, bases: list[Array], uses: Counter[int], scheme: CompressionScheme
) -> bytes:
    """The size of the result is that of an array which the server has sent."""
    dtype, body = payloads.open_payload(payload)
    if len(body) < _HEADER.size:
        raise PayloadError("ends early")
    index, is_difference, is_nonnegative = _HEADER.unpack_from(body)
    base = payloads.floats_of(bases[index]) if index < len(bases) else None
    if base is None or not base.size:
        raise PayloadError("refers to no array of the model")
    uses[index] += 1
    if uses[index] > MAX_USES:
        raise PayloadError(f"is one of more than {MAX_USES} for the same array of the model")
    values = vectors.decode(scheme, body[_HEADER.size :], base.size).reshape(base.shape)
    with np.errstate(all="ignore"):
        values = base + values if is_difference else values
    return payloads.npy_bytes(np.maximum(values, 0) if is_nonnegative else values, dtype)
