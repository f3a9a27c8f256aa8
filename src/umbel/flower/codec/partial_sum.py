"""The weighted sum of some of a round's replies, as a worker or a machine holds it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from umbel.flower.codec.arrays import values_of
from umbel.flower.codec.content import is_valid_weight
from umbel.flower.codec.fixed_point import FixedPointSum, Scaling
from umbel.flower.codec.packing import Packed, outline_of
from umbel.flower.codec.spill import MIN_BYTES, Extent


class FoldRequest(NamedTuple):
    """Asks the worker that runs a call to add the reply to its sum."""

    number: int
    """Tells one round's sums from another's."""
    weight_key: str
    bits: int


class WeightedReply(NamedTuple):
    """A reply as a term of a weighted sum: its weight, and its arrays by key."""

    weight: float
    arrays: Mapping[str, bytes | Extent]


class ArraySlot(NamedTuple):
    """What arrays must have in common to be added up."""

    key: str
    shape: tuple[int, ...]
    item_bytes: int


def weighted_reply_of(
    body: Packed, weight_key: str, spilled: Sequence[bytes | Extent] = ()
) -> WeightedReply | None:
    """Read a packed reply. None unless it has a weight, and one record of arrays."""
    keys, metrics = outline_of(body)
    weight = metrics.get(weight_key)
    if len(keys) != 1 or not is_valid_weight(weight):
        return None
    assert isinstance(weight, int | float)
    return WeightedReply(weight, dict(zip(keys[0], spilled or body.blobs, strict=True)))


def slot_of(key: str, data: bytes | Extent) -> ArraySlot | None:
    """Return an array's slot, or None if it is left to Flower, as integers and small arrays are."""
    if len(data) < MIN_BYTES:
        return None
    if isinstance(data, Extent):
        shape, _, kind, item_bytes, _ = data.summary
    elif (values := values_of(data)) is not None:
        shape, kind, item_bytes = values.shape, values.dtype.kind, values.itemsize
    else:
        return None
    return ArraySlot(key, shape, item_bytes) if shape and kind == "f" and item_bytes <= 8 else None


class PartialSum:
    """Sums by slot, and a record of which arrays are in them."""

    def __init__(self) -> None:
        self.sums: dict[ArraySlot, FixedPointSum] = {}
        self.members: dict[ArraySlot, dict[str, Scaling]] = {}
        """For each slot, how each array in it was scaled, by the id of its call's message."""
        self.size_bytes = 0
        """The memory that `add` has taken."""

    def add(self, message_id: str, term: WeightedReply, bits: int, max_bytes: int) -> bool:
        """Add those of a reply's arrays that fit, and say whether any did."""
        has_added = False
        for key, data in term.arrays.items():
            assert isinstance(data, bytes)
            if not (slot := slot_of(key, data)) or (values := values_of(data)) is None:
                continue
            if not (total := self.sums.get(slot)):
                total = FixedPointSum(values.size, slot.item_bytes, bits)
            scaling = total.scaling_of(values := values.reshape(-1), term.weight)
            if not scaling or self.size_bytes + total.growth_bytes(scaling) > max_bytes:
                continue
            self.size_bytes += total.growth_bytes(scaling)
            total.add(values, term.weight, scaling)
            self.sums[slot], has_added = total, True
            self.members.setdefault(slot, {})[message_id] = scaling
        return has_added

    def split(self) -> Iterator["PartialSum"]:
        """Empty this sum into one for each slot, so that a receiver need not hold it whole."""
        while self.sums:
            slot, total = self.sums.popitem()
            piece = PartialSum()
            piece.sums[slot], piece.members[slot] = total, self.members.pop(slot)
            yield piece

    def merge(self, other: "PartialSum") -> None:
        """Add the sum of other replies, which must not be used afterwards."""
        for slot, total in other.sums.items():
            self.sums.setdefault(slot, total.blank()).merge(total)
            self.members.setdefault(slot, {}).update(other.members[slot])
