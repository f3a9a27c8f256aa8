"""Objects over a socket, between Umbel and its own workers."""

import pickle
import socket
from contextlib import suppress
from typing import Any

_BUFFER_BYTES = 1 << 22  # the system lowers this to its own limit


class ClosedError(Exception):
    """The process at the other end is gone."""


class Channel:
    """Pickles straight onto a socket, so that large weights are never copied in user space.

    Each side sends one object and then waits for one. That is why nothing can lie unread in the
    buffer while a selector says that the socket is empty.
    """

    def __init__(self, connection: socket.socket) -> None:
        with suppress(OSError):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        self._socket = connection
        self._reader = connection.makefile("rb")
        self.write = connection.sendall  # all that pickle asks of a file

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

    def close(self) -> None:
        """Close this end."""
        self._reader.close()
        self._socket.close()
