"""Keeps what has arrived of a file, so that a broken transfer can go on from where it stopped."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from umbel.cluster.rpc.protocol import HeldPrefix
from umbel.runs.disk import PARTIAL_SUFFIX


class PartialFiles:
    """The files `STEM.SHA256.partial`, each named by the hash that it will have once it is whole.

    So the bytes of two contents never meet in one file. Beginning one more than `limit` files
    deletes the one that was written to longest ago.
    """

    def __init__(self, stem: Path, limit: int = 1) -> None:
        self._stem = stem
        self._limit = limit

    def path(self, sha256: str) -> Path:
        """Where the bytes of this content are kept."""
        return self._stem.with_name(f"{self._stem.name}.{sha256}{PARTIAL_SUFFIX}")

    def held(self, sha256: str | None = None) -> HeldPrefix | None:
        """How much is here of this content, or with no `sha256`, of the latest one."""
        with suppress(OSError, IndexError):
            sha256 = sha256 or self._hashes[-1]
            return HeldPrefix(sha256=sha256, offset=self.path(sha256).stat().st_size)
        return None

    def open(self, sha256: str) -> BinaryIO:
        """Open a content's file for reading and writing, with what it holds already."""
        others = [name for name in self._hashes if name != sha256 and self.path(name).exists()]
        self.keep_only(kept := [*others, sha256][-self._limit :])
        self._hashes = kept
        return os.fdopen(os.open(self.path(sha256), os.O_RDWR | os.O_CREAT, 0o666), "r+b")

    def keep_only(self, hashes: Collection[str]) -> None:
        """Delete the files of all other contents."""
        for name in self._hashes:
            if name not in hashes:
                with suppress(OSError):
                    self.path(name).unlink()
        self._hashes = [name for name in self._hashes if name in hashes]

    @cached_property
    def _hashes(self) -> list[str]:
        """Oldest first. It starts with what an earlier process has left."""
        pattern = re.compile(rf"{re.escape(self._stem.name)}\.([0-9a-f]{{64}}){PARTIAL_SUFFIX}")
        with suppress(OSError):
            matches = (pattern.fullmatch(path.name) for path in self._stem.parent.iterdir())
            found = [match[1] for match in matches if match]
            return sorted(found, key=lambda name: self.path(name).stat().st_mtime_ns)
        return []
