"""Adds up weighted arrays in fixed point, so that the sum does not depend on their order.

Each array is scaled by a power of two that follows from its own largest value, and rounded to
integers. Arrays with the same scale share a bin, in which they are added, and can be taken out,
exactly. A value that is too small to keep its type's precision at that scale is set aside.
"""

import math
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from umbel.arrays import Floats

_BIN_BITS = 8  # scales are this far apart, so that a round's replies share one or two
_MAX_SIZE = 2.0**200  # of a value or a weight, so that no step leaves float64's range
_MAX_SHARE_ASIDE = 1 / 16
_BLOCK = 1 << 18  # values at a time
# Added to this, a float is rounded to an integer, which then stands in the low bits of the result.
# That takes half the time of numpy's conversion.
_OFFSET = 1.5 * 2.0**52
_OFFSET_BITS = np.float64(_OFFSET).view(np.int64)


class SmallValues(NamedTuple):
    """The values of an array that a sum has left out."""

    indices: NDArray[np.intp]
    values: NDArray[Any]


class Scaling(NamedTuple):
    """How one weighted array goes into a sum."""

    exponent: int | None
    """An integer in the sum stands for 2 to this power. None if there are only zeros to add."""
    small: SmallValues | None


def bits_for(count: int) -> int:
    """Return how many bits each of `count` terms may have, for their sum to fit in an int64."""
    return min(50, 62 - count.bit_length())


class FixedPointSum:
    """The weighted sum of flat arrays that have one size and one type of float."""

    def __init__(self, size: int, item_bytes: int, bits: int) -> None:
        self._size = size
        self._item_bytes = item_bytes
        self._bits = bits
        self._precision = np.finfo(f"f{item_bytes}").nmant + 1
        self._words = 2 if item_bytes > 4 else 1  # a float64 has too many bits for one integer
        self._bins: dict[int, NDArray[np.int64]] = {}
        self._counts: Counter[int] = Counter()
        """How often each bin has been added to, and so holds `_OFFSET_BITS`."""

    def scaling_of(self, values: NDArray[Any], weight: float) -> Scaling | None:
        """Choose an array's scale, or return None if fixed point does not suit the array."""
        lows, largest = [], 0.0
        for block in self._blocks():
            sizes = _sizes_of(values[block])
            if not math.isfinite(high := float(sizes.max())):
                return None
            lows.append((block, float(sizes.min())))
            largest = max(largest, high)
        if not largest or not weight:
            return Scaling(None, None)
        if not (1 / _MAX_SIZE < largest < _MAX_SIZE and 1 / _MAX_SIZE < weight < _MAX_SIZE):
            return None
        exponent = -(-math.frexp(weight * largest)[1] // _BIN_BITS) * _BIN_BITS - self._bits
        last_bit = exponent - (self._words - 1) * self._bits
        limit = math.ldexp(1, last_bit + self._precision) / weight
        if not (found := [_below(values, block, limit) for block, low in lows if low < limit]):
            return Scaling(exponent, None)
        indices = np.concatenate(found)
        if len(indices) > _MAX_SHARE_ASIDE * self._size:
            return None
        return Scaling(exponent, SmallValues(indices, values[indices]) if len(indices) else None)

    def growth_bytes(self, scaling: Scaling) -> int:
        """Return how much memory it would take to add an array with this scaling."""
        is_new = scaling.exponent is not None and scaling.exponent not in self._bins
        return 8 * self._words * self._size if is_new else 0

    def add(self, values: NDArray[Any], weight: float, scaling: Scaling) -> None:
        """Add `weight * values`, but for its small values. The opposite weight takes it out."""
        if (exponent := scaling.exponent) is None:
            return
        if exponent not in self._bins:
            self._bins[exponent] = np.zeros((self._words, self._size), np.int64)
        words, factor = self._bins[exponent], math.ldexp(weight, -exponent)
        self._counts[exponent] += 1
        for block in self._blocks():
            for place, integers in enumerate(self._round(values[block], factor)):
                words[place, block] += integers
        if small := scaling.small:
            for place, integers in enumerate(self._round(small.values, factor)):
                words[place, small.indices] -= integers - _OFFSET_BITS

    def blank(self) -> "FixedPointSum":
        """Return an empty sum of the same kind."""
        return FixedPointSum(self._size, self._item_bytes, self._bits)

    def merge(self, other: "FixedPointSum") -> None:
        """Add another sum, which must not be used afterwards."""
        self._counts.update(other._counts)
        for exponent, words in other._bins.items():
            if exponent in self._bins:
                self._bins[exponent] += words
            else:
                self._bins[exponent] = np.require(words, requirements="W")  # Ray's are not

    def add_to(self, target: Floats, divisor: float) -> None:
        """Add the sum over `divisor` to `target`, without the small values."""
        for exponent, words in sorted(self._bins.items()):
            offsets = np.array([self._counts[exponent]]) * _OFFSET_BITS  # wraps as the words have
            for place, word in enumerate(words):
                target += (word - offsets) / math.ldexp(divisor, place * self._bits - exponent)

    def _round(self, values: NDArray[Any], factor: float) -> list[NDArray[np.int64]]:
        """Return the words of `factor * values`, with `_OFFSET_BITS` added, for use at once."""
        scaled = _scratch.of(len(values), np.dtype(np.float64))
        scaled[:] = values
        scaled *= factor
        if self._words == 1:
            scaled += _OFFSET
            return [scaled.view(np.int64)]
        whole = scaled + _OFFSET
        fraction = (scaled - (whole - _OFFSET)) * 2.0**self._bits + _OFFSET
        return [whole.view(np.int64), fraction.view(np.int64)]

    def _blocks(self) -> Iterator[slice]:
        return (slice(start, start + _BLOCK) for start in range(0, self._size, _BLOCK))


def _below(values: NDArray[Any], block: slice, limit: float) -> NDArray[np.intp]:
    """Return the indices of a block's values that are smaller than `limit`, but not zero."""
    sizes = _sizes_of(values[block])
    indices = np.flatnonzero(sizes < limit)
    return indices[sizes[indices] > 0] + block.start  # type: ignore[no-any-return]


def _sizes_of(values: NDArray[Any]) -> NDArray[Any]:
    sizes: NDArray[Any] = np.abs(values, out=_scratch.of(len(values), values.dtype))
    return sizes


class _Scratch(threading.local):
    """Memory for a step's result. A new array's pages would take as long to fill as the step."""

    def __init__(self) -> None:
        self._memory = np.empty(_BLOCK)

    def of(self, size: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        return np.ndarray(size, dtype, self._memory if size <= _BLOCK else None)


_scratch = _Scratch()
