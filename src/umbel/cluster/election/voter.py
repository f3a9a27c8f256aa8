"""Puts together what a voter does beyond a client: follow the run, campaign, and lead."""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from dataclasses import dataclass

from umbel.cluster.app.processes import AppLauncher, AppProcess
from umbel.cluster.calls.dispatcher import NOT_AGGREGATOR, CallDispatcher
from umbel.cluster.election.aggregator import Aggregator
from umbel.cluster.election.election import Election
from umbel.cluster.election.leader import Leader
from umbel.cluster.kv.etcd_supervisor import EtcdSupervisor
from umbel.cluster.kv.run_store import LeaderClaim, RunSnapshot, RunStore
from umbel.cluster.kv.store import KeyValueStore
from umbel.cluster.kv.watcher import RunWatcher
from umbel.cluster.membership.node_folder import NodeFolder
from umbel.cluster.membership.roster import Member
from umbel.cluster.options import NodeOptions
from umbel.cluster.replication.committer import Committer
from umbel.cluster.replication.replica_store import ReplicaStore
from umbel.cluster.replication.replicator import Replicator
from umbel.cluster.rpc import protocol
from umbel.cluster.rpc.peer_pool import PeerPool
from umbel.cluster.rpc.protocol import CallResponse, CallSubscription, EmptyMessage, HeldPrefix
from umbel.cluster.rpc.server import RefusedError, RpcServer
from umbel.cluster.rpc.transfers import Transfers
from umbel.cluster.state.node_state import NodeState
from umbel.cluster.state.reporter import NodeReporter
from umbel.cluster.state.run_folder import NodeRunFolder
from umbel.cluster.tasks import race
from umbel.cluster.telemetry.collector import TelemetryCollector
from umbel.cluster.telemetry.liveness import Liveness
from umbel.cluster.telemetry.prober import Prober


@dataclass(eq=False)
class Voter:
    """Makes a voter's parts, and hands each of them what it needs."""

    folder: NodeFolder
    options: NodeOptions
    run_folder: NodeRunFolder
    state: NodeState
    reporter: NodeReporter
    peers: PeerPool
    transfers: Transfers
    liveness: Liveness
    prober: Prober
    kv: KeyValueStore
    supervisor: EtcdSupervisor | None
    launcher: AppLauncher
    engine: AppProcess | None
    """A process that has imported the ServerApp, and stands by for this node's next term."""

    def __post_init__(self) -> None:
        folder, state, liveness = self.folder, self.state, self.liveness
        self.replica_store = ReplicaStore(
            self.run_folder, self.reporter, self.peers, self.transfers
        )
        self._run_store = RunStore(self.kv, self.options.run, state.manifest)
        self._watcher = RunWatcher(folder, state, liveness, self._run_store, self.options.retry)
        self._replicator = Replicator(
            folder, state, self.peers, liveness, self._watcher, self.replica_store
        )
        self._election = Election(
            folder,
            state,
            liveness,
            self.prober,
            self._run_store,
            self._watcher,
            self._replicator,
            self.supervisor,
            self.options.wait_for_all,
            is_ready=lambda: bool(self.engine and self.engine.is_alive),
        )
        self._aggregator: Aggregator | None = None

    @property
    def snapshot(self) -> RunSnapshot | None:
        """The run's records, as this voter has last seen them."""
        return self._watcher.snapshot

    async def fetch_blobs(self, blobs: Mapping[str, int]) -> bool:
        """Get the blobs that this voter lacks. Returns whether it now has them all."""
        return await self.replica_store.ensure(blobs, self.liveness.live_voters())

    def serve(self, server: RpcServer) -> None:
        """Register the handlers of the RPCs that only a voter answers."""
        server.add_download(protocol.CALLS, self._serve_calls)
        server.add_upload(protocol.REPLY, self._serve_reply)
        server.add_unary(protocol.IS_CALL_OPEN, self._serve_is_call_open)
        server.add_download(
            protocol.TEST_DOWNLINK,
            lambda client, _: self._leading().speed_tests.serve_downlink(client),
        )
        server.add_upload(
            protocol.TEST_UPLINK, lambda *asked: self._leading().speed_tests.serve_uplink(*asked)
        )
        server.add_download(protocol.BLOB, self.replica_store.serve_blob)
        server.add_unary(protocol.REPLICATE, self._replicator.serve_replicate)
        server.add_unary(protocol.VOTERS, self._watcher.serve_voters)
        server.add_unary(protocol.AWAIT_TERM, self.prober.leader_watch.serve_await_term)
        server.add_unary(protocol.HANDOVER, self._election.serve_handover)

    async def follow(self) -> None:
        """Keep up with the key-value store, the checkpoints and the telemetry, until cancelled."""
        collector = TelemetryCollector(self.folder, self.state, self.liveness, self.prober, list)
        telemetry = collector.keep_following(self._watcher.summary)
        try:
            await race(self._watcher.run(), self._replicator.follow_commits(), telemetry)
        finally:
            await self.replica_store.close()

    async def campaign_and_lead(self) -> None:
        """Stand for election, lead for a term, and stand again, until cancelled."""
        try:
            while True:
                if not (self.engine and self.engine.is_alive):
                    self.engine = await self.launcher.spawn("engine")
                await self._lead(await self._election.campaign(), self.engine)
        finally:
            await self._election.close()
            if self.engine:
                await self.engine.kill()

    def why_waiting(self) -> str | None:
        """For the user: what keeps this voter from a majority, or from its next round."""
        if why := self._election.why_no_majority():
            return why
        aggregator, problems = self._aggregator, self.liveness.problems
        if error := self._watcher.error or (aggregator and aggregator.committer.store_error):
            live = self.liveness.live_voters()
            others = [voter.name for voter in self.folder.roster.voters if voter not in live]
            causes = [error, *(problems[name] for name in others if name in problems)]
            return f"for the ledger ({'; '.join(causes)})"
        return self._replicator.waiting or (aggregator.waiting if aggregator else None)

    async def _lead(self, claim: LeaderClaim, engine: AppProcess) -> None:
        self._aggregator = aggregator = self._new_aggregator(claim, engine)
        self.state.update(is_aggregator=True)
        self.state.observe_term(claim.term)
        self.state.joined_term(claim.term.epoch)
        try:
            await aggregator.leader.lead(aggregator.run())
        finally:
            self._aggregator = None
            self.state.update(is_aggregator=False)
            aggregator.dispatcher.close()
            await engine.kill()
            for path in self.run_folder.spool.glob("term-*"):
                path.unlink(missing_ok=True)
            await aggregator.leader.resign()

    def _new_aggregator(self, claim: LeaderClaim, engine: AppProcess) -> Aggregator:
        folder, state, reporter, liveness = self.folder, self.state, self.reporter, self.liveness
        committer = Committer(claim, state, reporter, self._run_store, self._replicator)
        dispatcher = CallDispatcher(
            folder,
            self.run_folder,
            state.changes,
            self.transfers,
            liveness,
            app_digest=state.manifest.app_digest,
            epoch=claim.term.epoch,
            on_reply=engine.send,
        )
        return Aggregator(
            claim,
            folder,
            self.options,
            state,
            reporter,
            liveness,
            Leader(claim, folder, state, self.peers, self.kv, committer, self.supervisor),
            committer,
            self._replicator,
            dispatcher,
            TelemetryCollector(folder, state, liveness, self.prober, dispatcher.online),
            engine,
        )

    def _leading(self) -> Aggregator:
        if not self._aggregator:
            raise RefusedError(NOT_AGGREGATOR)
        return self._aggregator

    def _serve_calls(self, client: Member, asked: CallSubscription) -> AsyncGenerator[bytes, None]:
        if not self.state.manifest.version.works_with(asked.version):
            raise RefusedError("its version does not work with this node's")
        return self._leading().dispatcher.stream_calls(client, asked)

    async def _serve_is_call_open(self, client: Member, response: CallResponse) -> HeldPrefix:
        return self._leading().dispatcher.reply_held(client, response)

    async def _serve_reply(
        self, client: Member, response: CallResponse, chunks: AsyncIterator[bytes]
    ) -> EmptyMessage:
        return await self._leading().dispatcher.receive_reply(client, response, chunks)
