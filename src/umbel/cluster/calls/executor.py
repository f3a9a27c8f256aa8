"""A node as a client: takes calls from the aggregator, has them run, and sends the replies."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path
from typing import cast

from umbel.cluster.app.ipc import CallDone, RunCall
from umbel.cluster.app.processes import AppLauncher, AppProcess, ProcessDiedError
from umbel.cluster.calls.dispatcher import too_large
from umbel.cluster.rpc.peer import Download, Peer, PeerError
from umbel.cluster.rpc.protocol import (
    CALLS,
    IS_CALL_OPEN,
    REPLY,
    CallRequest,
    CallResponse,
    CallSubscription,
    RemoteFault,
)
from umbel.cluster.rpc.transfers import BrokenTransferError
from umbel.cluster.state.node_state import NodeState
from umbel.cluster.state.records import Term
from umbel.cluster.tasks import race, stop
from umbel.cluster.telemetry import profiles
from umbel.cluster.telemetry.prober import Prober
from umbel.errors import UmbelError
from umbel.runs.events import Failure, Notice

_FIRST_RETRY_SECONDS = 0.02
_RETRY_SECONDS = 0.3
_INTERRUPT_SECONDS = 2.0
_EXIT_SECONDS = 10.0


class CallExecutor:
    """A call goes on while the connection is down. Only a later call breaks it off."""

    def __init__(
        self, outlook: NodeState, prober: Prober, host: AppLauncher, worker: AppProcess
    ) -> None:
        self._outlook = outlook
        self._prober = prober
        self._host = host
        self._worker = worker
        self._job: asyncio.Task[None] | None = None
        self._order: CallRequest | None = None
        self._broken: asyncio.Future[None] = asyncio.Future()
        self._places: set[str] = set()

    async def run(self) -> None:
        """Serve each aggregator in turn, for ever. One of an older epoch is never dialled again."""
        outlook = self._outlook
        try:
            while True:
                term = await outlook.changes.until(lambda: outlook.view.term)
                is_over = outlook.changes.until_other(lambda: outlook.view.term, term)
                await race(is_over, self._serve(term), asyncio.shield(self._broken))
        finally:
            await stop(self._job)

    async def close(self, *, politely: bool) -> None:
        """End the worker, if need be after its exit handlers."""
        if politely:
            self._worker.send(None)
            with suppress(ProcessDiedError, TimeoutError):
                await asyncio.wait_for(self._worker.receive(), _EXIT_SECONDS)
        await self._worker.kill()

    async def _serve(self, term: Term) -> None:
        outlook, seconds = self._outlook, _FIRST_RETRY_SECONDS
        while True:
            member = outlook.roster.named(term.node)
            is_resting = member == outlook.me and not outlook.settings.aggregator_trains
            if member and member.is_voter and not is_resting:
                try:
                    await self._subscribe(outlook.peer(member), term)
                except PeerError as error:
                    if error.code == "ENDED":  # there is news: a successor, or the run's end
                        await self._prober.probe(member)
            await asyncio.sleep(seconds)
            seconds = min(2 * seconds, _RETRY_SECONDS)

    async def _subscribe(self, peer: Peer, term: Term) -> None:
        order, job = self._order, self._job
        is_working = order and order.epoch == term.epoch and job and not job.done()
        subscription = CallSubscription(
            app_digest=self._outlook.manifest.app_digest,
            epoch=term.epoch,
            has=order.id if order and is_working else None,
        )
        async with peer.download(CALLS, subscription) as download:
            while (order := await download.next()).epoch == self._outlook.epoch:
                with suppress(BrokenTransferError):
                    work = await self._receive(order, download)
                    await stop(self._job)
                    self._order, self._job = order, asyncio.create_task(self._do(peer, order, work))
                    self._job.add_done_callback(self._check)

    def _check(self, job: "asyncio.Task[None]") -> None:
        if not (job.cancelled() or self._broken.done()) and (error := job.exception()):
            self._broken.set_exception(error)

    async def _receive(
        self, order: CallRequest, download: Download[CallRequest]
    ) -> RunCall | RemoteFault:
        outlook, size_bytes = self._outlook, order.size_bytes
        outlook.took_part(order.epoch)
        if size_bytes > (limit := outlook.folder.settings.message_limit_bytes):
            while size_bytes > 0 and (chunk := await anext(download)):
                size_bytes -= len(chunk)
            return too_large(outlook.me, "message", order.size_bytes, limit, outlook.me)
        path = outlook.home.new_spool_file()
        received = await outlook.transfers.receive(download, size_bytes, path, is_kept=False)
        if not outlook.view.is_aggregator:
            outlook.profile = profiles.after_transfer(
                outlook.profile, "downlink_bps", size_bytes, received.seconds
            )
        return RunCall(order, path, outlook.home.new_spool_file())

    async def _do(self, peer: Peer, order: CallRequest, work: RunCall | RemoteFault) -> None:
        if isinstance(work, RemoteFault):
            await self._reply(
                peer, CallResponse(epoch=order.epoch, id=order.id, trouble=work), None
            )
            return
        try:
            try:
                worked = await self._compute(work)
            except UmbelError as error:
                trouble = RemoteFault(
                    cause="crashed", reason=f"client {self._outlook.me.partition}: {error}"[:1000]
                )
                worked = CallDone(CallResponse(epoch=order.epoch, id=order.id, trouble=trouble))
            self._record(order, worked)
            await self._reply(peer, worked.outcome, None if worked.outcome.trouble else work.reply)
        finally:
            work.content.unlink(missing_ok=True)
            work.reply.unlink(missing_ok=True)

    async def _compute(self, work: RunCall) -> CallDone:
        if not self._worker.is_alive:
            await self._worker.kill()
            self._worker = await self._host.spawn("worker")
        self._worker.send(work)
        answer = asyncio.create_task(self._answer())
        try:
            return await asyncio.shield(answer)
        except asyncio.CancelledError:
            self._worker.interrupt()
            try:
                await asyncio.wait([answer], timeout=_INTERRUPT_SECONDS)
            finally:
                is_stuck = not answer.done()
                await stop(answer)
                if is_stuck:
                    await self._worker.kill()
            raise

    async def _answer(self) -> CallDone:
        while isinstance(note := await self._worker.receive(), Notice):
            self._outlook.tell(note.text, is_warning=True)
        return cast(CallDone, note)

    def _record(self, order: CallRequest, worked: CallDone) -> None:
        outlook, trouble = self._outlook, worked.outcome.trouble
        if worked.profile and order.message_type.startswith("train"):
            outlook.profile = profiles.after_training(
                outlook.profile, worked.profile, worked.examples
            )
        elif worked.profile and order.message_type.startswith("evaluate"):
            outlook.profile = profiles.after_evaluating(
                outlook.profile, worked.profile, worked.examples
            )
        if trouble and not outlook.view.is_aggregator:  # which shows every client's failures
            is_new = trouble.place not in self._places
            self._places.add(trouble.place or "")
            failure = Failure(
                round=order.round,
                client=outlook.me.partition,
                message_type=order.message_type,
                cause=trouble.cause,
                reason=trouble.reason,
                traceback=trouble.traceback if is_new else None,
                retried=False,
            )
            outlook.show_failure(failure)

    async def _reply(self, peer: Peer, outcome: CallResponse, path: Path | None) -> None:
        outlook = self._outlook
        outcome = outcome.model_copy(update={"profile": outlook.profile})
        is_repeated = False
        while outcome.epoch == outlook.epoch:
            try:
                if is_repeated:
                    await peer.ask(IS_CALL_OPEN, outcome, outlook.roster.silence_seconds)
                with (path or Path(os.devnull)).open("rb") as file:
                    receipt = await peer.upload(REPLY, outcome, outlook.transfers.chunks(file))
            except PeerError as error:
                if error.is_refusal:
                    return
                is_repeated = True
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            if not outlook.view.is_aggregator:
                outlook.profile = profiles.after_transfer(
                    outlook.profile, "uplink_bps", outcome.size_bytes, receipt.seconds
                )
            return
