"""Brings the app's folder to a machine that does not have it."""

import hashlib
import io
import os
import stat
import zipfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

from umbel.errors import InputError, RunError
from umbel.flower.app.sources import source_hashes
from umbel.units import MB, format_bytes

MAX_BYTES = 500 * MB

_MARKS_OF_FOREIGN_FOLDERS = {"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"}
_LEFT_OUT = {".git", ".hg", "__pycache__", "node_modules", "umbel-runs"}


class _FileStamp(NamedTuple):
    """Equal only for the very same file, unchanged, since a copy cannot be given its `ctime`."""

    size_bytes: int
    inode: int
    mtime_ns: int
    ctime_ns: int


class AppListing(NamedTuple):
    """The app's folder as the run began, without environments, caches and runs.

    A file is read only to compare it with a copy, so a data set on a shared disk costs no time.
    """

    directory: Path
    stamps: dict[str, _FileStamp]
    sources: dict[str, str]

    @classmethod
    def take(cls, directory: Path) -> Self:
        """List a folder."""
        stamps = {
            str(path.relative_to(directory)): stamp
            for path in _files(directory)
            if (stamp := _stamp(path))
        }
        sources = {name: digest for name, digest in source_hashes(directory) if name in stamps}
        return cls(directory, stamps, sources)

    def digests_here(self) -> dict[str, bytes] | None:
        """On a machine: hash each file that is not the server's own. None if the code differs."""
        if not self._has_sources(self.directory):
            return None
        digests = {}
        for name, original in self.stamps.items():
            if (stamp := _stamp(path := self.directory / name)) != original:
                may_match = stamp and stamp.size_bytes == original.size_bytes
                digests[name] = _digest(path, stamp) if may_match else b""
        return digests

    def matches(self, digests: dict[str, bytes] | None) -> bool:
        """On the server: whether a machine with these `digests_here` has the same files.

        A file that has changed here since the run began is ignored. The app writes it, as it would
        a log.
        """
        return digests is not None and all(
            (stamp := _stamp(path := self.directory / name)) != self.stamps[name]
            or (digest and digest == _digest(path, stamp))
            for name, digest in digests.items()
        )

    def pack(self) -> bytes:
        """The files, as an archive."""
        if (size := sum(stamp.size_bytes for stamp in self.stamps.values())) > MAX_BYTES:
            largest = max(self.stamps, key=lambda name: self.stamps[name].size_bytes)
            raise InputError(
                f"{self.directory} holds {format_bytes(size)}, with {largest} the largest, and no "
                f"more than {format_bytes(MAX_BYTES)} is sent; keep data outside the app's "
                "folder, or put the same files at the same path on every machine"
            )
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", strict_timestamps=False) as archive:
            for name in self.stamps:
                try:
                    archive.write(self.directory / name, name)
                except FileNotFoundError:
                    continue
                except (OSError, UnicodeError) as error:
                    raise InputError(f"cannot send {self.directory / name}: {error}") from None
        return buffer.getvalue()

    def unpack(self, data: bytes, target: Path) -> None:
        """Write out what `pack` gave."""
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for entry in archive.infolist():
                Path(archive.extract(entry, target)).chmod(entry.external_attr >> 16 & 0o777)
        if not self._has_sources(target):
            raise RunError("the app's code has changed since the run began")

    def _has_sources(self, directory: Path) -> bool:
        return self.sources.items() <= dict(source_hashes(directory)).items()


def _stamp(path: Path) -> _FileStamp | None:
    try:
        status = path.stat()
    except OSError:  # such as a link to nowhere
        return None
    stamp = _FileStamp(status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
    return stamp if stat.S_ISREG(status.st_mode) else None


@cache
def _digest(path: Path, _version: _FileStamp) -> bytes:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError:  # the app may have no need to read it
        return b"unreadable"


def _files(directory: Path) -> Iterator[Path]:
    for name, folders, files in os.walk(directory, followlinks=True):
        here, entries = Path(name), {*folders, *files}
        is_run = {"run.json", "events.jsonl"} <= entries or {"run.json", "app.log"} <= entries
        is_loop = here.is_symlink() and here.parent.resolve().is_relative_to(here.resolve())
        if here != directory and (is_run or is_loop or entries & _MARKS_OF_FOREIGN_FOLDERS):
            folders.clear()
            continue
        folders[:] = sorted(set(folders) - _LEFT_OUT)
        yield from (here / file for file in sorted(files))
