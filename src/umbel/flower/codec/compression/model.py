"""Compresses the arrays of a message to train, to 8 bits a value.

Each value goes to its nearest level. So all clients get the same bytes, which are made once, and a
new aggregator that repeats a round makes the same bytes again. The errors do not add up, since the
server's model keeps its full precision.
"""

import math
import struct
from typing import Any

import numpy as np
from flwr.app import RecordDict
from numpy.typing import NDArray

from umbel.flower.codec.compression import payloads, vectors
from umbel.flower.codec.compression.scheme import CompressionScheme
from umbel.flower.codec.compression.vectors import PayloadError

_SCHEME = CompressionScheme(bits=8)


class ModelCodec:
    """Remembers its results for the last message, since the next mostly has the same arrays.

    They are kept by the id of the bytes that went in, which are held so that the id stays theirs.
    """

    def __init__(self) -> None:
        self._encoded: dict[int, tuple[bytes, bytes | None]] = {}
        self._decoded: dict[int, tuple[bytes, bytes]] = {}

    def compress(self, content: RecordDict) -> RecordDict | None:
        """The content as it travels, or None if it has no array to compress."""
        arrays, known, encoded = payloads.arrays_by_place(content), self._encoded, {}
        sealed = {}
        for place, values in payloads.compressible(arrays).items():
            data = arrays[place].data
            entry = encoded[id(data)] = known.get(id(data)) or (data, _encode(values))
            if entry[1]:
                sealed[place] = payloads.seal(arrays[place], entry[1])
        self._encoded = encoded
        return payloads.with_arrays(content, sealed) if sealed else None

    def decompress(self, content: RecordDict) -> RecordDict:
        """The content as the ClientApp gets it. Raises `PayloadError`."""
        known, decoded, unsealed = self._decoded, {}, {}
        for place, array in payloads.arrays_by_place(content).items():
            if payloads.is_compressed(array):
                data = array.data
                entry = decoded[id(data)] = known.get(id(data)) or (data, _decode(data))
                unsealed[place] = payloads.unseal(array, entry[1])
        self._decoded = decoded
        return payloads.with_arrays(content, unsealed)


def guess_wire_bytes(model_bytes: int, scheme: CompressionScheme | None) -> tuple[int, int]:
    """What a model of this size takes on its way down and up, if it is all float32."""
    if not scheme:
        return model_bytes, model_bytes
    count = model_bytes // 4
    return vectors.encoded_bytes(_SCHEME, count), vectors.encoded_bytes(scheme, count)


def _encode(values: NDArray[Any]) -> bytes | None:
    """The number of dimensions, the shape and the values. None if any is not finite in float32."""
    with np.errstate(over="ignore"):
        flat = values.astype(np.float32, copy=False).reshape(-1)
    if not np.isfinite(flat).all():  # as in a mask
        return None
    shape = struct.pack(f"<B{values.ndim}Q", values.ndim, *values.shape)
    body = vectors.encode(_SCHEME, flat, None)
    return payloads.payload_of(values.dtype, shape + body)


def _decode(payload: bytes) -> bytes:
    """A shape is believed only if the payload has a byte for each of its values."""
    dtype, body = payloads.open_payload(payload)
    try:
        layout = struct.Struct(f"<x{body[0]}Q")
        shape = layout.unpack_from(body)
        if not 0 < math.prod(shape) < len(body):
            raise PayloadError("has a shape that does not suit its size")
        values = vectors.decode(_SCHEME, body[layout.size :], math.prod(shape)).reshape(shape)
    except PayloadError:
        raise
    except (IndexError, ValueError, struct.error):  # it ends early, or has too many dimensions
        raise PayloadError("has no valid shape") from None
    return payloads.npy_bytes(values, dtype)
