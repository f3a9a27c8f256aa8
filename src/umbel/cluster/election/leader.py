"""One term as the aggregator: keep the lease, run the ServerApp, and commit what it gives."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import TypeVar

from umbel.cluster.app.ipc import (
    Ack,
    AppFinished,
    Dispatch,
    HostFailure,
    RoundTiming,
    TermStart,
    TransferLeadership,
    Waiting,
)
from umbel.cluster.app.processes import AppProcess, ProcessDiedError
from umbel.cluster.calls.dispatcher import CallDispatcher
from umbel.cluster.kv.etcd_supervisor import EtcdSupervisor
from umbel.cluster.kv.run_store import FencedError, LeaderClaim, RunSnapshot, RunStore
from umbel.cluster.kv.store import UnavailableError
from umbel.cluster.membership.roster import Member
from umbel.cluster.replication.replicator import Replicator
from umbel.cluster.rpc.peer import PeerError
from umbel.cluster.rpc.protocol import HANDOVER, MAX_TEXT, HandoverRequest
from umbel.cluster.state.node_state import NodeState
from umbel.cluster.state.records import CheckpointRecord, Commit, RunEnding, TelemetryTable
from umbel.cluster.tasks import TICK_SECONDS, race
from umbel.cluster.telemetry.collector import TelemetryCollector
from umbel.cluster.telemetry.prober import Prober
from umbel.errors import DiskError, InputError, RunError, UmbelError
from umbel.runs.events import Failure, Notice
from umbel.units import format_seconds, format_some

_T = TypeVar("_T")

_RENEWALS_A_LEASE = 4
_GRACE_LEASES = 3  # for a client that drops its connection to come back to its call
_MAX_CRASHES = 3
_MAX_COMMIT_BYTES = 1 << 20  # etcd takes requests of 1.5 MiB
_RETRY_SECONDS = 0.1


class Leader:
    """Safety rests on the ledger's fence alone. Timers only decide when to stop trying."""

    def __init__(
        self,
        outlook: NodeState,
        prober: Prober,
        book: RunStore,
        replicas: Replicator,
        claim: LeaderClaim,
        engine: AppProcess,
        steward: EtcdSupervisor | None,
    ) -> None:
        self._outlook = outlook
        self._book = book
        self._replicas = replicas
        self._claim = claim
        self._engine = engine
        self._steward = steward
        self.dispatcher = CallDispatcher(outlook, prober, claim.term.epoch)
        self.dispatcher.on_reply = engine.send
        self.waiting: str | None = None
        self.ledger_trouble: str | None = None
        self._survey = TelemetryCollector(outlook, prober, self.dispatcher)
        self._has_begun = False
        self._may_write = asyncio.Event()
        self._last, self._revision = claim.page.commit, claim.page.revision_of("commit")
        self._crashes = 0 if claim.page.ending else claim.page.crashes

    async def run(self) -> None:
        """Return when the role has passed on, or the run has ended."""
        outlook, epoch = self._outlook, self._claim.term.epoch
        is_replaced = outlook.changes.until(lambda: outlook.epoch > epoch)
        with suppress(FencedError):
            keepers = self._keep_lease(), self._survey.keep_table(self._publish), self._keep_scene()
            await race(is_replaced, self._host(self._claim.page), self._lead(), *keepers)

    async def _lead(self) -> None:
        await self._take_lead()
        await asyncio.Event().wait()

    async def _take_lead(self) -> None:
        """etcd drops a write while its lead passes on, so those wait. The first round does not."""
        if self._steward:
            await self._steward.take_lead()
        self._may_write.set()

    async def _give_lead(self, successor: Member) -> None:
        self._may_write.clear()
        if self._steward:
            await self._steward.give_lead(successor)

    async def _keep_lease(self) -> None:
        roster, renewed_at = self._outlook.roster, time.monotonic()
        while time.monotonic() - renewed_at < roster.silence_seconds:
            await asyncio.sleep(
                renewed_at + roster.lease_seconds / _RENEWALS_A_LEASE - time.monotonic()
            )
            asked_at = time.monotonic()
            try:
                if not await self._book.ledger.renew(self._claim.lease):
                    return
                renewed_at = asked_at
            except UnavailableError:
                await asyncio.sleep(_RETRY_SECONDS)

    async def _host(self, page: RunSnapshot) -> None:
        outlook = self._outlook
        is_changed = bool(page.manifest and page.manifest.digest != outlook.manifest.digest)
        # The first round's messages are of no use to an app that has been mended since.
        commit = page.commit if page.has_trained or not is_changed else None
        checkpoint = commit.checkpoint if commit else CheckpointRecord()
        if not await self._replicas.recover(checkpoint):
            await self._end(
                error=f"no voter has an intact copy of round {checkpoint.round}", is_final=True
            )
            return
        await self._gather(is_first=not (commit or self._crashes))
        grace_seconds = _GRACE_LEASES * outlook.roster.lease_seconds
        scene = self._survey.scene(self._survey.table())
        is_retry = is_changed or bool(page.ending)
        self._engine.send(
            TermStart(self._claim.term.epoch, checkpoint, scene, grace_seconds, is_retry)
        )
        self._has_begun = True
        outlook.log("begin", {"epoch": self._claim.term.epoch, "round": checkpoint.round + 1})
        try:
            is_full = outlook.changes.until(lambda: self.dispatcher.disk_error)
            if full := await race(self._heed_engine(), is_full):
                raise full
        except (ProcessDiedError, DiskError) as error:
            await self._crashed(str(error))
        except RunError as error:
            await self._end(error=str(error), is_final=True)

    async def _heed_engine(self) -> None:
        while await self._handle(await self._engine.receive()):
            pass

    async def _gather(self, *, is_first: bool) -> None:
        """Give the clients time to find this aggregator, or a round is left to the quick."""
        outlook = self._outlook
        seconds = outlook.roster.silence_seconds
        seconds = outlook.settings.wait_for_all_seconds if is_first else seconds
        expected = self._survey.expected(self._claim, is_first=is_first)

        def missing() -> str:
            names = format_some(self._survey.absent(expected, with_links=is_first))
            self.waiting = f"for {names} to connect, up to {format_seconds(seconds)}"
            return names

        if not await outlook.changes.within(seconds, lambda: not missing()):
            outlook.tell(f"training goes on without {missing()}, who may join later")
        self.waiting = None

    async def _handle(self, note: object) -> bool:
        """Act on a note of the engine's, and say whether the term goes on."""
        match note:
            case Dispatch():
                self.dispatcher.dispatch(note)
            case CheckpointRecord():
                await self._commit(note)
                self._engine.send(Ack())
            case TransferLeadership():
                await self._offer(note)
                self._engine.send(Ack())
            case HostFailure():
                await self._crashed(note.text)
            case AppFinished():
                await self._finish(note)
            case UmbelError():
                await self._end(
                    error=_abridged(str(note)), is_bad_input=isinstance(note, InputError)
                )
            case _:
                self._take_in(note)
        return not isinstance(note, HostFailure | AppFinished | UmbelError)

    def _take_in(self, note: object) -> None:
        outlook = self._outlook
        match note:
            case RoundTiming():
                self._survey.take_times(note)
            case Waiting():
                self.waiting = note.text
            case Notice():
                outlook.observer.noticed(note)
                outlook.log("notice", asdict(note))
            case Failure():
                outlook.show_failure(note)
                outlook.log("failure", asdict(note))

    @property
    def _next_number(self) -> int:
        return self._last.number + 1 if self._last else 1

    async def _commit(self, checkpoint: CheckpointRecord) -> None:
        """First the blobs reach a majority's disks, and then one fenced write makes them count."""
        began, number = time.monotonic(), self._next_number
        blobs, holders = await self._replicas.spread(checkpoint.blobs, number)
        commit = Commit(
            number=number,
            epoch=self._claim.term.epoch,
            holders=holders,
            checkpoint=checkpoint.model_copy(update={"blobs": blobs}),
        )
        if len(commit.encode()) > _MAX_COMMIT_BYTES:
            raise RunError(
                f"the app has called Strategy.start {len(checkpoint.heads):,} times, and "
                "the ledger cannot hold a checkpoint of each; give one call more rounds"
            )
        self._revision = await self._insist(
            partial(self._book.commit, self._claim, commit, self._revision)
        )
        ends_round = checkpoint.round > (self._last.checkpoint.round if self._last else 0)
        self._last, self._crashes = commit, 0
        fields: dict[str, float] = {
            "number": number,
            "epoch": commit.epoch,
            "round": checkpoint.round,
        }
        fields["seconds"] = round(time.monotonic() - began, 6)
        self._outlook.log("commit" if ends_round else "partial_commit", fields)
        self._replicas.settle(commit)
        self._outlook.hear_round(checkpoint.round, checkpoint.finished, epoch=commit.epoch)

    async def _offer(self, move: TransferLeadership) -> None:
        roster = self._outlook.roster
        if successor := roster.named(roster.names[move.node]):
            self.waiting = f"for {successor.name} to fetch the last round, and to take the role"
            _, is_taken = await asyncio.gather(
                self._give_lead(successor), self._is_taken_by(successor, move.reason)
            )
            if is_taken:
                raise FencedError
            await self._take_lead()
            self.waiting = None

    async def _is_taken_by(self, successor: Member, reason: str) -> bool:
        offer = HandoverRequest(
            epoch=self._claim.term.epoch, commits=self._next_number - 1, reason=reason
        )
        try:
            self._outlook.hear_term(await self._outlook.peer(successor).ask(HANDOVER, offer, None))
        except PeerError:
            return False
        return True

    async def _finish(self, finished: AppFinished) -> None:
        error = finished.failure and _abridged(finished.failure)
        if not (weights := finished.weights):
            await self._end(error=error, is_final=True)
            return
        blobs, _ = await self._replicas.spread([weights], self._next_number)
        await self._end(weights=weights, weights_bytes=blobs[weights], error=error, is_final=True)

    async def _crashed(self, text: str) -> None:
        """Another voter gets a try, but the role does not go round for ever."""
        self._outlook.tell(f"this node gives up the role: {text}", is_warning=True)
        if (crashes := self._crashes + 1) < _MAX_CRASHES:
            await self._record("crashes", str(crashes).encode())
        else:
            error = (
                f"{crashes} aggregators in a row have failed in the same round; the last: {text}"
            )
            await self._end(error=_abridged(error))

    async def _end(self, **fields: object) -> None:
        ending = RunEnding.model_validate(
            {
                "epoch": self._claim.term.epoch,
                "node": self._outlook.me.name,
                "round": self._last.checkpoint.round if self._last else 0,
                "is_retried": self._outlook.settings.retry,
                **fields,
            }
        )
        await self._publish(self._survey.table())
        await self._record("ending", ending.encode())
        self._outlook.hear_ending(ending)

    async def _keep_scene(self) -> None:
        outlook, shown, shown_at = self._outlook, None, 0.0
        while True:
            present = (self.dispatcher.online(), outlook.roster.version)
            if self._has_begun and (present != shown or time.monotonic() - shown_at > TICK_SECONDS):
                shown, shown_at = present, time.monotonic()
                self._engine.send(self._survey.scene(self._survey.table()))
            await outlook.changes.next(2 * TICK_SECONDS)

    async def _publish(self, table: TelemetryTable) -> None:
        await self._record("table", table.encode())
        self._outlook.update(table=table)

    async def _record(self, key: str, value: bytes) -> None:
        await self._insist(partial(self._book.record, self._claim, key, value))

    async def _insist(self, step: Callable[[], Awaitable[_T]]) -> _T:
        """Try until the ledger answers. If it is out of reach, the lease ends the term."""
        await self._may_write.wait()
        try:
            while True:
                try:
                    return await step()
                except UnavailableError as error:
                    self.ledger_trouble = str(error)
                await asyncio.sleep(_RETRY_SECONDS)
        finally:
            self.ledger_trouble = None


def _abridged(text: str) -> str:
    text = text.encode(errors="backslashreplace").decode()
    half = MAX_TEXT // 2
    return text if len(text) <= MAX_TEXT else f"{text[:half]}\n...\n{text[-half:]}"
