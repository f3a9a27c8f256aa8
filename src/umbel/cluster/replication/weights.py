"""Gives out a run's weights: the final ones, or else those of the last round that a node holds."""

import asyncio
import os
import subprocess
import tempfile
from collections.abc import AsyncGenerator
from contextlib import AbstractAsyncContextManager, aclosing, suppress
from pathlib import Path
from typing import BinaryIO

from umbel.cluster.rpc.partials import PartialFiles
from umbel.cluster.rpc.peer import Download, Peer, PeerError
from umbel.cluster.rpc.protocol import WEIGHTS, HeldPrefix, WeightsHeader, WeightsRequest
from umbel.cluster.rpc.transfers import Transfers, resume_offset
from umbel.cluster.state.records import ModelBlob, NodeView
from umbel.cluster.state.run_folder import NodeRunFolder
from umbel.errors import RunError
from umbel.runs.blobs import Blobs, sha256_of
from umbel.runs.disk import writing
from umbel.runtime.environment import app_environment
from umbel.runtime.processes import start_python
from umbel.units import format_bytes

_MAX_KEPT_OPEN = 3


def open_weights(run_folder: NodeRunFolder, view: NodeView) -> tuple[WeightsHeader, BinaryIO]:
    """Open the newest weights in a node's folder, as safetensors. This blocks while it hashes."""
    if (ending := view.ending) and (ending.weights or not ending.error):
        if not ending.weights:
            raise RunError("the ServerApp left no weights")
        for path in (run_folder.weights, Blobs(run_folder.blobs).path(ending.weights)):
            if file := _open_if_intact(path, ending.weights):
                return WeightsHeader(
                    size_bytes=ending.weights_bytes, round=ending.round, sha256=ending.weights
                ), file
        raise RunError("it has no intact copy of the final weights")
    if not view.model:
        raise RunError("it holds no checkpoint" if view.round else "no round is committed yet")
    file = _export(run_folder, view.model)
    size_bytes = os.fstat(file.fileno()).st_size
    return WeightsHeader(
        size_bytes=size_bytes, round=view.model.round, sha256=sha256_of(file)
    ), file


class WeightsServer:
    """Sends the weights. It prepares them once for all who ask, so that no client can tie it up."""

    def __init__(self, run_folder: NodeRunFolder, transfers: Transfers) -> None:
        self._run_folder = run_folder
        self._transfers = transfers
        self._prepared: asyncio.Task[tuple[WeightsHeader, BinaryIO]] | None = None
        self._prepared_for: object = None
        self._recent: dict[str, tuple[WeightsHeader, BinaryIO]] = {}
        """What was sent last, by hash, or a download that breaks in each round would never end."""

    async def send(self, view: NodeView, request: WeightsRequest) -> AsyncGenerator[bytes, None]:
        """Stream the newest weights that `view` names: a header, and then the missing bytes."""
        held = request.held
        begun = self._recent.get(held.sha256) if held and request.is_reconnection else None
        header, file = begun or await self._newest(view)  # closed with its last reference
        self._recent.pop(header.sha256, None)
        self._recent[header.sha256] = header, file
        if len(self._recent) > _MAX_KEPT_OPEN:
            del self._recent[next(iter(self._recent))]
        offset = resume_offset(held, header.sha256, header.size_bytes)
        yield header.model_copy(update={"offset": offset}).encode()
        async with aclosing(self._transfers.chunks(file, offset)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def _newest(self, view: NodeView) -> tuple[WeightsHeader, BinaryIO]:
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
        return await asyncio.shield(self._prepared)


async def fetch_weights(
    peer: Peer,
    transfers: Transfers,
    target: Path,
    sha256: str | None = None,
    *,
    run: str | None = None,
    patience_seconds: float = 0,
) -> WeightsHeader:
    """Download a node's weights, whole or not at all. With `sha256`, accept only those.

    Until they are whole, they are in a partial file beside `target`, from which any later call goes
    on. A broken link has `patience_seconds` to come back.
    """
    partials = PartialFiles(target)
    held_before = partials.held(sha256)

    def start(held: HeldPrefix | None) -> AbstractAsyncContextManager[Download[WeightsHeader]]:
        request = WeightsRequest(run=run, held=held, is_reconnection=held != held_before)
        return peer.download(WEIGHTS, request)

    try:
        return await transfers.save(start, target, partials, sha256, None, patience_seconds)
    except PeerError as error:
        if error.is_refusal or not (held := partials.held(sha256)):
            raise
        kept = f"{format_bytes(held.offset)} have arrived, and are kept for the next try"
        raise PeerError(f"{error}; {kept}", error.code) from None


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
