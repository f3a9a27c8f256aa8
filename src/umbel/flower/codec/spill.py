"""Keeps the arrays of replies on disk, and reads each back whenever its `.data` is asked for.

The strategy's own code then aggregates them, to the same bits as from memory, while only one is
held at a time. They stay plain `Array`s, so an app cannot tell the difference; see
`patches/spilled_arrays.py`.

The process that makes a reply appends its arrays to a spill file, and sends the server only a
receipt that says where they are. So the bytes cross no socket.
"""

import ctypes
import os
import tempfile
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Protocol

import psutil
from flwr.app import Array

from umbel.flower.codec.arrays import ArraySummary, summarize_bytes
from umbel.flower.patches.internals import new_array

MIN_BYTES = 1024
"""A smaller array is not spilled: the note of where it went would be about as large."""

EXTENT_ATTRIBUTE = "_umbel_extent"
"""The attribute in which a spilled `Array` has its `Extent`, in place of `data`."""
_BLOCK_BYTES = 4096
_MAX_READ_BYTES = 1 << 30
_PUNCH_HOLE = 0x03  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE
# Writing over cached pages takes half the time of filling new ones. But after 30 s, Linux would
# copy them to the disk, so the file is emptied before that.
_REUSE_SECONDS = 20.0
_IN_MEMORY_FILE_SYSTEMS = ("tmpfs", "ramfs")

_fallocate = getattr(ctypes.CDLL(None), "fallocate64", None)


class StoredArray(NamedTuple):
    """Where an array is kept, and what screening needs to know of it."""

    offset: int
    size: int
    summary: ArraySummary


class SpillReceipt(NamedTuple):
    """Where one reply's arrays are in a spill file. Small ones are in the receipt itself."""

    start: int
    end: int
    blobs: tuple[bytes | StoredArray, ...]


def append(fd: int, blobs: Sequence[bytes]) -> SpillReceipt:
    """Write arrays at a spill file's position, and summarize them while they are in memory."""
    start = offset = os.lseek(fd, 0, os.SEEK_CUR)
    stored: list[bytes | StoredArray] = []
    for blob in blobs:
        if len(blob) < MIN_BYTES:
            stored.append(blob)
            continue
        stored.append(StoredArray(offset, len(blob), summarize_bytes(blob)))
        rest = memoryview(blob)
        while rest:
            written = os.pwrite(fd, rest, offset)
            offset, rest = offset + written, rest[written:]
    end = os.lseek(fd, _round_up_to_block(offset), os.SEEK_SET)
    return SpillReceipt(start, end, tuple(stored))


def _round_up_to_block(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


class SpillFile:
    """A temporary file without a name, which the system removes however the run ends."""

    def __init__(self, directory: Path) -> None:
        with tempfile.TemporaryFile(dir=directory) as file:
            self.fd = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.fd).atexit = False
        self.leases: set[int] = set()
        self.freed: deque[tuple[int, int]] = deque()
        """The start and the size of each part whose lease has ended since the last rewind."""
        self._emptied_at = os.times().elapsed  # the `time` module may be simulated

    def redeem(self, receipt: SpillReceipt) -> tuple["bytes | Extent", ...]:
        """Return the arrays of a receipt. Their space is free once the last is dropped."""
        lease = _FileLease(self, receipt.start, receipt.end)
        return tuple(Extent(lease, b) if isinstance(b, StoredArray) else b for b in receipt.blobs)

    def rewind_if_unused(self) -> None:
        """Start the file over if none of its arrays is in use, and else free the unused parts.

        The writer must be idle, and all of its receipts must have been redeemed.
        """
        if self.leases:
            while self.freed:
                start, size = map(ctypes.c_int64, self.freed.popleft())
                if _fallocate:
                    _fallocate(self.fd, _PUNCH_HOLE, start, size)
            return
        self.freed.clear()
        os.lseek(self.fd, 0, os.SEEK_SET)
        if (now := os.times().elapsed) - self._emptied_at > _REUSE_SECONDS:
            self._emptied_at = now
            os.ftruncate(self.fd, 0)


class Lease(Protocol):
    """Keeps one reply's arrays wherever they are, for as long as it lives."""

    def read(self, offset: int, size: int) -> bytes:
        """Read the array that a `StoredArray` names."""


class _FileLease:
    """Reserves one reply's part of a spill file until it is garbage collected."""

    def __init__(self, file: SpillFile, start: int, end: int) -> None:
        self.file = file
        self._span = start, end - start
        file.leases.add(id(self))

    def read(self, offset: int, size: int) -> bytes:
        fd, end = self.file.fd, offset + size
        starts = range(offset, end, _MAX_READ_BYTES)
        return b"".join([os.pread(fd, min(_MAX_READ_BYTES, end - at), at) for at in starts])

    def __del__(self) -> None:
        self.file.freed.append(self._span)
        self.file.leases.discard(id(self))  # last, since another thread may then reuse the space


class Extent:
    """The place of one array's bytes in a spill file."""

    __slots__ = ("_lease", "_offset", "_size", "summary")

    def __init__(self, lease: Lease, stored: StoredArray) -> None:
        self._lease = lease
        self._offset, self._size, self.summary = stored

    def __len__(self) -> int:
        return self._size

    def read(self) -> bytes:
        """Read the bytes from disk."""
        return self._lease.read(self._offset, self._size)


def array_of(dtype: str, shape: tuple[int, ...], stype: str, data: bytes | Extent) -> Array:
    """Build an `Array` whose bytes are either in memory or on disk."""
    if isinstance(data, bytes):
        return new_array(dtype, shape, stype, data)
    array = new_array(dtype, shape, stype, b"")
    del vars(array)["data"]
    vars(array)[EXTENT_ATTRIBUTE] = data
    return array


def extent_of(array: Array) -> Extent | None:
    """Return where an array's bytes are on disk, or None if they are in memory."""
    return None if "data" in vars(array) else vars(array).get(EXTENT_ATTRIBUTE)


def is_spilled(array: Array) -> bool:
    """Whether an array's bytes are on disk."""
    return extent_of(array) is not None


def data_size(array: Array) -> int:
    """Return the length of an array's bytes, without reading them from disk."""
    return len(extent_of(array) or array.data)


def summarize_array(array: Array) -> ArraySummary:
    """Return an array's summary. That of a spilled array was made when it was written."""
    return extent.summary if (extent := extent_of(array)) else summarize_bytes(array.data)


def real_disk(preferred: Path) -> Path | None:
    """Return a writable folder to spill to, `preferred` if possible, or None if there is none.

    A folder in a tmpfs does not count, since its files take up memory.
    """
    mounts = {Path(p.mountpoint): p.fstype for p in psutil.disk_partitions(all=True)}
    for directory in (preferred, Path(os.environ.get("TMPDIR", "/tmp")), Path("/var/tmp")):
        with suppress(StopIteration):
            resolved = directory.resolve()
            if (
                next(mounts[p] for p in (resolved, *resolved.parents) if p in mounts)
                in _IN_MEMORY_FILE_SYSTEMS
            ):
                continue
        if os.access(directory, os.W_OK):
            return directory
    return None
