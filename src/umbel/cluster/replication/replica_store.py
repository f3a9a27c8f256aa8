"""A voter's copies of the checkpoints. A blob is named by its SHA-256, which every use checks."""

import asyncio
import hashlib
import os
from collections.abc import AsyncGenerator, Collection, Iterable, Mapping, Sequence
from contextlib import aclosing, suppress
from functools import partial
from pathlib import Path

from umbel.cluster.membership.roster import Member
from umbel.cluster.rpc.peer import PeerError
from umbel.cluster.rpc.protocol import BLOB, CHUNK_BYTES, BlobRequest, FileHeader
from umbel.cluster.rpc.server import RefusedError
from umbel.cluster.rpc.transfers import BrokenTransferError
from umbel.cluster.state.node_state import NodeState
from umbel.cluster.state.records import Commit
from umbel.cluster.tasks import stop
from umbel.runs.blobs import Blobs
from umbel.runs.disk import sync_names, write_whole, writing

_ABSENT = (0, 0)


class ReplicaStore:
    """Fetches one blob at a time, so that a slow voter finishes some rather than starts many."""

    def __init__(self, outlook: NodeState) -> None:
        self._outlook = outlook
        self._blobs = Blobs(outlook.home.blobs)
        self._checked: dict[str, tuple[int, int]] = {}
        self._pins: dict[str, int] = {}
        self._previous: Commit | None = None
        self._fetching: asyncio.Task[bool] | None = None

    def path(self, name: str) -> Path:
        """Where a blob is."""
        return self._blobs.path(name)

    def pin(self, names: Iterable[str], number: int) -> None:
        """Keep blobs for the commit with this number, which is not made yet."""
        self._pins |= dict.fromkeys(names, number)

    def trust(self, names: Iterable[str]) -> dict[str, int]:
        """Give the sizes of blobs that this node has just written itself."""
        stamps = {name: self._checked.setdefault(name, self._stamp(name)) for name in names}
        return {name: size for name, (size, _) in stamps.items()}

    def distrust(self) -> None:
        """Have every blob hashed again. A disk can rot without a trace in a file's times."""
        self._checked.clear()

    async def hold(self, blobs: Mapping[str, int], sources: Collection[Member]) -> bool:
        """Fetch those that are missing or damaged, and say whether all are on this disk now."""
        # The small ones first: by the time that a model has come, its sources may have pruned them.
        for name, size_bytes in sorted(blobs.items(), key=lambda blob: blob[1]):
            if self._is_checked(name):
                continue
            while self._fetching and not self._fetching.done():
                await asyncio.wait([self._fetching])
            # It goes on if its caller is cancelled, as when the others have made a majority.
            self._fetching = asyncio.create_task(self._secure(name, size_bytes, sources))
            if not await asyncio.shield(self._fetching):
                return False
        return True

    async def take(self, blobs: Sequence[bytes]) -> None:
        """Sync blobs that have come unasked."""

        def sync(files: Iterable[Path]) -> list[str]:
            names = [hashlib.sha256(blob).hexdigest() for blob in blobs]
            for name, blob, file in zip(names, blobs, files, strict=True):
                write_whole(file, [blob])
                with writing(file):
                    file.replace(self.path(name))
            sync_names(self._outlook.home.blobs)
            return names

        names = await asyncio.to_thread(sync, [self._outlook.home.new_spool_file() for _ in blobs])
        self._checked |= {name: self._stamp(name) for name in names}

    def prune(self, commit: Commit) -> None:
        """Delete what neither this commit, nor the one before, nor one to come needs.

        Nothing goes at the first commit after a start, since the pins from before are not known.
        """
        previous, self._previous = self._previous, commit
        if not previous or previous.number >= commit.number:
            self._previous = previous or commit
            return
        self._pins = {name: number for name, number in self._pins.items() if number > commit.number}
        kept = {*self._pins, *commit.checkpoint.blobs, *previous.checkpoint.blobs}
        self._blobs.keep_only(kept)
        self._checked = {name: stamp for name, stamp in self._checked.items() if name in kept}

    def copy(self, name: str, target: Path) -> None:
        """Give a user a blob as a file of its own, which they may do anything to."""
        with self.path(name).open("rb") as file:
            write_whole(target, iter(partial(file.read, CHUNK_BYTES), b""))

    async def serve(self, _voter: Member, request: BlobRequest) -> AsyncGenerator[bytes, None]:
        """Send a blob. Its receiver checks it."""
        try:
            file = self.path(request.name).open("rb")
        except OSError:
            raise RefusedError("that blob is not here") from None
        with file:
            yield FileHeader(size_bytes=os.fstat(file.fileno()).st_size).encode()
            async with aclosing(self._outlook.transfers.chunks(file)) as chunks:
                async for chunk in chunks:
                    yield chunk

    async def close(self) -> None:
        """Break off a fetch."""
        await stop(self._fetching)

    def _is_checked(self, name: str) -> bool:
        return self._checked.get(name) == self._stamp(name) != _ABSENT

    def _stamp(self, name: str) -> tuple[int, int]:
        with suppress(OSError):
            status = self.path(name).stat()
            return status.st_size, status.st_mtime_ns
        return _ABSENT

    async def _secure(self, name: str, size_bytes: int, sources: Collection[Member]) -> bool:
        stamp, path = self._stamp(name), self.path(name)
        if self._is_checked(name):
            return True
        if stamp != _ABSENT:
            with suppress(OSError):
                if await asyncio.to_thread(self._blobs.is_intact, name):
                    self._checked[name] = stamp
                    return True
        if self._stamp(name) == stamp != _ABSENT:  # else it has come or gone meanwhile
            path.unlink()
            self._outlook.log("damage", {"blob": name})
            self._outlook.tell(f"{path} is damaged, and is fetched again", is_warning=True)
        for source in sources:
            with suppress(PeerError, BrokenTransferError):
                await self._fetch(name, size_bytes, source)
                self._checked[name] = self._stamp(name)
                return True
        return False

    async def _fetch(self, name: str, size_bytes: int, source: Member) -> None:
        outlook, file = self._outlook, self._outlook.home.new_spool_file()
        async with outlook.peer(source).download(BLOB, BlobRequest(name=name)) as download:
            if (await download.next()).size_bytes != size_bytes:
                raise BrokenTransferError("its copy has another size")
            await outlook.transfers.fetch(download, size_bytes, name, self.path(name), file)
        await asyncio.to_thread(sync_names, outlook.home.blobs)
