"""Lays out a node's buffers in one array, so that those which are alive together do not overlap."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Lifetime(NamedTuple):
    """A buffer of `size` values, which is in use from step `start` to `stop`, both included."""

    size: int
    start: int
    stop: int


def allocate(buffers: Sequence[Lifetime]) -> tuple[list[int], int]:
    """Return each buffer's offset, and the size of the array.

    It takes the better of two orders. The order of time is ideal for a chain of layers, whose
    buffers then alternate between the two ends of the array. The order of size suits branches.
    """
    peak = max(
        (sum(b.size for b in buffers if b.start <= a.start <= b.stop) for a in buffers), default=0
    )
    numbers = range(len(buffers))
    by_time = sorted(numbers, key=lambda number: buffers[number].start)
    by_size = sorted(numbers, key=lambda number: -buffers[number].size)
    return min((_place(buffers, order, peak) for order in (by_time, by_size)), key=lambda r: r[1])


def _place(buffers: Sequence[Lifetime], order: Iterable[int], peak: int) -> tuple[list[int], int]:
    """Put each buffer at the start, or else so that it ends at `peak`, or else in the first gap."""
    offsets: dict[int, int] = {}
    for number in order:
        size, start, stop = buffers[number]
        taken = [
            (offset, offset + buffers[other].size)
            for other, offset in offsets.items()
            if buffers[other].start <= stop and start <= buffers[other].stop
        ]
        offsets[number] = next(
            offset
            for offset in (0, peak - size, *sorted(end for _, end in taken))
            if all(offset + size <= begin or end <= offset for begin, end in taken)
        )
    placed = [offsets[number] for number in range(len(buffers))]
    return placed, max((at + b.size for at, b in zip(placed, buffers, strict=True)), default=0)
