"""Keeps replies' arrays on disk, and reads each back whenever its `.data` is asked for.

The strategy's own code then aggregates them, to the same bits as from memory, while only one is
held at a time. They stay plain `Array`s, so nothing that an app does with them can tell.
"""

import os
import tempfile
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import psutil
from flwr.app import Array, RecordDict

from umbel.flower.arrays import Facts, arrays_in, facts_of
from umbel.runs.disk import writing

_EXTENT = "_umbel_extent"
_LEAST_BYTES = 1024  # below this, the note of where an array went is about as large as the array
_IN_MEMORY = ("tmpfs", "ramfs")
_LARGEST_READ_BYTES = 1 << 30


class _Extent:
    """Where an array's bytes are. The place is given back when no array refers to it any more."""

    __slots__ = ("facts", "file", "freed", "offset", "size")

    def __init__(
        self, file: BinaryIO, offset: int, size: int, facts: Facts, freed: deque[tuple[int, int]]
    ) -> None:
        self.file, self.offset, self.size, self.facts, self.freed = file, offset, size, facts, freed

    def __del__(self) -> None:
        self.freed.append((self.size, self.offset))

    def read(self) -> bytes:
        fd, end = self.file.fileno(), self.offset + self.size
        starts = range(self.offset, end, _LARGEST_READ_BYTES)
        return b"".join([os.pread(fd, min(_LARGEST_READ_BYTES, end - at), at) for at in starts])


def install_spilled_arrays() -> None:
    """Teach `Array` to find bytes that it does not hold, and to take them along in a copy."""

    def missing(array: Array, name: str) -> bytes:
        if name == "data" and (extent := _extent(array)):
            return extent.read()
        raise AttributeError(f"'Array' object has no attribute {name!r}")

    def whole_state(array: Array) -> dict[str, Any]:
        state = {name: value for name, value in vars(array).items() if name != _EXTENT}
        return state | {"data": array.data}

    methods: dict[str, Callable[..., object]] = {
        "__getattr__": missing,
        "__getstate__": whole_state,
    }
    for name, method in methods.items():
        setattr(Array, name, method)


def _extent(array: Array) -> _Extent | None:
    return None if "data" in vars(array) else vars(array).get(_EXTENT)


def is_spilled(array: Array) -> bool:
    """Whether its bytes are on disk."""
    return _extent(array) is not None


def bytes_of(array: Array) -> int:
    """The length of its data, without reading that."""
    return extent.size if (extent := _extent(array)) else len(array.data)


def examine(array: Array) -> Facts:
    """Its facts, without reading it again."""
    return extent.facts if (extent := _extent(array)) else facts_of(array)


class Spill:
    """One file without a name, which the system removes however the run ends. For one thread."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._file: BinaryIO | None = None
        self._end = 0
        self._used_bytes = 0
        self._freed: deque[tuple[int, int]] = deque()  # any thread may add to it
        self._vacant: dict[int, list[int]] = defaultdict(list)

    def take(self, content: RecordDict) -> None:
        """Move the bytes of a reply's arrays to the disk."""
        for record in arrays_in(content).values():
            for array in record.values():
                if len(array.data) >= _LEAST_BYTES:
                    with writing(self._directory / "(the round's replies)"):
                        vars(array)[_EXTENT] = self._write(array)
                    del vars(array)["data"]

    def _write(self, array: Array) -> _Extent:
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=self._directory, buffering=0)  # noqa: SIM115
        size = len(array.data)
        offset = self._allot(self._file, size)
        written = 0
        while written < size:
            rest = memoryview(array.data)[written:]
            written += os.pwrite(self._file.fileno(), rest, offset + written)
        return _Extent(self._file, offset, size, facts_of(array), self._freed)

    def _allot(self, file: BinaryIO, size: int) -> int:
        while self._freed:
            freed_size, offset = self._freed.popleft()
            self._vacant[freed_size].append(offset)
            self._used_bytes -= freed_size
        if not self._used_bytes and self._end:
            file.truncate(0)  # this also spares the system from writing the last round out
            self._vacant.clear()
            self._end = 0
        self._used_bytes += size
        if self._vacant.get(size):
            return self._vacant[size].pop()
        self._end += size
        return self._end - size


def real_disk(preferred: Path) -> Path | None:
    """A folder to spill to. A file in a tmpfs is memory by another name."""
    mounts = {Path(p.mountpoint): p.fstype for p in psutil.disk_partitions(all=True)}
    for directory in (preferred, Path(tempfile.gettempdir()), Path("/var/tmp")):
        with suppress(StopIteration):
            resolved = directory.resolve()
            kind = next(mounts[p] for p in (resolved, *resolved.parents) if p in mounts)
            if kind in _IN_MEMORY:
                continue
        if os.access(directory, os.W_OK):
            return directory
    return None
