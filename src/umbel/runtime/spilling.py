"""Decides which replies the server holds in memory, and which wait on disk."""

import math
from collections.abc import Sequence
from pathlib import Path

from umbel.errors import RunError
from umbel.flower.calls import PackedReply
from umbel.flower.codec.packing import Packed
from umbel.flower.codec.spill import MIN_BYTES, Extent, SpillFile, SpillReceipt, append
from umbel.runs.disk import writing
from umbel.units import MB

_MAX_HELD_BYTES = 64 * MB
_LARGE_REPLY_BYTES = 4 * MB  # from here on, a file is as quick as the socket


class ReplyStore:
    """Holds a round's replies in memory up to a limit, and spills the rest to disk.

    Args:
        directory: Where the spill files go.
        budget_bytes: The run's memory budget, of which replies get a part. None if replies only
            pass through on their way to another machine, and are not counted.
        can_spill: False if the directory is itself in memory.
    """

    def __init__(self, directory: Path, budget_bytes: float | None, *, can_spill: bool) -> None:
        self.can_spill = can_spill
        self.held_bytes = 0
        """The size of the replies that have been kept in memory since `begin_round`."""
        self._directory = directory
        self._budget_bytes = budget_bytes
        self._max_held_bytes = min(_MAX_HELD_BYTES, (budget_bytes or 0) / 16)

    @property
    def are_passing_through(self) -> bool:
        """Whether the replies are on their way to another machine."""
        return self._budget_bytes is None

    @property
    def is_full(self) -> bool:
        """Whether the replies in memory have reached their limit."""
        return self.held_bytes > self._max_held_bytes

    @property
    def spill_from_bytes(self) -> float:
        """The size from which a worker should now write its reply to disk."""
        if not self.can_spill or self.are_passing_through:
            return math.inf
        return MIN_BYTES if self.is_full else _LARGE_REPLY_BYTES

    def begin_round(self) -> None:
        """Start counting anew. No call is open, so the app has had all earlier replies."""
        self.held_bytes = 0

    def new_file(self) -> SpillFile:
        """A spill file, for one writer."""
        with writing(self._directory):
            return SpillFile(self._directory)

    def store(self, blobs: Sequence[bytes], file: SpillFile) -> Sequence[bytes | Extent]:
        """Keep the arrays of a reply that this process has read: in memory, or in its own file."""
        size_bytes = sum(map(len, blobs))
        if self.held_bytes + size_bytes <= self._max_held_bytes:
            self.held_bytes += size_bytes
            return blobs
        file.rewind_if_unused()
        with writing(self._directory):
            return file.redeem(append(file.fd, blobs))

    def take_in(
        self, answer: PackedReply, receipt: SpillReceipt | OSError | None, file: SpillFile
    ) -> PackedReply:
        """Count a worker's reply, and link it to the arrays that `spill_reply` has moved."""
        if isinstance(receipt, OSError):
            raise RunError(
                f"cannot keep a round's replies in {self._directory}: {receipt.strerror}"
            )
        if isinstance(answer.body, Packed) and not self.are_passing_through:
            self.held_bytes += answer.body.size
        return answer._replace(spilled=file.redeem(receipt)) if receipt else answer


def spill_reply(
    answer: PackedReply, fd: int, from_bytes: float
) -> tuple[PackedReply, SpillReceipt | OSError | None]:
    """Move the arrays of a reply to a spill file, if they have that size or more."""
    body = answer.body
    if not isinstance(body, Packed) or sum(map(len, body.blobs)) < from_bytes:
        return answer, None
    try:
        receipt: SpillReceipt | OSError = append(fd, body.blobs)
    except OSError as error:
        receipt = error
    return answer._replace(body=Packed(body.layout, ())), receipt
