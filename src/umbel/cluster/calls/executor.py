"""A client's side of the calls: get each from the leader, run it in the worker, send the reply."""

import asyncio
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from umbel.cluster.app.ipc import CallDone, RunCall
from umbel.cluster.app.processes import AppLauncher, AppProcess
from umbel.cluster.calls.dispatcher import size_limit_fault
from umbel.cluster.calls.speed_test import take_speed_test
from umbel.cluster.membership.node_folder import NodeFolder
from umbel.cluster.rpc.partials import PartialFiles
from umbel.cluster.rpc.peer import Download, Peer, PeerError
from umbel.cluster.rpc.peer_pool import PeerPool
from umbel.cluster.rpc.protocol import (
    CALLS,
    IS_CALL_OPEN,
    REPLY,
    CallRequest,
    CallResponse,
    CallSubscription,
    RemoteFault,
)
from umbel.cluster.rpc.transfers import (
    MIN_CHUNK_BYTES,
    BrokenTransferError,
    DamagedTransferError,
    Transfers,
)
from umbel.cluster.state.node_state import NodeState
from umbel.cluster.state.records import Term
from umbel.cluster.state.reporter import NodeReporter
from umbel.cluster.state.run_folder import NodeRunFolder
from umbel.cluster.tasks import race, stop
from umbel.cluster.telemetry.prober import Prober
from umbel.cluster.telemetry.profiles import OwnProfile
from umbel.errors import UmbelError
from umbel.runs.disk import DiskFullError
from umbel.runs.events import Failure, Notice
from umbel.runtime.processes import ProcessDiedError

_FIRST_RETRY_SECONDS = 0.02
_RETRY_SECONDS = 0.3
_INTERRUPT_SECONDS = 2.0
_EXIT_SECONDS = 10.0


@dataclass(eq=False)
class CallExecutor:
    """Runs one call at a time. A call survives a lost connection; only a newer one cancels it."""

    folder: NodeFolder
    run_folder: NodeRunFolder
    state: NodeState
    reporter: NodeReporter
    peers: PeerPool
    transfers: Transfers
    prober: Prober
    own_profile: OwnProfile
    aggregator_trains: bool
    launcher: AppLauncher
    worker: AppProcess

    def __post_init__(self) -> None:
        self._request: CallRequest | None = None
        self._message_seconds: float | None = None
        """How long the content of `_request` took to arrive, if it came in one go."""
        self._task: asyncio.Task[None] | None = None
        """Runs `_request`, and sends its reply."""
        self._task_failed: asyncio.Future[None] = asyncio.Future()
        self._shown_places: set[str] = set()
        """The places in the app whose traceback the user has seen."""
        self._message = PartialFiles(self.run_folder.incoming / "message")
        """The last call's content. Even a whole one is kept, for a call that is repeated."""

    async def run(self) -> None:
        """Serve each leader in turn until cancelled. One of an older epoch is never dialled."""
        state = self.state
        try:
            while True:
                term = await state.changes.until(lambda: state.view.term)
                term_ended = state.changes.until_replaced(lambda: state.view.term, term)
                await race(term_ended, self._serve_term(term), asyncio.shield(self._task_failed))
        finally:
            await stop(self._task)

    async def close(self, *, gracefully: bool) -> None:
        """End the worker. If `gracefully`, let it run the app's exit handlers first."""
        if gracefully:
            self.worker.send(None)
            with suppress(ProcessDiedError, TimeoutError):
                await asyncio.wait_for(self.worker.receive(), _EXIT_SECONDS)
        await self.worker.kill()

    async def _serve_term(self, term: Term) -> None:
        seconds = _FIRST_RETRY_SECONDS
        while True:
            leader = self.folder.roster.named(term.node)
            takes_calls = self.aggregator_trains or leader != self.folder.me
            if leader and leader.is_voter and takes_calls:
                try:
                    await self._subscribe(self.peers[leader], term)
                except PeerError as error:
                    if error.code == "ENDED":  # there may be a successor, or the run is over
                        await self.prober.probe(leader)
                    if not error.is_refusal:
                        self.prober.leader_watch.suspect()
            await asyncio.sleep(seconds)
            seconds = min(2 * seconds, _RETRY_SECONDS)

    async def _subscribe(self, peer: Peer, term: Term) -> None:
        request, task = self._request, self._task
        is_working = request and request.epoch == term.epoch and task and not task.done()
        subscription = CallSubscription(
            app_digest=self.state.manifest.app_digest,
            epoch=term.epoch,
            has=request.id if request and is_working else None,
            held=self._message.held(),
        )
        async with peer.download(CALLS, subscription) as download:
            while (request := await download.next()).epoch == self.state.epoch:
                await stop(self._task)  # its content is about to be replaced
                began = time.monotonic()
                if not (call := await self._receive_content(request, download)):
                    return  # the next subscription says what is here now
                self._request = request
                self._message_seconds = None if request.offset else time.monotonic() - began
                self._task = asyncio.create_task(self._execute(peer, request, call))
                self._task.add_done_callback(self._raise_in_run)

    def _raise_in_run(self, task: "asyncio.Task[None]") -> None:
        """Pass an unexpected error of a call's task to `run`, since nothing awaits that task."""
        if not (task.cancelled() or self._task_failed.done()) and (error := task.exception()):
            self._task_failed.set_exception(error)

    async def _receive_content(
        self, request: CallRequest, download: Download[CallRequest]
    ) -> RunCall | RemoteFault | None:
        """None if the content is not whole: the call was withdrawn, or must be sent again."""
        me, size_bytes = self.folder.me, request.size_bytes - request.offset
        self.state.joined_term(request.epoch)
        if fault := size_limit_fault(self.folder, me, "message", request.size_bytes):
            while size_bytes > 0 and (chunk := await anext(download)):
                size_bytes -= len(chunk)
            return fault
        try:
            path = await self.transfers.receive(download, request, self._message)
        except BrokenTransferError:
            return None
        except DamagedTransferError:
            reason = f"client {me.partition}'s message is damaged"
            return None if request.offset else RemoteFault(cause="error", reason=reason)
        return RunCall(request, path, self.run_folder.new_spool_file())

    async def _execute(self, peer: Peer, request: CallRequest, call: RunCall | RemoteFault) -> None:
        def failed(fault: RemoteFault) -> CallResponse:
            return CallResponse(epoch=request.epoch, id=request.id, trouble=fault)

        if isinstance(call, RemoteFault):
            await self._send_reply(peer, failed(call), None)
            return
        if request.is_speed_test:
            await take_speed_test(peer.member, self.folder.credentials)
            await self._send_reply(peer, CallResponse(epoch=request.epoch, id=request.id), None)
            return
        try:
            try:
                done = await self._run_in_worker(call)
            except DiskFullError:
                raise
            except UmbelError as error:
                reason = f"client {self.folder.me.partition}: {error}"[:1000]
                done = CallDone(failed(RemoteFault(cause="crashed", reason=reason)))
            self._record(request, done)
            response = done.response
            await self._send_reply(peer, response, None if response.trouble else call.reply)
        finally:
            call.reply.unlink(missing_ok=True)

    async def _run_in_worker(self, call: RunCall) -> CallDone:
        """If this is cancelled, it interrupts the worker, and kills one that does not react."""
        if not self.worker.is_alive:
            await self.worker.kill()
            self.worker = await self.launcher.spawn("worker")
        self.worker.send(call)
        result = asyncio.create_task(self._receive_result())
        try:
            return await asyncio.shield(result)
        except asyncio.CancelledError:
            self.worker.interrupt()
            try:
                await asyncio.wait([result], timeout=_INTERRUPT_SECONDS)
            finally:
                is_stuck = not result.done()
                await stop(result)
                if is_stuck:
                    await self.worker.kill()
            raise

    async def _receive_result(self) -> CallDone:
        while isinstance(message := await self.worker.receive(), Notice):
            self.reporter.warn(message.text)
        if isinstance(message, DiskFullError):
            raise message
        return cast(CallDone, message)

    def _record(self, request: CallRequest, done: CallDone) -> None:
        """Update this node's profile, and show the user a call that failed."""
        if done.profile and request.message_type.startswith("train"):
            self.own_profile.record_training(done.profile, done.examples)
        elif done.profile and request.message_type.startswith("evaluate"):
            self.own_profile.record_evaluation(done.profile, done.examples)
        # The leader shows every client's failures, so it would show its own twice.
        if (fault := done.response.trouble) and not self.state.view.is_aggregator:
            is_new = fault.place not in self._shown_places
            self._shown_places.add(fault.place or "")
            failure = Failure(
                round=request.round,
                client=self.folder.me.partition,
                message_type=request.message_type,
                cause=fault.cause,
                reason=fault.reason,
                traceback=fault.traceback if is_new else None,
                retried=False,
            )
            self.reporter.client_failed(failure)

    async def _send_reply(self, peer: Peer, response: CallResponse, path: Path | None) -> None:
        """Upload a reply, or its rest, until the leader takes it, ends the call or is replaced."""
        measured = {"profile": self.own_profile.current, "message_seconds": self._message_seconds}
        response = response.model_copy(update=measured)
        # An earlier process of this node may have sent a part of a reply that comes from the cache.
        may_be_held = response.app_seconds is None and response.size_bytes > MIN_CHUNK_BYTES
        while response.epoch == self.state.epoch:
            is_uploading = False
            try:
                if may_be_held:
                    seconds = self.folder.roster.silence_seconds
                    held = await peer.ask(IS_CALL_OPEN, response, seconds)
                    response = response.model_copy(update={"offset": held.offset})
                is_uploading = True
                with (path or Path(os.devnull)).open("rb") as file:
                    chunks = self.transfers.chunks(file, response.offset)
                    await peer.upload(REPLY, response, chunks)
                return
            except PeerError as error:
                if error.is_refusal and not is_uploading:
                    return
                may_be_held = True
                await asyncio.sleep(_RETRY_SECONDS)
