"""How a server and its worker talk.

A worker is sent a batch of calls, since waking the server after each short call costs a quarter as
much as the call. Three things keep a batch as safe as a single call:

- The worker takes a ticket from a pipe before each further call. The server can take the tickets
  back, so a call that hangs holds up no other.
- It writes each report but the last to a file in memory, which wakes no one, and outlives a crash.
- The last report comes over the socket, and that wakes the server.
"""

import os
import pickle
import socket
import struct
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any, Self

_BUFFER_BYTES = 1 << 22  # the system lowers this to its own limit
_LENGTH = struct.Struct("Q")


class ClosedError(Exception):
    """The process at the other end is gone."""


class _End:
    """Pickles straight onto the socket, so that large weights are never copied in user space.

    Each side sends one object and then waits for one. That is why nothing can lie unread in the
    buffer while a selector says that the socket is empty.
    """

    def __init__(self, connection: int, tickets: int, spool: int) -> None:
        self._socket = socket.socket(fileno=connection)
        with suppress(OSError):
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        self._reader = self._socket.makefile("rb")
        self._tickets = tickets
        self._spool = spool
        self._position = 0
        self.write = self._socket.sendall  # all that pickle asks of a file

    def fileno(self) -> int:
        """The socket's descriptor."""
        return self._socket.fileno()

    def send(self, item: object) -> None:
        """Send one object."""
        try:
            pickle.dump(item, self, pickle.HIGHEST_PROTOCOL)
        except OSError as error:
            raise ClosedError from error

    def receive(self) -> Any:
        """Wait for one object."""
        try:
            return pickle.load(self._reader)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise ClosedError from error

    def take_tickets(self, most: int) -> int:
        """Take up to this many tickets, and say how many there were."""
        try:
            return len(os.read(self._tickets, most))
        except BlockingIOError:
            return 0


class WorkerEnd(_End):
    """The worker's end."""

    def receive(self) -> Any:
        """Wait for a batch."""
        self._position = 0
        return super().receive()

    def spool(self, item: object) -> None:
        """Leave one object for the server to find."""
        data = pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
        start = self._position + _LENGTH.size
        # The length goes in last, so the server never reads an object that is not whole.
        written = os.pwrite(self._spool, data + _LENGTH.pack(0), start)
        if written != len(data) + _LENGTH.size:
            raise MemoryError("no memory is left for a reply")
        os.pwrite(self._spool, _LENGTH.pack(len(data)), self._position)
        self._position = start + len(data)


class ServerEnd(_End):
    """The server's end."""

    def __init__(self, connection: int, tickets: int, spool: int, ticket_office: int) -> None:
        super().__init__(connection, tickets, spool)
        self._ticket_office = ticket_office

    @classmethod
    def open(cls) -> tuple[Self, list[int]]:
        """A new end, and the descriptors for the `WorkerEnd`, which the caller must close."""
        ours, theirs = (end.detach() for end in socket.socketpair())
        tickets, ticket_office = os.pipe()
        os.set_blocking(tickets, False)
        spool = _nameless_file()
        return cls(ours, tickets, spool, ticket_office), [theirs, os.dup(tickets), os.dup(spool)]

    def send_batch(self, batch: list[Any]) -> None:
        """Send calls, with a ticket for each but the first."""
        if len(batch) > 1:
            self._position = 0
            os.pwrite(self._spool, _LENGTH.pack(0), 0)
            os.write(self._ticket_office, bytes(len(batch) - 1))
        self.send(batch)

    def spooled(self) -> Iterator[Any]:
        """The objects that the worker has left since the last look."""
        while length := _LENGTH.unpack(os.pread(self._spool, _LENGTH.size, self._position))[0]:
            data = os.pread(self._spool, length, self._position + _LENGTH.size)
            self._position += _LENGTH.size + length
            yield pickle.loads(data)

    def has_news(self, seconds: float) -> bool:
        """Wait that long for the worker to send something, or to die."""
        return bool(wait([self._socket], seconds))

    def hang_up(self) -> None:
        """Tell the worker that nothing more will come."""
        self.take_tickets(_BUFFER_BYTES)
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def await_end(self, deadline: float) -> None:
        """Drop whatever the worker still sends, until it is gone or the deadline has come."""
        with suppress(OSError):
            while (seconds := deadline - time.monotonic()) > 0:
                self._socket.settimeout(seconds)
                if not self._socket.recv(_BUFFER_BYTES):
                    return

    def close(self) -> None:
        """Close this end."""
        self._reader.close()
        self._socket.close()
        for fd in (self._tickets, self._spool, self._ticket_office):
            os.close(fd)


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("umbel-reports")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
