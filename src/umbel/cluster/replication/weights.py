"""Gives out a run's weights: the final ones, or else those of the last round that a node holds."""

import asyncio
import os
import subprocess
import tempfile
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from pathlib import Path
from typing import BinaryIO

from umbel.cluster.rpc.peer import Peer
from umbel.cluster.rpc.protocol import WEIGHTS, EmptyMessage, FileHeader
from umbel.cluster.rpc.transfers import Transfers
from umbel.cluster.state.records import ModelBlob, NodeView
from umbel.cluster.state.run_folder import NodeRunFolder
from umbel.errors import RunError
from umbel.runs.blobs import Blobs, sha256_of
from umbel.runs.disk import PARTIAL_SUFFIX, writing
from umbel.runtime.environment import app_environment
from umbel.runtime.processes import start_python


def open_weights(run_folder: NodeRunFolder, view: NodeView) -> tuple[FileHeader, BinaryIO]:
    """Open the newest weights in a node's folder, as safetensors. This blocks while it hashes."""
    if (ending := view.ending) and (ending.weights or not ending.error):
        if not ending.weights:
            raise RunError("the ServerApp left no weights")
        for path in (run_folder.weights, Blobs(run_folder.blobs).path(ending.weights)):
            if file := _open_if_intact(path, ending.weights):
                return FileHeader(
                    size_bytes=ending.weights_bytes, round=ending.round, sha256=ending.weights
                ), file
        raise RunError("it has no intact copy of the final weights")
    if not view.model:
        raise RunError("it holds no checkpoint" if view.round else "no round is committed yet")
    file = _export(run_folder, view.model)
    size_bytes = os.fstat(file.fileno()).st_size
    return FileHeader(size_bytes=size_bytes, round=view.model.round, sha256=sha256_of(file)), file


class WeightsServer:
    """Sends the weights. It prepares them once for all who ask, so that no client can tie it up."""

    def __init__(self, run_folder: NodeRunFolder, transfers: Transfers) -> None:
        self._run_folder = run_folder
        self._transfers = transfers
        self._prepared: asyncio.Task[tuple[FileHeader, BinaryIO]] | None = None
        self._prepared_for: object = None

    async def send(self, view: NodeView) -> AsyncGenerator[bytes, None]:
        """Stream the newest weights that `view` names: a header, and then the bytes."""
        while self._prepared and not self._prepared.done():
            await asyncio.wait([self._prepared])
        if (
            not self._prepared
            or self._prepared.exception()
            or self._prepared_for != (view.ending, view.model)
        ):
            self._prepared_for = view.ending, view.model
            self._prepared = asyncio.create_task(
                asyncio.to_thread(open_weights, self._run_folder, view)
            )
        header, file = await asyncio.shield(self._prepared)  # closed with its last reference
        yield header.encode()
        async with aclosing(self._transfers.chunks(file)) as chunks:
            async for chunk in chunks:
                yield chunk


async def fetch_weights(
    peer: Peer, transfers: Transfers, target: Path, sha256: str | None = None
) -> FileHeader:
    """Download a node's weights, whole or not at all. With `sha256`, accept only those."""
    partial = target.with_name(f"{target.name}{PARTIAL_SUFFIX}")
    return await transfers.save(peer.download(WEIGHTS, EmptyMessage()), target, partial, sha256)


def _open_if_intact(path: Path, sha256: str) -> BinaryIO | None:
    with suppress(OSError):
        if sha256_of(file := path.open("rb", 0)) == sha256:
            return file
        file.close()
    return None


def _export(run_folder: NodeRunFolder, model: ModelBlob) -> BinaryIO:
    """Extract the weights from a checkpoint, in a subprocess since that takes Flower."""
    if not (checkpoint := _open_if_intact(Blobs(run_folder.blobs).path(model.blob), model.blob)):
        raise RunError(f"its checkpoint of round {model.round} is missing or damaged")
    with checkpoint, writing(run_folder.path):
        weights = tempfile.TemporaryFile(dir=run_folder.path)  # noqa: SIM115
        process = start_python(
            "umbel.cluster.app.export_weights",
            [checkpoint.fileno(), weights.fileno()],
            stderr=subprocess.PIPE,
            env=app_environment(os.environ, 1),
        )
        last_line = process.communicate()[1].decode(errors="replace").strip().rpartition("\n")[2]
    if process.returncode:
        weights.close()
        raise RunError(f"cannot take the weights out of the checkpoint: {last_line}")
    return weights
