"""A node in one run: makes its parts, and runs them until the run has ended."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AsyncExitStack

import psutil

from umbel.cluster.app.ipc import AppSetup
from umbel.cluster.app.processes import AppLauncher
from umbel.cluster.calls.executor import CallExecutor
from umbel.cluster.election.voter import Voter
from umbel.cluster.kv.connect import open_store
from umbel.cluster.kv.etcd import EtcdStore
from umbel.cluster.kv.etcd_supervisor import EtcdSupervisor
from umbel.cluster.membership.addresses import require_free
from umbel.cluster.membership.node_folder import NodeFolder
from umbel.cluster.membership.roster import Member
from umbel.cluster.options import PREDICTABLE_NOISE, NodeOptions
from umbel.cluster.orders.desk import OrderDesk
from umbel.cluster.orders.earlier_runs import EarlierRuns
from umbel.cluster.orders.standing import Standing, report_ending
from umbel.cluster.replication.weights import WeightsServer
from umbel.cluster.rpc import protocol
from umbel.cluster.rpc.peer_pool import PeerPool
from umbel.cluster.rpc.protocol import ViewRequest, WeightsRequest
from umbel.cluster.rpc.server import RpcServer
from umbel.cluster.rpc.transfers import Transfers
from umbel.cluster.shutdown import NodeShutdown
from umbel.cluster.state.manifest import ClusterManifest
from umbel.cluster.state.monitor import NodeMonitor, NodeReading
from umbel.cluster.state.node_state import NodeState
from umbel.cluster.state.records import NodeProfile, NodeView, RunEnding
from umbel.cluster.state.reporter import NodeReporter
from umbel.cluster.state.run_folder import NodeRunFolder
from umbel.cluster.tasks import TICK_SECONDS, race, wait_forever
from umbel.cluster.telemetry.gossip import Gossip
from umbel.cluster.telemetry.liveness import Liveness
from umbel.cluster.telemetry.prober import Prober
from umbel.cluster.telemetry.profiles import OwnProfile
from umbel.errors import UmbelError
from umbel.profiling.machine import usable_cores
from umbel.runs.events import Start
from umbel.runs.observer import Observer
from umbel.units import format_some

_MIN_REPORTED_WAIT_SECONDS = 2.0


class RunningNode:
    """Makes the parts that every node has, and hands each of them what it needs.

    With `standing`, it outlasts the run's end, until there is a newer order.
    """

    def __init__(
        self,
        folder: NodeFolder,
        options: NodeOptions,
        run_folder: NodeRunFolder,
        observer: Observer,
        monitor: NodeMonitor,
        standing: Standing | None = None,
    ) -> None:
        self._folder, self._options, self._run_folder = folder, options, run_folder
        self._standing = standing
        self._reporter = reporter = NodeReporter(folder, run_folder, observer, monitor)
        manifest = (
            standing.manifest(options, run_folder, reporter)
            if standing
            else ClusterManifest.of(options)
        )
        self._state = state = NodeState(
            manifest, run_folder, reporter, is_voter=folder.me.is_voter, retry=options.retry
        )
        self._peers = peers = PeerPool(folder)
        self._liveness = liveness = Liveness(folder, manifest)
        self._transfers = transfers = Transfers(liveness.record_broken_download)
        self._gossip = gossip = Gossip(folder, state, reporter, peers, liveness)
        self._cores, self._ram_bytes = usable_cores(), psutil.virtual_memory().total
        self._profile = OwnProfile(NodeProfile(cores=self._cores, ram_bytes=self._ram_bytes))
        self._prober = Prober(folder, state, peers, transfers, liveness, gossip, self._profile)
        self._shutdown = NodeShutdown(
            folder, run_folder, state, reporter, peers, transfers, liveness, gossip, self._prober
        )
        self._weights = WeightsServer(run_folder, transfers)
        self._earlier_runs = EarlierRuns(folder, run_folder, reporter, peers, transfers)
        self._desk: OrderDesk | None = None
        self._voter: Voter | None = None
        self._executor: CallExecutor | None = None
        monitor.follow(self)

    def reading(self) -> NodeReading:
        """This node's figures, for its metrics."""
        view, liveness, is_voter = self._state.view, self._liveness, self._folder.me.is_voter
        rounds = [liveness.echoes[voter.name].round for voter in liveness.live_voters()]
        # The rounds of an app's own loop have no checkpoint.
        own_round = view.model.round if is_voter and view.model else view.round
        return NodeReading(
            view=view,
            lag_rounds=max([view.round, *rounds]) - own_round,
            voters=len(rounds) + is_voter,
            links=self._prober.report().links,
            sent_bytes=self._transfers.sent_bytes,
            received_bytes=self._transfers.received_bytes,
            has_fault=bool(self._fault),
        )

    async def run(self) -> RunEnding:
        """Take part in the run until it has ended, and this node has its weights."""
        self._prepare()
        if not self._shutdown.is_complete():
            await self._run_parts()
        ending = self._state.view.ending
        assert ending, "the parts run until the run has ended"
        self._run_folder.clear_incoming()
        if not ending.error:
            self._run_folder.clear_replies()
        return ending

    async def stand(self) -> None:
        """Take part in the run, and stay after its end, until this node has a newer order."""
        standing = self._standing
        assert standing
        self._prepare()
        standing.begin(self._state, self._reporter)
        try:
            await self._run_parts()
        except UmbelError:
            if self._desk:  # the ledger may seem at odds with this node only because of an order
                self._desk.adopt_from_ledger()
            raise

    def _prepare(self) -> None:
        if exposed := self._folder.make_keys_private():
            self._reporter.warn(f"others could read {format_some(exposed)}; no longer")
        is_first = not self._standing or (self._standing.is_first and not self._fault)
        if self._options.seed is not None and is_first:
            self._reporter.notice(PREDICTABLE_NOISE)
        self._run_folder.prepare()

    @property
    def _fault(self) -> str | None:
        return self._standing.fault if self._standing else None

    async def _run_parts(self) -> None:
        async with AsyncExitStack() as stack:
            stack.callback(self._run_folder.clear_spool)
            jobs = await self._set_up(stack)
            start = Start(
                app=self._options.project.name,
                clients=len(self._folder.roster.members),
                cores=self._cores,
                memory_bytes=self._ram_bytes,
            )
            if not self._fault:
                self._reporter.observer.started(start)
                jobs = [self._take_part, self._report_waits, *jobs]
            jobs = [self._prober.run, *jobs]
            await race(*(job() for job in jobs))

    async def _set_up(self, stack: AsyncExitStack) -> list[Callable[[], Awaitable[None]]]:
        """Open the store, import the app and listen. Returns a voter's background jobs.

        Listening comes last, so that any fault of this node shows before another relies on it.
        """
        folder, options, state = self._folder, self._options, self._state
        reporter, peers, liveness = self._reporter, self._peers, self._liveness
        if listen := folder.listen:
            require_free(listen, "this node")
        kv, etcd_process = open_store(folder) if folder.me.is_voter else (None, None)
        if kv:
            stack.push_async_callback(kv.close)
        first_config = self._standing.first_config if self._standing else None
        setup = AppSetup(options, self._run_folder, folder.me.partition, first_config)
        self._launcher = launcher = AppLauncher(setup, state.manifest, is_voter=folder.me.is_voter)
        engine = None
        stack.callback(launcher.close)
        if not (state.view.ending or self._fault):
            self._executor = CallExecutor(
                folder,
                self._run_folder,
                state,
                reporter,
                peers,
                self._transfers,
                self._prober,
                self._profile,
                options.aggregator_trains,
                launcher,
                await launcher.spawn("worker"),
            )
            stack.push_async_callback(self._executor.close, gracefully=False)
            engine = await launcher.spawn("engine") if kv else None
        stack.push_async_callback(peers.hang_up)

        server = RpcServer(folder)
        server.add_unary(protocol.PROBE, self._prober.serve_probe)
        server.add_unary(protocol.ROSTER, self._gossip.serve_roster)
        server.add_unary(protocol.VIEW, self._serve_view)
        server.add_download(protocol.WEIGHTS, self._serve_weights)
        jobs: list[Callable[[], Awaitable[None]]] = []
        supervisor = None
        if etcd_process and isinstance(kv, EtcdStore):
            supervisor = EtcdSupervisor(
                folder, state.changes, reporter, peers, liveness, etcd_process, kv
            )
            supervisor.serve(server)
            jobs.append(supervisor.run)
        if kv and not self._fault:
            self._voter = Voter(
                folder,
                options,
                self._run_folder,
                state,
                reporter,
                peers,
                self._transfers,
                liveness,
                self._prober,
                kv,
                supervisor,
                launcher,
                engine,
            )
            self._voter.serve(server)
            jobs.append(self._voter.follow)
        if self._standing:
            self._desk = OrderDesk(
                folder,
                self._standing,
                options,
                self._run_folder,
                state,
                reporter,
                peers,
                liveness,
                kv,
                self._voter,
            )
            self._desk.serve(server)
            jobs += [self._desk.wait_for_order, self._earlier_runs.catch_up]
        if listen:
            await stack.enter_async_context(server.listening(listen))
        return jobs

    async def _serve_view(self, _sender: Member, asked: ViewRequest) -> NodeView:
        if asked.run and asked.run != self._options.run:
            return self._earlier_runs.view(asked.run)
        return self._state.view.model_copy(update={"heard": tuple(self._liveness.heard_from())})

    def _serve_weights(self, _sender: Member, asked: WeightsRequest) -> AsyncGenerator[bytes, None]:
        if asked.run and asked.run != self._options.run:
            return self._earlier_runs.send_weights(asked.run, asked)
        return self._weights.send(self._state.view, asked)

    async def _take_part(self) -> None:
        """Answer calls and stand for election until the run ends, and then shut down."""
        state, executor, voter = self._state, self._executor, self._voter
        jobs: list[Awaitable[object]] = [state.changes.until(lambda: state.view.ending)]
        if executor:  # else the run had ended before this process began
            jobs += [executor.run(), voter.campaign_and_lead()] if voter else [executor.run()]
        ending = await race(*jobs)
        await self._shutdown.collect_weights(ending, voter.replica_store if voter else None)
        if executor:
            await executor.close(gracefully=True)
        if self._standing:
            self._launcher.close()  # an idle node keeps none of the app's processes
            report_ending(ending, self._run_folder, self._reporter)
            await wait_forever()
        if voter:
            await self._shutdown.linger(self._options.linger)

    def _why_waiting(self) -> str | None:
        liveness, view = self._liveness, self._state.view
        if view.ending:
            return self._shutdown.why_waiting()
        if self._voter and ((why := self._voter.why_waiting()) or view.is_aggregator):
            return why
        echoes = [liveness.echoes[voter.name] for voter in liveness.live_voters()]
        if not (echoes or self._voter):
            problems = (liveness.problems.get(v.name, v.name) for v in self._folder.roster.voters)
            return f"for a voter ({'; '.join(problems)})"
        if leaders := [echo for echo in echoes if echo.is_aggregator]:
            return leaders[0].waiting
        if view.term and view.term.node in liveness.problems:
            return f"for an aggregator ({liveness.problems[view.term.node]})"
        return "for an aggregator"

    async def _report_waits(self) -> None:
        """Whenever the node has waited a while for something new, tell the user for what."""
        reported, since = None, time.monotonic()
        while True:
            await asyncio.sleep(TICK_SECONDS)
            if (why := self._why_waiting()) != self._state.view.waiting:
                self._state.update(waiting=why)
                since = time.monotonic()
            if why != reported and time.monotonic() - since >= _MIN_REPORTED_WAIT_SECONDS:
                reported = why
                if why:
                    self._reporter.notice(f"waiting {why}")
