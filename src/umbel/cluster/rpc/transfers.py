"""Streams files between disks in chunks, so that a node never holds a model in its memory.

A transfer names its content by hash, and begins at the offset that the receiver already holds.
"""

import asyncio
import hashlib
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Self, TypeVar

from umbel.cluster.rpc.partials import PartialFiles
from umbel.cluster.rpc.peer import Download, PeerError
from umbel.cluster.rpc.protocol import CHUNK_BYTES, FileHeader, HeldPrefix
from umbel.errors import DiskError
from umbel.runs.blobs import sha256_of
from umbel.runs.disk import write_atomically, writing

_T = TypeVar("_T")
_Header = TypeVar("_Header", bound=FileHeader)

MIN_CHUNK_BYTES = 1 << 14
_LARGE_BYTES = 1 << 17
_SYNC_BYTES = 1 << 23  # one long sync at the end would delay etcd's syncs on the same disk
_MAX_BACKLOG_BYTES = 1 << 20
_CHUNKS_IN_SENT = 32
_CHUNKS_A_SECOND = 50
_RETRY_SECONDS = 0.3


class BrokenTransferError(Exception):
    """More or fewer bytes arrived than were announced. Those that fit have been kept."""


class DamagedTransferError(Exception):
    """The file is whole, but has not the hash that was announced. It has been deleted."""


class Transfers:
    """Moves a node's files, and tracks when they occupy its link, since that distorts probes.

    `on_break` is called when `save` loses its connection in the middle of a file.
    """

    def __init__(self, on_break: Callable[[], None] = lambda: None) -> None:
        self.sent_bytes = self.received_bytes = 0
        self._on_break = on_break
        self._large_in_transit = 0
        self._ended_at = 0.0

    def was_busy_since(self, moment: float) -> bool:
        """Whether a large file has been in transit at any time since this `time.monotonic`."""
        return bool(self._large_in_transit) or self._ended_at > moment

    async def chunks(self, file: BinaryIO, offset: int = 0) -> AsyncGenerator[bytes, None]:
        """Read an open file from `offset` on, in chunks."""
        size_bytes, began = os.fstat(file.fileno()).st_size, time.monotonic()
        with self._in_transit(size_bytes - offset):
            for start in range(offset, size_bytes, CHUNK_BYTES):
                block = await _on_disk(size_bytes, os.pread, file.fileno(), CHUNK_BYTES, start)
                done = 0
                while done < len(block):
                    step = chunk_bytes(start + done - offset, time.monotonic() - began)
                    yield block[done : done + step]
                    self.sent_bytes += min(step, len(block) - done)
                    done += step

    async def receive(
        self,
        chunks: AsyncIterator[bytes],
        header: FileHeader,
        partials: PartialFiles,
        *,
        sync: bool = False,
    ) -> Path:
        """Write the rest of a file, check the hash of the whole, and return its partial's path."""
        sha256, size_bytes, done = header.sha256, header.size_bytes, header.offset
        held = partials.held(sha256)
        if done > min(size_bytes, held.offset if held else 0):
            raise BrokenTransferError(f"the first {done:,} bytes are not here")
        path = partials.path(sha256)
        try:
            with writing(path), partials.open(sha256) as file:
                async with _ChunkWriter(file, header, sync) as writer:
                    with self._in_transit(size_bytes - done):
                        while done < size_bytes:
                            chunk = await anext(chunks, b"")
                            if not 0 < len(chunk) <= size_bytes - done:
                                raise BrokenTransferError(f"{size_bytes:,} bytes were announced")
                            done += len(chunk)
                            self.received_bytes += len(chunk)
                            await writer.write(chunk)
                if await _on_disk(size_bytes, writer.finish) != sha256:
                    raise DamagedTransferError("the file was damaged on its way")
        except (DiskError, DamagedTransferError):
            with suppress(OSError):
                path.unlink()
            raise
        return path

    async def save(
        self,
        start: Callable[[HeldPrefix | None], AbstractAsyncContextManager[Download[_Header]]],
        path: Path,
        partials: PartialFiles,
        sha256: str | None = None,
        size_bytes: int | None = None,
        patience_seconds: float = 0,
    ) -> _Header:
        """Download a file, and give it the name `path` once it is whole, synced and checked.

        `start` asks for the file, given what is here of it. It is called again for as long as the
        attempts bring bytes, and for `patience_seconds` after the last that did.

        Raises:
            PeerError: The peer is out of reach, or has no intact file with this `sha256` and size.
        """
        progress_at, may_start_over = time.monotonic(), True
        while True:
            held = partials.held(sha256)
            try:
                async with start(held) as stream:
                    header = await stream.next()
                    _require_file(header, sha256, size_bytes)
                    whole = await self.receive(stream, header, partials, sync=True)
            except DamagedTransferError as error:
                # The damage may be in the part that was here, as after a power cut.
                if not (header.offset and may_start_over):
                    raise PeerError(str(error), "FAILED_PRECONDITION") from None
                may_start_over = False
            except BrokenTransferError as error:
                raise PeerError(str(error), "FAILED_PRECONDITION") from None
            except PeerError as error:
                if error.is_refusal:
                    raise
                if (now := partials.held(sha256)) and now.offset and now != held:
                    progress_at = time.monotonic()
                    self._on_break()
                elif time.monotonic() - progress_at >= patience_seconds:
                    raise
                else:
                    await asyncio.sleep(_RETRY_SECONDS)
            else:
                with writing(path):
                    whole.replace(path)
                return header

    @contextmanager
    def _in_transit(self, size_bytes: int) -> Iterator[None]:
        is_large = size_bytes >= _LARGE_BYTES
        self._large_in_transit += is_large
        try:
            yield
        finally:
            self._large_in_transit -= is_large
            self._ended_at = time.monotonic() if is_large else self._ended_at


class _ChunkWriter:
    """Writes the chunks of one attempt into a partial file, while the next ones are being read.

    A break loses whatever gRPC has received and not yet handed over, so reading must not wait for
    the disk. Leaving the `async with` block, even by an error, writes the rest.
    """

    def __init__(self, file: BinaryIO, header: FileHeader, sync: bool) -> None:
        self._file, self._header, self._sync = file, header, sync
        self._digest = hashlib.sha256()
        self._backlog: list[bytes] = []
        self._writing: asyncio.Task[None] | None = None
        file.seek(header.offset)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._writing:
            await self._writing

    async def write(self, chunk: bytes) -> None:
        is_behind = sum(map(len, self._backlog)) >= _MAX_BACKLOG_BYTES
        if self._writing and (is_behind or self._writing.done()):
            await asyncio.shield(self._writing)
            self._writing = None
        self._backlog.append(chunk)
        self._writing = self._writing or asyncio.create_task(self._write_backlog())

    def finish(self) -> str:
        """Return the hash of the whole file. What earlier attempts wrote is read back for that."""
        self._file.truncate()
        if self._sync:
            os.fsync(self._file.fileno())
        return sha256_of(self._file) if self._header.offset else self._digest.hexdigest()

    async def _write_backlog(self) -> None:
        while self._backlog:
            data, self._backlog = b"".join(self._backlog), []
            await _on_disk(self._header.size_bytes, self._write_now, data)

    def _write_now(self, data: bytes) -> None:
        self._file.write(data)
        self._file.flush()
        self._digest.update(data)
        if self._sync and self._file.tell() % _SYNC_BYTES < len(data):
            os.fsync(self._file.fileno())


def _require_file(header: FileHeader, sha256: str | None, size_bytes: int | None) -> None:
    if sha256 not in (None, header.sha256) or size_bytes not in (None, header.size_bytes):
        raise PeerError("it has another file", "FAILED_PRECONDITION")


def chunk_bytes(sent_bytes: int, seconds: float) -> int:
    """The size of the next chunk, after this attempt has sent so many bytes in so much time.

    A break loses the chunk that is under way, so a chunk should be brief. Large ones save CPU. The
    rate so far is too high while the socket's buffer fills, so a chunk is also small beside that.
    """
    share = sent_bytes / max(_CHUNKS_IN_SENT, _CHUNKS_A_SECOND * seconds)
    return min(max(int(share), MIN_CHUNK_BYTES), CHUNK_BYTES)


def resume_offset(held: HeldPrefix | None, sha256: str, size_bytes: int) -> int:
    """Where a sender begins: after what the receiver holds, if that is of this very content."""
    return held.offset if held and held.sha256 == sha256 and held.offset <= size_bytes else 0


def copy_file(file: BinaryIO, target: Path) -> None:
    """Copy an open file to `target`, whole or not at all."""
    write_atomically(target, iter(lambda: file.read(CHUNK_BYTES), b""))


async def _on_disk(size_bytes: int, step: Callable[..., _T], *arguments: Any) -> _T:
    """Use a thread, so that a slow disk cannot stop the heartbeats, unless the file is small."""
    if size_bytes < _LARGE_BYTES:
        return step(*arguments)
    return await asyncio.to_thread(step, *arguments)
