"""A node as a voter: follows the ledger, holds the rounds, and takes the role when it is due."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress

from umbel.cluster.app.processes import AppLauncher, AppProcess
from umbel.cluster.calls.dispatcher import NOT_AGGREGATOR, CallDispatcher
from umbel.cluster.election.leader import Leader
from umbel.cluster.election.succession import succession_rank
from umbel.cluster.kv.etcd_supervisor import EtcdSupervisor
from umbel.cluster.kv.run_store import LeaderClaim, RunSnapshot, RunStore
from umbel.cluster.kv.store import KeyValueStore, UnavailableError
from umbel.cluster.membership.roster import Member, majority_of
from umbel.cluster.replication.replicator import Replicator
from umbel.cluster.rpc import protocol
from umbel.cluster.rpc.protocol import (
    CallResponse,
    CallSubscription,
    EmptyMessage,
    HandoverRequest,
    UploadReceipt,
    VotersResponse,
)
from umbel.cluster.rpc.server import RefusedError, RpcServer
from umbel.cluster.state.node_state import NodeState
from umbel.cluster.state.records import Term
from umbel.cluster.tasks import race, stop
from umbel.cluster.telemetry.latency import mean_rtts
from umbel.cluster.telemetry.prober import Prober
from umbel.errors import InputError
from umbel.units import format_some

_TURN_SECONDS = 1.0
_RETRY_SECONDS = 0.1
_RELEASE_SECONDS = 0.5
_RECONNECT_SECONDS = 1.0


class Election:
    """`engine` stands by with the ServerApp imported."""

    def __init__(
        self,
        outlook: NodeState,
        prober: Prober,
        ledger: KeyValueStore,
        host: AppLauncher,
        engine: AppProcess | None,
        steward: EtcdSupervisor | None,
    ) -> None:
        self._outlook = outlook
        self._prober = prober
        self._book = RunStore(ledger, outlook.settings.run, outlook.manifest)
        self.replicas = Replicator(outlook, prober, lambda: self._page)
        self._host = host
        self._steward = steward
        self._engine = engine
        self._page: RunSnapshot | None = None
        self._trouble: str | None = "it has not answered yet"
        self._tenure: Leader | None = None
        self._accepted: LeaderClaim | None = None
        self._accepting: asyncio.Task[LeaderClaim | None] | None = None
        self._round_at_start = outlook.view.round

    def serve(self, server: RpcServer) -> None:
        """Answer the calls that only voters do."""
        server.send(protocol.CALLS, self._orders)
        server.receive(protocol.REPLY, self._reply)
        server.answer(protocol.IS_CALL_OPEN, self._wanted)
        server.send(protocol.BLOB, self.replicas.store.serve)
        server.answer(protocol.REPLICATE, self.replicas.hold)
        server.answer(protocol.VOTERS, self._voters)
        server.answer(protocol.HANDOVER, self._accept)

    async def follow(self) -> None:
        """Keep up with the ledger and with the checkpoints, for ever."""
        try:
            await race(
                self._book.follow(self._see, self._miss), self.replicas.keep_up(), self._join()
            )
        finally:
            await self.replicas.store.close()

    async def stand(self) -> None:
        """Take the role whenever that falls to this node, for ever."""
        try:
            while True:
                if not (self._engine and self._engine.is_alive):
                    self._engine = await self._host.spawn("engine")
                await self._hold(await self._win(), self._engine)
        finally:
            await stop(self._accepting)
            if self._engine:
                await self._engine.kill()

    def why_waiting(self) -> str | None:
        """What keeps this voter from a majority, or from its next round."""
        if lack := self._lack_of_voters():
            return lack
        if trouble := self._trouble or (self._tenure and self._tenure.ledger_trouble):
            others = [v.name for v in self._outlook.roster.voters if v not in self._prober.allies()]
            problems = (
                self._prober.news.problems[n] for n in others if n in self._prober.news.problems
            )
            return f"for the ledger ({'; '.join([trouble, *problems])})"
        return self.replicas.waiting or (self._tenure.waiting if self._tenure else None)

    def _lack_of_voters(self) -> str | None:
        voters, able = self.replicas.counted_voters(), self._able()
        if len(able) >= (needed := majority_of(len(voters))):
            return None
        problems = [self._prober.news.problems.get(v.name, v.name) for v in voters if v not in able]
        return (
            f"for a majority: {needed} of the {len(voters)} voters are needed, and this node has "
            f"only {len(able)} ({'; '.join(problems)})"
        )

    def _able(self) -> list[Member]:
        in_reach = [self._outlook.me, *self._prober.allies()]
        return [voter for voter in self.replicas.counted_voters() if voter in in_reach]

    def _see(self, page: RunSnapshot) -> None:
        outlook, self._page, self._trouble = self._outlook, page, None
        if self._round_at_start > (page.commit.checkpoint.round if page.commit else 0):
            raise InputError(
                f"this node has seen round {self._round_at_start} committed, and the ledger no "
                "longer has it; `umbel cluster pull` still gives the weights, and --run with a new "
                "name trains again"
            )
        if page.manifest and page.manifest.digest != outlook.manifest.digest:
            self._check_other_manifest(page)
        else:
            outlook.hear_term(page.term)
            if commit := page.commit:
                outlook.hear_round(
                    commit.checkpoint.round, commit.checkpoint.finished, epoch=commit.epoch
                )
            if page.table and (
                page.ending or not (outlook.view.is_aggregator or outlook.view.ending)
            ):
                outlook.update(table=page.table)
            outlook.hear_ending(page.ending)
        outlook.changes.notify()

    def _check_other_manifest(self, page: RunSnapshot) -> None:
        """Until training is committed, a majority may still settle on other code or settings."""
        outlook, theirs = self._outlook, page.manifest
        if not theirs or outlook.view.ending:
            return
        if page.ending and not page.ending.error:
            raise outlook.ended_otherwise(theirs)
        if not page.has_trained:
            return
        there = "in the rounds so far"
        if changes := outlook.manifest.other_settings(theirs, there):
            raise InputError(
                f"this node does not run what the cluster does: {format_some(changes)}; give the "
                "same settings, or give every node --run with a new name to train again"
            )
        if not outlook.settings.retry:
            raise InputError(
                "this node does not run what the cluster does: "
                f"{format_some(outlook.manifest.other_code(theirs, there))}; give it the same app, "
                "or to go on with the new code, start every node with it and with --retry"
            )

    def _miss(self, trouble: str) -> None:
        self._trouble = trouble

    async def _join(self) -> None:
        me = self._outlook.me
        while not (self._page and me in self.replicas.counted_voters()):
            await self._outlook.changes.next()
            with suppress(UnavailableError):
                if self._page and not me.is_founder:
                    await self._book.join(me.serial)
        await asyncio.Event().wait()

    async def _win(self) -> LeaderClaim:
        outlook, vacant_since = self._outlook, None
        while not (claim := self._accepted):
            page = self._page
            is_able = outlook.me in self._able() and not (self._trouble or self._lack_of_voters())
            if not (page and is_able and self._is_vacant(page)):
                vacant_since = None
                await outlook.changes.next()
                continue
            vacant_since = vacant_since or time.monotonic()
            if time.monotonic() - vacant_since >= self._seconds_left_to_others(page):
                me, former = outlook.me.name, page.term.node if page.term else outlook.me.name
                reason = f"{me} aggregates" if former == me else f"{me} takes over from {former}"
                if claim := await self._claim(page, reason):
                    return claim
            if not self._accepted:
                await outlook.changes.next(_RETRY_SECONDS)
        self._accepted = None
        return claim

    def _is_vacant(self, page: RunSnapshot) -> bool:
        """A majority that has missed the aggregator for a lease need not wait for etcd to agree.

        etcd starts each lease anew when it has lost its own leader, which may be the same machine.
        """
        if not (page.is_led and page.term):
            return True
        voters = self.replicas.counted_voters()
        missing = [voter for voter in self._prober.who_misses(page.term) if voter in voters]
        return len(missing) >= majority_of(len(voters))

    def _seconds_left_to_others(self, page: RunSnapshot) -> float:
        outlook, roster = self._outlook, self._outlook.roster
        if not page.term:  # the first voter begins, even if it is a little slow to start
            place = succession_rank(outlook.me.name, [v.name for v in roster.voters], {}, None)
            return place * min(roster.silence_seconds, outlook.settings.wait_for_all_seconds)
        means = mean_rtts(page.table.links, roster.names) if page.table else {}
        able = [voter.name for voter in self._able()]
        return _TURN_SECONDS * succession_rank(outlook.me.name, able, means, page.term.node)

    async def _claim(self, page: RunSnapshot, reason: str) -> LeaderClaim | None:
        outlook = self._outlook
        epoch = max(outlook.epoch, page.term.epoch if page.term else 0) + 1
        term = Term(epoch=epoch, node=outlook.me.name, reason=reason)
        with suppress(UnavailableError):  # if it lands all the same, its lease runs out
            return await self._book.claim(
                page, term, outlook.manifest, outlook.roster.lease_seconds
            )
        return None

    async def _hold(self, claim: LeaderClaim, engine: AppProcess) -> None:
        outlook = self._outlook
        self._tenure = tenure = Leader(
            outlook, self._prober, self._book, self.replicas, claim, engine, self._steward
        )
        outlook.update(is_aggregator=True)
        outlook.hear_term(claim.term)
        outlook.took_part(claim.term.epoch)
        try:
            await tenure.run()
        finally:
            self._tenure = None
            outlook.update(is_aggregator=False)
            tenure.dispatcher.close()
            await engine.kill()
            for path in outlook.home.spool.glob("term-*"):
                path.unlink(missing_ok=True)
            with suppress(UnavailableError, TimeoutError):
                await asyncio.wait_for(self._book.ledger.release(claim.lease), _RELEASE_SECONDS)

    async def _accept(self, aggregator: Member, offer: HandoverRequest) -> Term:
        """Take the role from its holder, who waits between two rounds."""
        outlook = self._outlook

        def offered_page() -> RunSnapshot | None:
            page = self._page
            if not (page and page.term and page.manifest) or page.ending:
                return None
            is_holder = (page.term.node, page.term.epoch) == (aggregator.name, offer.epoch)
            is_current = (page.commit.number if page.commit else 0) == offer.commits
            is_same = page.manifest.digest == outlook.manifest.digest
            return page if is_holder and is_current and is_same else None

        if self._steward:
            await self._steward.expect_lead()
        await outlook.changes.within(outlook.roster.lease_seconds, offered_page)
        page = offered_page() if self._engine and self._engine.is_alive else None
        if page and (not page.commit or await self.replicas.fetch(page.commit.checkpoint)):
            # The holder may see the claim land before this node does, and then it hangs up.
            self._accepting = asyncio.create_task(self._claim_offered(page, offer))
            if claim := await asyncio.shield(self._accepting):
                return claim.term
        raise RefusedError("it cannot take the role now")

    async def _claim_offered(self, page: RunSnapshot, offer: HandoverRequest) -> LeaderClaim | None:
        if claim := await self._claim(page, offer.reason):
            self._accepted = claim._replace(is_offered=True)
            self._outlook.changes.notify()
        return claim

    async def _voters(self, _sender: Member, _request: EmptyMessage) -> VotersResponse:
        # A ledger that is just back takes commits before this node's watch has found it again.
        await self._outlook.changes.within(_RECONNECT_SECONDS, lambda: not self._trouble)
        counted = tuple(voter.serial for voter in self.replicas.counted_voters())
        return VotersResponse(counted=counted, is_certain=not self._trouble)

    def _dispatcher(self) -> CallDispatcher:
        if not self._tenure:
            raise RefusedError(NOT_AGGREGATOR)
        return self._tenure.dispatcher

    def _orders(self, client: Member, asked: CallSubscription) -> AsyncGenerator[bytes, None]:
        return self._dispatcher().orders(client, asked)

    async def _wanted(self, client: Member, outcome: CallResponse) -> EmptyMessage:
        self._dispatcher().require_open(client, outcome)
        return EmptyMessage()

    async def _reply(
        self, client: Member, outcome: CallResponse, chunks: AsyncIterator[bytes]
    ) -> UploadReceipt:
        return await self._dispatcher().reply(client, outcome, chunks)
