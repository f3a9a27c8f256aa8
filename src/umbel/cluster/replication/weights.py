"""Gives out a run's weights: the final ones, or else those of the last round that a node holds."""

import asyncio
import os
import subprocess
import tempfile
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from pathlib import Path
from typing import BinaryIO

from umbel.cluster.rpc.peer import Peer, PeerError
from umbel.cluster.rpc.protocol import WEIGHTS, EmptyMessage, FileHeader
from umbel.cluster.rpc.transfers import BrokenTransferError, Transfers
from umbel.cluster.state.records import ModelBlob, NodeView
from umbel.cluster.state.run_folder import NodeRunFolder
from umbel.errors import RunError
from umbel.runs.blobs import Blobs, sha256_of
from umbel.runs.disk import PARTIAL_SUFFIX, writing
from umbel.runtime.environment import app_environment
from umbel.runtime.processes import start_python


def open_weights(home: NodeRunFolder, view: NodeView) -> tuple[FileHeader, BinaryIO]:
    """The newest weights in a node's folder, as safetensors. This takes a while."""
    if (ending := view.ending) and (ending.weights or not ending.error):
        if not ending.weights:
            raise RunError("the ServerApp left no weights")
        for path in (home.weights, Blobs(home.blobs).path(ending.weights)):
            if file := _intact(path, ending.weights):
                return FileHeader(
                    size_bytes=ending.weights_bytes, round=ending.round, sha256=ending.weights
                ), file
        raise RunError("it has no intact copy of the final weights")
    if not view.model:
        raise RunError("it holds no checkpoint" if view.round else "no round is committed yet")
    file = _export(home, view.model)
    size_bytes = os.fstat(file.fileno()).st_size
    return FileHeader(size_bytes=size_bytes, round=view.model.round, sha256=sha256_of(file)), file


class WeightsServer:
    """Serves them. They are made ready once for all who ask, so that no client can tie it up."""

    def __init__(self, home: NodeRunFolder, transfers: Transfers) -> None:
        self._home = home
        self._transfers = transfers
        self._ready: asyncio.Task[tuple[FileHeader, BinaryIO]] | None = None
        self._source: object = None

    async def send(self, view: NodeView) -> AsyncGenerator[bytes, None]:
        """The weights that a view names."""
        while self._ready and not self._ready.done():
            await asyncio.wait([self._ready])
        if not self._ready or self._ready.exception() or self._source != (view.ending, view.model):
            self._source = view.ending, view.model
            self._ready = asyncio.create_task(asyncio.to_thread(open_weights, self._home, view))
        head, file = await asyncio.shield(self._ready)  # it closes when its last sender ends
        yield head.encode()
        async with aclosing(self._transfers.chunks(file)) as chunks:
            async for chunk in chunks:
                yield chunk


async def fetch_weights(
    peer: Peer, transfers: Transfers, target: Path, sha256: str | None = None
) -> FileHeader:
    """Store a node's weights, whole or not at all. With `sha256`, only those very ones."""
    partial = target.with_name(f"{target.name}{PARTIAL_SUFFIX}")
    async with peer.download(WEIGHTS, EmptyMessage()) as download:
        head = await download.next()
        if sha256 and head.sha256 != sha256:
            raise PeerError("it does not have the final weights yet")
        try:
            await transfers.fetch(download, head.size_bytes, head.sha256 or "", target, partial)
        except BrokenTransferError as error:
            raise PeerError(str(error)) from None
    return head


def _intact(path: Path, sha256: str) -> BinaryIO | None:
    with suppress(OSError):
        if sha256_of(file := path.open("rb", 0)) == sha256:
            return file
        file.close()
    return None


def _export(home: NodeRunFolder, model: ModelBlob) -> BinaryIO:
    if not (checkpoint := _intact(Blobs(home.blobs).path(model.blob), model.blob)):
        raise RunError(f"its checkpoint of round {model.round} is missing or damaged")
    with checkpoint, writing(home.path):
        weights = tempfile.TemporaryFile(dir=home.path)  # noqa: SIM115
        process = start_python(
            "umbel.cluster.app.export_weights",
            [checkpoint.fileno(), weights.fileno()],
            stderr=subprocess.PIPE,
            env=app_environment(os.environ, 1),
        )
        complaint = process.communicate()[1].decode(errors="replace").strip().rpartition("\n")[2]
    if process.returncode:
        weights.close()
        raise RunError(f"cannot take the weights out of the checkpoint: {complaint}")
    return weights
