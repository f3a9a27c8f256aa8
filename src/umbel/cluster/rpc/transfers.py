"""Files go between disks in chunks, so a node never holds a model in its memory."""

import asyncio
import hashlib
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from umbel.cluster.rpc.protocol import CHUNK_BYTES
from umbel.runs.disk import writing

_T = TypeVar("_T")

_LARGE_BYTES = 1 << 17
_SYNC_BYTES = 1 << 23  # one long sync at the end would hold up etcd's on the same disk


class BrokenTransferError(Exception):
    """Other bytes came than were announced."""


class Received(NamedTuple):
    """A file that has come in."""

    sha256: str
    seconds: float


class Transfers:
    """Moves a node's files, and knows when its link is busy with them."""

    def __init__(self) -> None:
        self._large = 0
        self._ended_at = 0.0

    def was_busy_since(self, moment: float) -> bool:
        """Whether a large file has been on its way since then."""
        return bool(self._large) or self._ended_at > moment

    async def chunks(self, file: BinaryIO) -> AsyncGenerator[bytes, None]:
        """The bytes of an open file."""
        size_bytes = os.fstat(file.fileno()).st_size
        with self._moving(size_bytes):
            for start in range(0, size_bytes, CHUNK_BYTES):
                yield await _on_disk(size_bytes, os.pread, file.fileno(), CHUNK_BYTES, start)

    async def receive(
        self, chunks: AsyncIterator[bytes], size_bytes: int, path: Path, *, is_kept: bool
    ) -> Received:
        """Write so many bytes to a file. One that `is_kept` is also hashed and synced."""
        digest, began, done = hashlib.sha256(), time.monotonic(), 0

        def write(chunk: bytes) -> None:
            file.write(chunk)
            if is_kept:
                digest.update(chunk)
                if done == size_bytes or done % _SYNC_BYTES < len(chunk):
                    file.flush()
                    os.fsync(file.fileno())

        try:
            with self._moving(size_bytes), writing(path), path.open("wb") as file:
                while done < size_bytes:
                    chunk = await anext(chunks, b"")
                    if not 0 < len(chunk) <= size_bytes - done:
                        raise BrokenTransferError(f"{size_bytes:,} bytes were announced")
                    done += len(chunk)
                    await _on_disk(size_bytes, write, chunk)
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        return Received(digest.hexdigest(), time.monotonic() - began)

    async def fetch(
        self, chunks: AsyncIterator[bytes], size_bytes: int, sha256: str, path: Path, partial: Path
    ) -> None:
        """Store a file by way of `partial`, and only if it has this hash."""
        if (await self.receive(chunks, size_bytes, partial, is_kept=True)).sha256 != sha256:
            partial.unlink()
            raise BrokenTransferError("the file was damaged on its way")
        with writing(path):
            partial.replace(path)

    @contextmanager
    def _moving(self, size_bytes: int) -> Iterator[None]:
        is_large = size_bytes >= _LARGE_BYTES
        self._large += is_large
        try:
            yield
        finally:
            self._large -= is_large
            self._ended_at = time.monotonic() if is_large else self._ended_at


async def _on_disk(size_bytes: int, step: Callable[..., _T], *arguments: Any) -> _T:
    """A slow disk must not stop the heartbeats, but a small file is not worth a thread."""
    if size_bytes < _LARGE_BYTES:
        return step(*arguments)
    return await asyncio.to_thread(step, *arguments)
