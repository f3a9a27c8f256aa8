"""Turns a vector of finite float32 values into fewer bytes, and back.

The length of the bytes follows from the scheme and the number of values alone. A decoder is given
both by its caller, so nothing in the bytes can make it allocate.
"""

import numpy as np
from numpy.typing import NDArray

from umbel.flower.codec.compression.scheme import CompressionScheme

Vector = NDArray[np.float32]

BLOCK = 256
"""This many neighbouring values share a scale."""

_SCALE = np.dtype("<f4")


class PayloadError(ValueError):
    """Compressed bytes cannot be decoded. The message completes "a compressed array that ..."."""


def encoded_bytes(scheme: CompressionScheme, count: int) -> int:
    """The length of what `encode` makes of `count` values."""
    kept = scheme.kept_of(count)
    return _rounded_bytes(kept, scheme.bits) + (
        _index_bytes(kept, count) if scheme.is_sparse else 0
    )


def encode(scheme: CompressionScheme, values: Vector, random: np.random.PCG64 | None) -> bytes:
    """Compress the values. They are rounded at random, or else to the nearest level."""
    if not scheme.is_sparse:
        return _round(values, scheme.bits, random)
    indices = _largest(values, scheme.kept_of(values.size))
    return _pack_indices(indices, values.size) + _round(values[indices], scheme.bits, random)


def decode(scheme: CompressionScheme, data: bytes | memoryview, count: int) -> Vector:
    """Return a new vector of `count` values, or raise `PayloadError`."""
    if len(data) != (expected := encoded_bytes(scheme, count)):
        raise PayloadError(f"has {len(data):,} bytes where {expected:,} are due")
    if not scheme.is_sparse:
        return _unround(data, count, scheme.bits)
    kept = scheme.kept_of(count)
    split = _index_bytes(kept, count)
    values = np.zeros(count, np.float32)
    values[_unpack_indices(data[:split], kept, count)] = _unround(data[split:], kept, scheme.bits)
    return values


def _divide_up(count: int, size: int) -> int:
    return -(-count // size)


def _steps(bits: int) -> int:
    """The steps between zero and a block's largest magnitude. Zero itself is a level."""
    return (1 << bits - 1) - 1


def _rounded_bytes(count: int, bits: int) -> int:
    return _divide_up(count, BLOCK) * _SCALE.itemsize + _divide_up(count * bits, 8)


def _as_blocks(values: NDArray[np.float32 | np.uint8]) -> Vector:
    """A float32 copy with a row for each block, filled up with zeros."""
    blocks = np.empty(_divide_up(values.size, BLOCK) * BLOCK, np.float32)
    blocks[: values.size], blocks[values.size :] = values, 0
    return blocks.reshape(-1, BLOCK)


def _round(values: Vector, bits: int, random: np.random.PCG64 | None) -> bytes:
    """With `random`, a value goes up or down with the odds that make it right on average (QSGD)."""
    blocks = _as_blocks(values)
    scales = np.abs(blocks).max(axis=1, keepdims=True)
    blocks /= np.where(scales > 0, scales, np.float32(1))
    blocks *= _steps(bits)
    blocks += _steps(bits)
    blocks += _uniform(random, blocks.size).reshape(blocks.shape) if random else np.float32(0.5)
    codes = blocks.astype(np.uint8).ravel()
    packed = codes[0::2] | codes[1::2] << 4 if bits == 4 else codes
    return b"".join([scales.astype(_SCALE).data, packed[: _divide_up(values.size * bits, 8)].data])


def _uniform(random: np.random.PCG64, count: int) -> Vector:
    """Draw from [0, 1) in 16 bits. Adding that to a level is exact, so a level stays as it is."""
    # Unlike a `Generator`, the raw stream is the same in every version of numpy.
    draws = random.random_raw(count // 4).astype("<u8", copy=False).view("<u2")
    uniform: Vector = np.multiply(draws, np.float32(2**-16), dtype=np.float32)
    return uniform


def _unround(data: bytes | memoryview, count: int, bits: int) -> Vector:
    scales = np.frombuffer(data, _SCALE, _divide_up(count, BLOCK))
    codes = np.frombuffer(data, np.uint8, offset=scales.nbytes)
    if bits == 4:
        pairs, codes = codes, np.empty(2 * codes.size, np.uint8)
        codes[0::2], codes[1::2] = pairs & 15, pairs >> 4
    if not np.isfinite(scales).all() or scales.min() < 0 or codes.max() > 2 * _steps(bits):
        raise PayloadError("has a scale or a value out of range")
    blocks = _as_blocks(codes[:count])
    blocks -= _steps(bits)
    blocks /= _steps(bits)
    blocks *= scales[:, None]
    return blocks.ravel()[:count]


def _largest(values: Vector, kept: int) -> NDArray[np.intp]:
    """The ascending indices of the largest magnitudes. A tie goes to the first, on any machine."""
    sizes = np.abs(values)
    least = np.partition(sizes, values.size - kept)[values.size - kept]
    is_kept = sizes > least
    is_kept[np.flatnonzero(sizes == least)[: kept - np.count_nonzero(is_kept)]] = True
    return np.flatnonzero(is_kept)


def _index_bytes(kept: int, count: int) -> int:
    return kept + _divide_up(kept + (count >> 8), 8)


def _pack_indices(indices: NDArray[np.intp], count: int) -> bytes:
    """Elias-Fano coding: each index's low byte, and then the rises of the rest, in unary."""
    marks = np.zeros(indices.size + (count >> 8), np.bool_)
    marks[(indices >> 8) + np.arange(indices.size)] = True
    return (indices & 255).astype(np.uint8).tobytes() + np.packbits(marks).tobytes()


def _unpack_indices(data: bytes | memoryview, kept: int, count: int) -> NDArray[np.intp]:
    marks = np.flatnonzero(np.unpackbits(np.frombuffer(data, np.uint8, offset=kept)))
    if marks.size != kept:
        raise PayloadError(f"has {marks.size:,} indices where {kept:,} are due")
    indices: NDArray[np.intp] = (marks - np.arange(kept)) << 8 | np.frombuffer(data, np.uint8, kept)
    if indices[-1] >= count or (indices[1:] <= indices[:-1]).any():
        raise PayloadError("has indices out of range or out of order")
    return indices
