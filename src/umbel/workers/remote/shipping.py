"""Brings the app's folder to a machine that does not have it."""

import hashlib
import io
import os
import time
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from umbel.errors import InputError, RunError
from umbel.flower.sources import source_hashes
from umbel.units import MB, format_bytes

MOST_BYTES = 500 * MB

_LARGEST_HASHED_BYTES = 1 * MB
_MOST_HASHED = 2000
_SKEW_SECONDS = 60.0  # of a file server's clock
_MARKS_OF_FOREIGN_FOLDERS = {"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"}
_LEFT_OUT = {".git", ".hg", "__pycache__", "node_modules", "umbel-runs"}


class Inventory(NamedTuple):
    """The app's folder as the run began, without environments, caches and runs."""

    directory: Path
    sizes: dict[str, int]
    sources: dict[str, str]
    digests: dict[str, bytes]
    """Of small files, such as settings. A data set is known by its sizes alone."""
    taken_at: float

    @classmethod
    def take(cls, directory: Path) -> Self:
        """List a folder."""
        sizes, taken_at = {}, time.time()
        for path in _files(directory):
            with suppress(OSError):  # such as a link to nowhere
                if path.is_file():
                    sizes[str(path.relative_to(directory))] = path.stat().st_size
        sources = {name: digest for name, digest in source_hashes(directory) if name in sizes}
        small = [name for name, size in sizes.items() if size <= _LARGEST_HASHED_BYTES]
        small.sort(key=lambda name: name.count(os.sep))
        digests = {name: _digest(directory / name) for name in small[:_MOST_HASHED]}
        return cls(directory, sizes, sources, digests, taken_at)

    def is_here(self) -> bool:
        """Whether this machine has the folder at the same path: the same code, and all files."""
        try:
            return all(map(self._has_file, self.sizes)) and self._has_sources(self.directory)
        except OSError:
            return False

    def pack(self) -> bytes:
        """The files, as an archive."""
        if (size := sum(self.sizes.values())) > MOST_BYTES:
            largest = max(self.sizes, key=self.sizes.__getitem__)
            raise InputError(
                f"{self.directory} holds {format_bytes(size)}, with {largest} the largest, and no "
                f"more than {format_bytes(MOST_BYTES)} is sent; keep data outside the app's "
                "folder, or put the folder at the same path on every machine"
            )
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", strict_timestamps=False) as archive:
            for name in self.sizes:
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

    def _has_file(self, name: str) -> bool:
        status = (path := self.directory / name).stat()
        if self.taken_at < status.st_mtime <= time.time() + _SKEW_SECONDS:
            return True  # the app itself has written to it, as to a log
        is_as_long = status.st_size == self.sizes[name]
        return is_as_long and (name not in self.digests or self.digests[name] == _digest(path))

    def _has_sources(self, directory: Path) -> bool:
        return self.sources.items() <= dict(source_hashes(directory)).items()


def _digest(path: Path) -> bytes:
    try:
        return hashlib.sha256(path.read_bytes()).digest()
    except OSError:  # the app may have no need to read it
        return b""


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
