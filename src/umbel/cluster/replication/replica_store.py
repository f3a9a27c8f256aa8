"""A voter's copies of the checkpoints' blobs. Each is named by its SHA-256, and checked by it."""

import asyncio
import hashlib
import os
from collections.abc import AsyncGenerator, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from umbel.cluster.membership.roster import Member
from umbel.cluster.rpc.partials import PartialFiles
from umbel.cluster.rpc.peer import Download, PeerError
from umbel.cluster.rpc.peer_pool import PeerPool
from umbel.cluster.rpc.protocol import BLOB, BlobRequest, FileHeader, HeldPrefix
from umbel.cluster.rpc.server import RefusedError
from umbel.cluster.rpc.transfers import Transfers, copy_file, resume_offset
from umbel.cluster.state.records import Commit
from umbel.cluster.state.reporter import NodeReporter
from umbel.cluster.state.run_folder import NodeRunFolder
from umbel.cluster.tasks import stop
from umbel.runs.blobs import Blobs
from umbel.runs.disk import sync_directory, write_atomically, writing

_Stamp = tuple[int, int]
"""A file's size and modification time. While they stay the same, it is not hashed again."""

_ABSENT = (0, 0)
_MAX_PARTIALS = 4  # the last commit and the next may each have two large blobs


@dataclass(eq=False)
class ReplicaStore:
    """Fetches one blob at a time, so that a slow voter finishes some rather than starts many."""

    run_folder: NodeRunFolder
    reporter: NodeReporter
    peers: PeerPool
    transfers: Transfers

    def __post_init__(self) -> None:
        self._blobs = Blobs(self.run_folder.blobs)
        self._partials = PartialFiles(self.run_folder.incoming / "blob", _MAX_PARTIALS)
        self._verified: dict[str, _Stamp] = {}
        self._pins: dict[str, int] = {}
        self._previous_commit: Commit | None = None
        self._fetching: asyncio.Task[bool] | None = None

    def pin(self, names: Iterable[str], number: int) -> None:
        """Keep blobs from being pruned until the commit with this number has been made."""
        self._pins |= dict.fromkeys(names, number)

    def add_own(self, names: Iterable[str]) -> dict[str, int]:
        """Accept, without hashing, blobs that this node has just written. Returns their sizes."""
        stamps = {name: self._verified.setdefault(name, self._stamp(name)) for name in names}
        return {name: size_bytes for name, (size_bytes, _) in stamps.items()}

    async def add_inline(self, blobs: Sequence[bytes]) -> None:
        """Store and sync small blobs that came inside the leader's request."""

        def sync(spool_files: Iterable[Path]) -> list[str]:
            names = [hashlib.sha256(blob).hexdigest() for blob in blobs]
            for name, blob, file in zip(names, blobs, spool_files, strict=True):
                write_atomically(file, [blob])
                with writing(file):
                    file.replace(self._blobs.path(name))
            sync_directory(self.run_folder.blobs)
            return names

        names = await asyncio.to_thread(sync, [self.run_folder.new_spool_file() for _ in blobs])
        self._verified |= {name: self._stamp(name) for name in names}

    def forget_verifications(self) -> None:
        """Have every blob hashed again, since a disk can corrupt a file and leave its stamp."""
        self._verified.clear()

    async def ensure(self, blobs: Mapping[str, int], sources: Collection[Member]) -> bool:
        """Fetch the blobs that are missing or damaged. Returns whether all are on this disk now."""
        # The small ones first: by the time that a model has come, its sources may have pruned them.
        for name, size_bytes in sorted(blobs.items(), key=lambda blob: blob[1]):
            if self._is_verified(name):
                continue
            while self._fetching and not self._fetching.done():
                await asyncio.wait([self._fetching])
            # A fetch outlives a caller that is cancelled, as when other voters made the majority.
            self._fetching = asyncio.create_task(self._verify_or_fetch(name, size_bytes, sources))
            # If it then fails, the next fetch reports the cause, so asyncio need not log it.
            self._fetching.add_done_callback(lambda task: task.cancelled() or task.exception())
            if not await asyncio.shield(self._fetching):
                return False
        return True

    def prune(self, commit: Commit) -> None:
        """Delete the blobs that neither this commit, nor the one before, nor a later one needs.

        The first commit after a restart deletes nothing, since the earlier pins are not known.
        """
        previous = self._previous_commit
        if previous and previous.number >= commit.number:
            return
        self._previous_commit = commit
        if not previous:
            return
        self._pins = {name: number for name, number in self._pins.items() if number > commit.number}
        kept = {*self._pins, *commit.checkpoint.blobs, *previous.checkpoint.blobs}
        self._blobs.keep_only(kept)
        if not self._fetching or self._fetching.done():
            self._partials.keep_only(kept)
        self._verified = {name: stamp for name, stamp in self._verified.items() if name in kept}

    def read(self, name: str) -> bytes:
        """The bytes of a small blob."""
        with writing(self.run_folder.blobs):
            return self._blobs.path(name).read_bytes()

    def copy(self, name: str, target: Path) -> None:
        """Copy a blob for the user. A link would let a change to the copy damage the blob."""
        with self._blobs.path(name).open("rb") as file:
            copy_file(file, target)

    async def serve_blob(self, _voter: Member, request: BlobRequest) -> AsyncGenerator[bytes, None]:
        """Send a blob to another voter, which checks its hash."""
        try:
            file = self._blobs.path(request.name).open("rb")
        except OSError:
            raise RefusedError("that blob is not here") from None
        with file:
            size_bytes = os.fstat(file.fileno()).st_size
            offset = resume_offset(request.held, request.name, size_bytes)
            yield FileHeader(size_bytes=size_bytes, sha256=request.name, offset=offset).encode()
            async with aclosing(self.transfers.chunks(file, offset)) as chunks:
                async for chunk in chunks:
                    yield chunk

    async def close(self) -> None:
        """Cancel the fetch that is under way."""
        await stop(self._fetching)

    def _is_verified(self, name: str) -> bool:
        return self._verified.get(name) == self._stamp(name) != _ABSENT

    def _stamp(self, name: str) -> _Stamp:
        with suppress(OSError):
            status = self._blobs.path(name).stat()
            return status.st_size, status.st_mtime_ns
        return _ABSENT

    def _download(
        self, source: Member, name: str, held: HeldPrefix | None
    ) -> AbstractAsyncContextManager[Download[FileHeader]]:
        return self.peers[source].download(BLOB, BlobRequest(name=name, held=held))

    async def _verify_or_fetch(
        self, name: str, size_bytes: int, sources: Collection[Member]
    ) -> bool:
        stamp, path = self._stamp(name), self._blobs.path(name)
        if self._is_verified(name):
            return True
        if stamp != _ABSENT:
            with suppress(OSError):
                if await asyncio.to_thread(self._blobs.is_intact, name):
                    self._verified[name] = stamp
                    return True
        if self._stamp(name) == stamp != _ABSENT:  # else it was written or pruned while hashed
            path.unlink()
            self.reporter.log("damage", {"blob": name})
            self.reporter.warn(f"{path} is damaged, and is fetched again")
        for source in sources:
            with suppress(PeerError):
                start = partial(self._download, source, name)
                await self.transfers.save(start, path, self._partials, name, size_bytes)
                await asyncio.to_thread(sync_directory, self.run_folder.blobs)
                self._verified[name] = self._stamp(name)
                return True
        return False
