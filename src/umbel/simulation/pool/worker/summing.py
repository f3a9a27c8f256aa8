"""Adds up a round's replies in the worker that has made them."""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import suppress

from umbel.flower.calls import Call, PackedReply
from umbel.flower.codec.packing import Packed
from umbel.flower.codec.partial_sum import PartialSum, weighted_reply_of
from umbel.flower.codec.spill import Extent, SpillFile, SpillReceipt, append


class WorkerSum:
    """Holds the sum of one round at a time."""

    def __init__(self) -> None:
        self._number: int | None = None
        self._sum = PartialSum()

    @property
    def size_bytes(self) -> int:
        """The memory that the sum takes."""
        return self._sum.size_bytes

    @property
    def number(self) -> int | None:
        """The fold that the sum is for, or None if it is empty."""
        return self._number if self._sum.members else None

    def begin(self, call: Call) -> None:
        """Before a call runs, drop a sum that the server has had no use for."""
        if (number := call.fold and call.fold.number) != self._number:
            self._number, self._sum = number, PartialSum()

    def add(self, call: Call, reply: PackedReply, max_bytes: int) -> bool:
        """Add a reply if its call asks for that, and say whether any of its arrays was added."""
        fold, body = call.fold, reply.body
        if not (fold and fold.number == self._number and max_bytes and isinstance(body, Packed)):
            return False
        term = weighted_reply_of(body, fold.weight_key)
        return bool(term and self._sum.add(call.metadata.message_id, term, fold.bits, max_bytes))

    def spill(self, fd: int) -> list[SpillReceipt]:
        """Move the sum to a spill file, in pieces. What the disk has no room for is dropped."""
        taken, self._sum, receipts = self._sum, PartialSum(), []
        with suppress(OSError):
            for piece in taken.split():
                receipts.append(append(fd, [pickle.dumps(piece, pickle.HIGHEST_PROTOCOL)]))
        return receipts


def read_sum(file: SpillFile, receipts: Sequence[SpillReceipt]) -> Iterator[PartialSum]:
    """Yield the pieces that `WorkerSum.spill` has written."""
    for (blob,) in map(file.redeem, receipts):
        yield pickle.loads(blob.read() if isinstance(blob, Extent) else blob)
