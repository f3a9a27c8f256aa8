"""Atomic, durable writes: after a crash or a power cut, a file is either complete or absent."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from umbel.errors import DiskError

PARTIAL_SUFFIX = ".partial"
MIN_FREE_BYTES = 1_000_000
"""A disk with less room than this counts as full."""


class DiskFullError(DiskError):
    """A file could not be written for lack of space, so a later try may succeed."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write, such as a full disk, into an error that names the file."""
    try:
        yield
    except OSError as error:
        kind = DiskFullError if error.errno in (errno.ENOSPC, errno.EDQUOT) else DiskError
        raise kind(f"cannot write {path}: {error.strerror}") from None


def write_atomically(path: Path, parts: Iterable[bytes]) -> None:
    """Write a file under a temporary name, sync it, and then rename it."""
    partial = path.with_suffix(PARTIAL_SUFFIX)
    with writing(path):
        try:
            with partial.open("wb") as file:
                file.writelines(parts)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def append(path: Path, data: bytes) -> None:
    """Add to a file all of `data` or nothing, since half a line would spoil the next one too."""
    with writing(path), path.open("ab", 0) as file:
        size_bytes, rest = file.tell(), memoryview(data)
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except OSError:
            with suppress(OSError):
                file.truncate(size_bytes)
            raise


def sync_directory(directory: Path) -> None:
    """Sync a folder, so that the files created or renamed in it survive a power cut."""
    with suppress(OSError):  # some file systems cannot sync a folder
        fd = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)
