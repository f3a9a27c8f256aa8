"""Keeps replies' arrays on disk, and reads each back whenever its `.data` is asked for.

The strategy's own code then aggregates them, to the same bits as from memory, while only one is
held at a time. They stay plain `Array`s, so nothing that an app does with them can tell.

Whoever makes a reply appends it to a file and passes on a receipt, so the bytes cross no socket.
"""

import ctypes
import os
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from flwr.app import Array

from umbel.flower.patches.arrays import Facts, facts_of, new_array

MIN_BYTES = 1024
"""Below this, the note of where an array went is about as large as the array."""

_EXTENT = "_umbel_extent"
_BLOCK_BYTES = 4096
_LARGEST_READ_BYTES = 1 << 30
_PUNCH_HOLE = 0x03  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE
_IN_MEMORY = ("tmpfs", "ramfs")

_fallocate = getattr(ctypes.CDLL(None), "fallocate64", None)


class _Stored(NamedTuple):
    offset: int
    size: int
    facts: Facts


class SpillReceipt(NamedTuple):
    """Where the arrays of one reply are. Small ones are in the receipt itself."""

    start: int
    end: int
    blobs: tuple[bytes | _Stored, ...]


def append(fd: int, blobs: Sequence[bytes]) -> SpillReceipt:
    """Write arrays to the end of a spill file. Their facts are taken while they are at hand."""
    start = offset = _whole_blocks(os.fstat(fd).st_size)
    stored: list[bytes | _Stored] = []
    for blob in blobs:
        if len(blob) < MIN_BYTES:
            stored.append(blob)
            continue
        stored.append(_Stored(offset, len(blob), facts_of(blob)))
        rest = memoryview(blob)
        while rest:
            written = os.pwrite(fd, rest, offset)
            offset, rest = offset + written, rest[written:]
    return SpillReceipt(start, _whole_blocks(offset), tuple(stored))


def _whole_blocks(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


class SpillFile:
    """A file without a name, which the system removes however the run ends."""

    def __init__(self, directory: Path) -> None:
        with tempfile.TemporaryFile(dir=directory) as file:
            self.fd = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.fd).atexit = False
        self.leases: set[int] = set()

    def redeem(self, receipt: SpillReceipt) -> tuple["bytes | Extent", ...]:
        """The arrays of a reply. Their space is given back when the last of them is dropped."""
        lease = _Lease(self, receipt.start, receipt.end)
        return tuple(Extent(lease, b) if isinstance(b, _Stored) else b for b in receipt.blobs)

    def rewind_if_unused(self) -> None:
        """Begin at the start again. The writer must be idle, and all its receipts redeemed."""
        if not self.leases and os.fstat(self.fd).st_size:
            os.ftruncate(self.fd, 0)


class _Lease:
    def __init__(self, file: SpillFile, start: int, end: int) -> None:
        self.file = file
        self._span = ctypes.c_int64(start), ctypes.c_int64(end - start)
        self._owner = os.getpid()
        file.leases.add(id(self))

    def __del__(self) -> None:
        if _fallocate and self._owner == os.getpid():  # not in a child that the app has forked
            _fallocate(self.file.fd, _PUNCH_HOLE, *self._span)
        self.file.leases.discard(id(self))  # only now may another thread use the space again


class Extent:
    """The bytes of one array, on disk."""

    __slots__ = ("_lease", "_offset", "_size", "facts")

    def __init__(self, lease: _Lease, stored: _Stored) -> None:
        self._lease = lease
        self._offset, self._size, self.facts = stored

    def __len__(self) -> int:
        return self._size

    def read(self) -> bytes:
        """Fetch them."""
        fd, end = self._lease.file.fd, self._offset + self._size
        starts = range(self._offset, end, _LARGEST_READ_BYTES)
        return b"".join([os.pread(fd, min(_LARGEST_READ_BYTES, end - at), at) for at in starts])


def array_of(dtype: str, shape: tuple[int, ...], stype: str, data: bytes | Extent) -> Array:
    """An `Array` whose bytes may be on disk."""
    if isinstance(data, bytes):
        return new_array(dtype, shape, stype, data)
    array = new_array(dtype, shape, stype, b"")
    del vars(array)["data"]
    vars(array)[_EXTENT] = data
    return array


def install_spilled_arrays() -> None:
    """Teach `Array` to find bytes that it does not hold, and to take them along in a copy."""

    def missing(array: Array, name: str) -> bytes:
        if name == "data" and (extent := _extent(array)):
            return extent.read()
        raise AttributeError(f"'Array' object has no attribute {name!r}")

    def whole_state(array: Array) -> dict[str, Any]:
        state = {name: value for name, value in vars(array).items() if name != _EXTENT}
        return state | {"data": array.data}

    Array.__getattr__ = missing  # type: ignore[attr-defined]
    Array.__getstate__ = whole_state  # type: ignore[method-assign,assignment]


def _extent(array: Array) -> Extent | None:
    return None if "data" in vars(array) else vars(array).get(_EXTENT)


def is_spilled(array: Array) -> bool:
    """Whether its bytes are on disk."""
    return _extent(array) is not None


def bytes_of(array: Array) -> int:
    """The length of its data, without reading that."""
    return len(_extent(array) or array.data)


def examine(array: Array) -> Facts:
    """Its facts, without reading it again."""
    return extent.facts if (extent := _extent(array)) else facts_of(array.data)


def real_disk(preferred: Path) -> Path | None:
    """A folder to spill to. A file in a tmpfs is memory by another name."""
    mounts = {Path(p.mountpoint): p.fstype for p in psutil.disk_partitions(all=True)}
    for directory in (preferred, Path(os.environ.get("TMPDIR", "/tmp")), Path("/var/tmp")):
        with suppress(StopIteration):
            resolved = directory.resolve()
            if next(mounts[p] for p in (resolved, *resolved.parents) if p in mounts) in _IN_MEMORY:
                continue
        if os.access(directory, os.W_OK):
            return directory
    return None
