"""Passes pickled objects between a process and its own children. Nothing here touches a network.

An object travels as a frame: the length of its pickle, and then the pickle.
"""

import os
import pickle
import socket
import struct
import tempfile
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import asyncio

_LENGTH = struct.Struct("Q")
_MAX_DESCRIPTORS = 8


class ChannelClosedError(Exception):
    """The process at the other end of a channel is gone."""


class _Pieces(list[bytes]):
    """A file for `pickle.dump`, which hands it each large `bytes` object without copying it."""

    write = list.append


def _frame(item: object) -> list[bytes]:
    """The pieces of an object's frame. Weights are not copied into them, but shared."""
    pieces = _Pieces()
    pickle.dump(item, pieces, pickle.HIGHEST_PROTOCOL)
    pieces[0] = _LENGTH.pack(sum(memoryview(piece).nbytes for piece in pieces)) + pieces[0]
    return pieces


class Channel:
    """One blocking end of a socket pair. Any thread may send.

    Reading is buffered. So a selector on the socket, and `receive_fds`, can be relied on only if
    the two ends take turns: each sends one object, and then waits for one.
    """

    def __init__(self, fd: int) -> None:
        self.socket = socket.socket(fileno=fd)
        self._reader = self.socket.makefile("rb")
        self._send_lock = threading.Lock()

    def fileno(self) -> int:
        """The socket's descriptor."""
        return self.socket.fileno()

    def send(self, item: object, fds: Sequence[int] | None = None) -> None:
        """Send one object. If `fds` are given, the other end must call `receive_fds` first."""
        pieces = _frame(item)
        try:
            with self._send_lock:
                if fds is not None:
                    socket.send_fds(self.socket, [b"."], fds)
                for piece in pieces:
                    self.socket.sendall(piece)
        except OSError as error:
            raise ChannelClosedError from error

    def receive_fds(self) -> list[int]:
        """Wait for the descriptors that come with the next object."""
        return socket.recv_fds(self.socket, 1, _MAX_DESCRIPTORS)[1]

    def receive(self) -> Any:
        """Wait for one object."""
        try:
            self._reader.read(_LENGTH.size)  # a pickle that is read as a stream ends by itself
            return pickle.load(self._reader)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise ChannelClosedError from error

    def close(self) -> None:
        """Close this end."""
        self._reader.close()
        self.socket.close()


class AsyncChannel:
    """An end for an event loop. The other end is a `Channel`."""

    def __init__(self, reader: "asyncio.StreamReader", writer: "asyncio.StreamWriter") -> None:
        self._reader = reader
        self._writer = writer

    @property
    def is_open(self) -> bool:
        """False once either end is known to be closed."""
        return not (self._reader.at_eof() or self._writer.is_closing())

    def send(self, item: object) -> None:
        """Queue one object. If the other end is gone, `receive` will say so."""
        if not self._writer.is_closing():
            self._writer.write(b"".join(_frame(item)))

    async def receive(self) -> Any:
        """Wait for one object."""
        try:
            (size,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
            return pickle.loads(await self._reader.readexactly(size))
        except (OSError, EOFError) as error:
            raise ChannelClosedError from error

    def close(self) -> None:
        """Close this end."""
        self._writer.close()


class Spool:
    """Frames in a file in memory, which one process appends to and another reads.

    Unlike a socket, a spool wakes no reader when it is written.
    """

    def __init__(self, fd: int | None = None) -> None:
        self.fd = _anonymous_file() if fd is None else fd
        self._position = 0

    def rewind(self) -> None:
        """Go back to the start of the file."""
        self._position = 0

    def clear(self) -> None:
        """Drop all frames. The writer must be idle, and must `rewind` before it appends again."""
        self.rewind()
        os.pwrite(self.fd, _LENGTH.pack(0), 0)

    def append(self, item: object) -> None:
        """Add one object."""
        frame = memoryview(b"".join([*_frame(item), _LENGTH.pack(0)]))  # a zero marks the end
        length, rest = frame[: _LENGTH.size], frame[_LENGTH.size :]
        if os.pwrite(self.fd, rest, self._position + _LENGTH.size) != len(rest):
            raise MemoryError("no memory is left for a reply")
        os.pwrite(self.fd, length, self._position)  # last, so that no reader sees half a frame
        self._position += len(rest)

    def read_new(self) -> Iterator[Any]:
        """The objects that have been appended since the last call."""
        while length := _LENGTH.unpack(os.pread(self.fd, _LENGTH.size, self._position))[0]:
            data = os.pread(self.fd, length, self._position + _LENGTH.size)
            self._position += _LENGTH.size + length
            yield pickle.loads(data)


def _anonymous_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("umbel-spool")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
