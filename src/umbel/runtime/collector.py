"""Makes the calls of buffered rounds in real time, and hands out their ends as they come."""

import queue
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager

from flwr.app import Message

from umbel.rounds.buffering.calls import BufferedCall, Timing
from umbel.rounds.client_states import HeldState
from umbel.rounds.network import Arrival
from umbel.rounds.tracker import CallKey
from umbel.runtime.transport import PendingReply

SendBuffered = Callable[[Sequence[Message], Sequence[CallKey], float | None], list[PendingReply]]
"""Starts a call for each message, under its key and with a timeout."""


class RealTimeCollector:
    """A `CallCollector` for clients that keep their own state.

    `withdraw` ends an open call, and `waiting` is entered while the server has nothing to do.
    """

    def __init__(
        self,
        send: SendBuffered,
        withdraw: Callable[[PendingReply], object],
        waiting: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.states_before: Mapping[int, HeldState] = {}
        self._send, self._withdraw, self._waiting = send, withdraw, waiting
        self._open: dict[int, tuple[PendingReply, float]] = {}
        self._ended: queue.SimpleQueue[PendingReply] = queue.SimpleQueue()

    def has_later_states(self) -> bool:
        """Never, since no state is kept here."""
        return False

    def start(self, calls: Sequence[BufferedCall], timeout: float | None) -> None:
        """Send calls that were made in the same round."""
        messages = [call.draft.message() for call in calls]
        for pending in self._send(messages, [call.key for call in calls], timeout):
            self._open[pending.client] = pending, time.monotonic()
            pending.add_done_callback(self._ended.put)  # type: ignore[arg-type]

    def collect(self) -> tuple[int, Arrival | None]:
        """Wait for the next call to end. Returns its client, and None if its time ran out."""
        while True:
            with self._waiting():
                pending = self._ended.get()
            if self._open.get(pending.client, (None,))[0] is pending:  # else it was given up
                del self._open[pending.client]
                return pending.client, pending.result()

    def cancel(self, client: int) -> float:
        """Give up a client's call, and return how long it has been in flight."""
        pending, sent_at = self._open.pop(client)
        self._withdraw(pending)
        return time.monotonic() - sent_at

    def timing_of(self, client: int) -> Timing | None:
        """Nothing: a call that is sent again takes the time that it takes."""
        return None
