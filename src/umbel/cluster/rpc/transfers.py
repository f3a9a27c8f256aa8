"""Streams files between disks in chunks, so that a node never holds a model in its memory."""

import asyncio
import hashlib
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from umbel.cluster.rpc.peer import Download, PeerError
from umbel.cluster.rpc.protocol import CHUNK_BYTES, FileHeader
from umbel.runs.disk import write_atomically, writing

_T = TypeVar("_T")

_LARGE_BYTES = 1 << 17
_SYNC_BYTES = 1 << 23  # one long sync at the end would delay etcd's syncs on the same disk


class BrokenTransferError(Exception):
    """More or fewer bytes arrived than were announced."""


class Transfers:
    """Moves a node's files, and tracks when they occupy its link, since that distorts probes."""

    def __init__(self) -> None:
        self._large_in_transit = 0
        self._ended_at = 0.0

    def was_busy_since(self, moment: float) -> bool:
        """Whether a large file has been in transit at any time since this `time.monotonic`."""
        return bool(self._large_in_transit) or self._ended_at > moment

    async def chunks(self, file: BinaryIO) -> AsyncGenerator[bytes, None]:
        """Read an open file from its start, in chunks."""
        size_bytes = os.fstat(file.fileno()).st_size
        with self._in_transit(size_bytes):
            for start in range(0, size_bytes, CHUNK_BYTES):
                yield await _on_disk(size_bytes, os.pread, file.fileno(), CHUNK_BYTES, start)

    async def spool(self, chunks: AsyncIterator[bytes], size_bytes: int, path: Path) -> float:
        """Write a message to a temporary file, and return how long it took to arrive."""
        began = time.monotonic()
        await self._receive(chunks, size_bytes, path, is_kept=False)
        return time.monotonic() - began

    async def save(
        self,
        download: AbstractAsyncContextManager[Download[FileHeader]],
        path: Path,
        partial: Path,
        sha256: str | None = None,
        size_bytes: int | None = None,
    ) -> FileHeader:
        """Download a file to `partial`, and rename it to `path` if its hash is right.

        Raises:
            PeerError: The file is damaged, or is not the one with this `sha256` and size.
        """
        async with download as stream:
            header = await stream.next()
            sha256 = sha256 or header.sha256
            if header.sha256 not in (None, sha256) or size_bytes not in (None, header.size_bytes):
                raise PeerError("it has another file")
            try:
                received = await self._receive(stream, header.size_bytes, partial, is_kept=True)
            except BrokenTransferError as error:
                raise PeerError(str(error)) from None
        if received != sha256:
            partial.unlink()
            raise PeerError("the file was damaged on its way")
        with writing(path):
            partial.replace(path)
        return header

    async def _receive(
        self, chunks: AsyncIterator[bytes], size_bytes: int, path: Path, *, is_kept: bool
    ) -> str:
        """Write `size_bytes` to a file. If it `is_kept`, also sync it and return its hash."""
        digest, done = hashlib.sha256(), 0

        def write(chunk: bytes) -> None:
            file.write(chunk)
            if is_kept:
                digest.update(chunk)
                if done == size_bytes or done % _SYNC_BYTES < len(chunk):
                    file.flush()
                    os.fsync(file.fileno())

        try:
            with self._in_transit(size_bytes), writing(path), path.open("wb") as file:
                while done < size_bytes:
                    chunk = await anext(chunks, b"")
                    if not 0 < len(chunk) <= size_bytes - done:
                        raise BrokenTransferError(f"{size_bytes:,} bytes were announced")
                    done += len(chunk)
                    await _on_disk(size_bytes, write, chunk)
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        return digest.hexdigest()

    @contextmanager
    def _in_transit(self, size_bytes: int) -> Iterator[None]:
        is_large = size_bytes >= _LARGE_BYTES
        self._large_in_transit += is_large
        try:
            yield
        finally:
            self._large_in_transit -= is_large
            self._ended_at = time.monotonic() if is_large else self._ended_at


def copy_file(file: BinaryIO, target: Path) -> None:
    """Copy an open file to `target`, whole or not at all."""
    write_atomically(target, iter(lambda: file.read(CHUNK_BYTES), b""))


async def _on_disk(size_bytes: int, step: Callable[..., _T], *arguments: Any) -> _T:
    """Use a thread, so that a slow disk cannot stop the heartbeats, unless the file is small."""
    if size_bytes < _LARGE_BYTES:
        return step(*arguments)
    return await asyncio.to_thread(step, *arguments)
