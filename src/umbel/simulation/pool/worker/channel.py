"""The channel between the pool and one worker.

A worker is sent a batch of calls, since waking the pool after each short call costs a quarter as
much as the call. Three things keep a batch as safe as a single call:

- The worker takes a ticket from a pipe before each further call. The pool can take the tickets
  back, so a call that hangs holds up no other.
- It writes each report but the last to a spool, which wakes no one, and outlives a crash.
- The last report comes over the socket, and that wakes the pool.
"""

import os
import socket
import time
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any, Self

from umbel.runtime.ipc import Channel, Spool

_BUFFER_BYTES = 1 << 22  # the system lowers this to its own limit


class _ChannelEnd(Channel):
    """What both ends have: the socket, the read end of the ticket pipe, and the spool."""

    def __init__(self, connection: int, tickets: int, spool: int | None) -> None:
        super().__init__(connection)
        with suppress(OSError):
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        self.spool = Spool(spool)
        self._tickets = tickets

    def take_tickets(self, max_count: int) -> int:
        """Take up to this many tickets, and say how many there were."""
        try:
            return len(os.read(self._tickets, max_count))
        except BlockingIOError:
            return 0


class WorkerEnd(_ChannelEnd):
    """The worker's end."""

    def receive(self) -> Any:
        """Wait for a batch."""
        self.spool.rewind()
        return super().receive()


class PoolEnd(_ChannelEnd):
    """The pool's end."""

    def __init__(self, connection: int, tickets: int, ticket_writer: int) -> None:
        super().__init__(connection, tickets, None)
        self._ticket_writer = ticket_writer

    @classmethod
    def open(cls) -> tuple[Self, list[int]]:
        """A new end, and the descriptors for the `WorkerEnd`, which the caller must close."""
        ours, theirs = (end.detach() for end in socket.socketpair())
        tickets, ticket_writer = os.pipe()
        os.set_blocking(tickets, False)
        end = cls(ours, tickets, ticket_writer)
        return end, [theirs, os.dup(tickets), os.dup(end.spool.fd)]

    def send_batch(self, batch: list[Any]) -> None:
        """Send calls, with a ticket for each but the first."""
        if len(batch) > 1:
            self.spool.clear()
            os.write(self._ticket_writer, bytes(len(batch) - 1))
        self.send(batch)

    def poll(self, seconds: float) -> bool:
        """Wait up to that long for the worker to send something or die, and say whether it did."""
        return bool(wait([self.socket], seconds))

    def hang_up(self) -> None:
        """Tell the worker that no more calls will come."""
        self.take_tickets(_BUFFER_BYTES)
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    def await_end(self, deadline: float) -> None:
        """Discard whatever the worker still sends, until it is gone or the deadline has come."""
        with suppress(OSError):
            while (seconds := deadline - time.monotonic()) > 0:
                self.socket.settimeout(seconds)
                if not self.socket.recv(_BUFFER_BYTES):
                    return

    def close(self) -> None:
        """Close this end."""
        super().close()
        for fd in (self._tickets, self.spool.fd, self._ticket_writer):
            os.close(fd)
