"""Makes the weighted mean of a round's replies, from whatever partial sums the workers have made.

The mean depends on the replies alone. A reply that no sum holds is added here, and one that the
strategy does not get is taken out again. So a lost sum costs only time, and a cluster, whose
clients add up nothing, gets the simulator's bits.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import NDArray

from umbel.flower.codec.arrays import values_of
from umbel.flower.codec.content import is_valid_weight
from umbel.flower.codec.fixed_point import FixedPointSum, Scaling, bits_for
from umbel.flower.codec.partial_sum import (
    ArraySlot,
    FoldRequest,
    PartialSum,
    WeightedReply,
    slot_of,
)
from umbel.flower.codec.spill import Extent
from umbel.profiling.machine import usable_cores

_MIN_SIZE_FOR_THREAD = 50_000  # values; threads with smaller arrays would wait for the GIL
_MAX_THREADS = 8
_numbers = itertools.count()


class Fold:
    """The mean of the replies to `count` messages."""

    def __init__(self, weight_key: str, count: int) -> None:
        self.request = FoldRequest(next(_numbers), weight_key, bits_for(count))
        self.take_sum: Callable[[], PartialSum] = PartialSum
        """Set by a transport whose workers add up their replies."""
        self.terms: dict[str, WeightedReply] = {}
        """The replies that may be in that sum, by the id of their call's message."""
        self._count = count

    def means(self, terms: Sequence[WeightedReply]) -> dict[str, NDArray[Any]]:
        """Return the mean of each array that has the same slot in all terms, by its key."""
        weights = [term.weight for term in terms]
        if len(terms) > self._count or not (all(map(is_valid_weight, weights)) and any(weights)):
            return {}
        partial, self.take_sum = self.take_sum(), PartialSum
        slots = [
            slot
            for key, first in terms[0].arrays.items()
            if (slot := slot_of(key, first))
            and all(slot_of(key, term.arrays.get(key, b"")) == slot for term in terms)
        ]
        large = sum(math.prod(slot.shape) >= _MIN_SIZE_FOR_THREAD for slot in slots)
        with ThreadPoolExecutor(max(1, min(large, usable_cores(), _MAX_THREADS))) as threads:
            means = threads.map(lambda slot: self._mean(slot, terms, partial), slots)
            return {slot.key: mean for slot, mean in zip(slots, means, strict=True)}

    def _mean(
        self, slot: ArraySlot, terms: Sequence[WeightedReply], partial: PartialSum
    ) -> NDArray[Any]:
        size, whole_weight = math.prod(slot.shape), math.fsum(term.weight for term in terms)
        total = partial.sums.pop(slot, FixedPointSum(size, slot.item_bytes, self.request.bits))
        unclaimed: dict[tuple[int, float], tuple[bytes | Extent, Scaling]] = {}
        for message_id, known in partial.members.pop(slot, {}).items():
            weight, arrays = self.terms[message_id]
            unclaimed[id(arrays[slot.key]), weight] = arrays[slot.key], known
        rest = np.zeros(size)  # what fixed point cannot hold, added in the order of the replies
        for weight, arrays in terms:
            data, scaling = unclaimed.pop((id(arrays[slot.key]), weight), (arrays[slot.key], None))
            if not scaling:
                values = _flat(data)
                if scaling := total.scaling_of(values, weight):
                    total.add(values, weight, scaling)
                else:
                    rest += values * np.float64(weight / whole_weight)
            if scaling and (small := scaling.small):
                rest[small.indices] += small.values * np.float64(weight / whole_weight)
        for (_, weight), (data, known) in unclaimed.items():
            total.add(_flat(data), -weight, known)
        total.add_to(rest, whole_weight)
        return rest.astype(f"f{slot.item_bytes}").reshape(slot.shape)


present_fold: ContextVar[Fold | None] = ContextVar("present_fold", default=None)
"""Set from the send of a round's training until its aggregation, if the round is folded."""


@contextmanager
def folding(fold: Fold | None) -> Iterator[None]:
    """Make this the present fold."""
    token = present_fold.set(fold)
    try:
        yield
    finally:
        present_fold.reset(token)


def _flat(data: bytes | Extent) -> NDArray[Any]:
    values = values_of(data.read() if isinstance(data, Extent) else data)
    assert values is not None
    return values.reshape(-1)
