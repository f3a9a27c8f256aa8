"""A node from its start to its exit."""

import asyncio
import fcntl
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, contextmanager

import psutil

from umbel.cluster.app.ipc import AppSetup
from umbel.cluster.app.processes import AppLauncher
from umbel.cluster.calls.executor import CallExecutor
from umbel.cluster.election.election import Election
from umbel.cluster.kv.connect import open_store
from umbel.cluster.kv.etcd import EtcdStore
from umbel.cluster.kv.etcd_member import require_free
from umbel.cluster.kv.etcd_supervisor import EtcdSupervisor
from umbel.cluster.membership.node_folder import NodeFolder
from umbel.cluster.membership.roster import Member
from umbel.cluster.options import PREDICTABLE_NOISE, NodeOptions
from umbel.cluster.replication.weights import WeightsServer
from umbel.cluster.rpc import protocol
from umbel.cluster.rpc.protocol import EmptyMessage
from umbel.cluster.rpc.server import REVOKED, RpcServer
from umbel.cluster.shutdown import NodeShutdown
from umbel.cluster.state.node_state import NodeState
from umbel.cluster.state.records import NodeProfile, NodeView
from umbel.cluster.tasks import TICK_SECONDS, race
from umbel.cluster.telemetry.prober import Prober
from umbel.errors import InputError, RunError
from umbel.profiling.machine import usable_cores
from umbel.runs.events import Start
from umbel.runs.observer import Observer
from umbel.units import format_some

_QUIET_SECONDS = 2.0  # a shorter wait is not worth a line


async def live(folder: NodeFolder, settings: NodeOptions, observer: Observer) -> NodeState:
    """Take part in a run until it has ended, and this node has its weights."""
    if folder.is_revoked:
        raise RunError(REVOKED)
    with _only_node_in(folder):
        outlook = NodeState(folder, settings, observer)
        if exposed := folder.hide_keys():
            outlook.tell(f"others could read {format_some(exposed)}; no longer", is_warning=True)
        if settings.seed is not None:
            outlook.tell(PREDICTABLE_NOISE)
        outlook.home.prepare()
        node = _Node(outlook)
        if not node.parting.is_over():
            try:
                await node.run()
            finally:
                outlook.home.clear_spool()
        if (ending := outlook.view.ending) and not ending.error:
            outlook.home.clear_replies()
    return outlook


class _Node:
    def __init__(self, outlook: NodeState) -> None:
        self._outlook = outlook
        self._prober = Prober(outlook)
        self._desk = WeightsServer(outlook.home, outlook.transfers)
        self._voter: Election | None = None
        self._trainer: CallExecutor | None = None
        self.parting = NodeShutdown(outlook, self._prober)

    async def run(self) -> None:
        outlook = self._outlook
        memory_bytes = psutil.virtual_memory().total
        outlook.profile = NodeProfile(cores=usable_cores(), ram_bytes=memory_bytes)
        async with AsyncExitStack() as stack:
            jobs = await self._set_up(stack)
            outlook.observer.started(
                Start(
                    app=outlook.settings.project.name,
                    clients=len(outlook.roster.members),
                    cores=usable_cores(),
                    memory_bytes=memory_bytes,
                )
            )
            await race(
                self._take_part(), self._prober.run(), self._explain(), *(job() for job in jobs)
            )

    async def _set_up(self, stack: AsyncExitStack) -> list[Callable[[], Awaitable[None]]]:
        """All that can be wrong with this node shows before any other node relies on it."""
        outlook, prober, folder = self._outlook, self._prober, self._outlook.folder
        if listen := folder.listen:
            require_free(listen, "this node")
        ledger, member = open_store(folder) if outlook.me.is_voter else (None, None)
        if ledger:
            stack.push_async_callback(ledger.close)
        setup = AppSetup(outlook.settings, outlook.home, outlook.me.partition)
        host, engine = (
            AppLauncher(setup, outlook.manifest.sources, is_voter=outlook.me.is_voter),
            None,
        )
        stack.callback(host.close)
        if not outlook.view.ending:
            self._trainer = CallExecutor(outlook, prober, host, await host.spawn("worker"))
            stack.push_async_callback(self._trainer.close, politely=False)
            engine = await host.spawn("engine") if ledger else None
        stack.push_async_callback(outlook.hang_up)

        server = RpcServer(folder)
        jobs: list[Callable[[], Awaitable[None]]] = []
        server.answer(protocol.PROBE, prober.answer)
        server.answer(protocol.ROSTER, prober.news.swap_rosters)
        server.answer(protocol.VIEW, self._view)
        server.send(protocol.WEIGHTS, self._weights)
        steward = None
        if member and isinstance(ledger, EtcdStore):
            steward = EtcdSupervisor(outlook, prober, member, ledger)
            steward.serve(server)
            jobs.append(steward.run)
        if ledger:
            self._voter = Election(outlook, prober, ledger, host, engine, steward)
            self._voter.serve(server)
            jobs.append(self._voter.follow)
        if listen:
            await stack.enter_async_context(server.listening(listen))
        return jobs

    async def _view(self, _sender: Member, _request: EmptyMessage) -> NodeView:
        members = self._outlook.roster.members
        heard = tuple(m.name for m in members if self._prober.last_probe_from(m.name))
        return self._outlook.view.model_copy(update={"heard": heard})

    def _weights(self, _sender: Member, _request: EmptyMessage) -> AsyncGenerator[bytes, None]:
        return self._desk.send(self._outlook.view)

    async def _take_part(self) -> None:
        outlook, trainer, voter = self._outlook, self._trainer, self._voter
        jobs: list[Awaitable[object]] = [outlook.changes.until(lambda: outlook.view.ending)]
        if trainer:  # else the run had ended before this process began
            jobs += [trainer.run(), voter.stand()] if voter else [trainer.run()]
        await self.parting.collect(await race(*jobs), voter.replicas.store if voter else None)
        if trainer:
            await trainer.close(politely=True)
        if voter:
            await self.parting.linger()

    def _why_waiting(self) -> str | None:
        outlook, prober, view = self._outlook, self._prober, self._outlook.view
        if view.ending:
            return self.parting.why_waiting()
        if self._voter and ((why := self._voter.why_waiting()) or view.is_aggregator):
            return why
        echoes = [prober.echoes[voter.name] for voter in prober.allies()]
        if not (echoes or self._voter):
            problems = (prober.news.problems.get(v.name, v.name) for v in outlook.roster.voters)
            return f"for a voter ({'; '.join(problems)})"
        if aggregators := [echo for echo in echoes if echo.is_aggregator]:
            return aggregators[0].waiting
        if view.term and view.term.node in prober.news.problems:
            return f"for an aggregator ({prober.news.problems[view.term.node]})"
        return "for an aggregator"

    async def _explain(self) -> None:
        """Keep saying why nothing happens, when nothing does."""
        outlook, told, since = self._outlook, None, time.monotonic()
        while True:
            await asyncio.sleep(TICK_SECONDS)
            if (why := self._why_waiting()) != outlook.view.waiting:
                outlook.update(waiting=why)
                since = time.monotonic()
            if why != told and time.monotonic() - since >= _QUIET_SECONDS and (told := why):
                outlook.tell(f"waiting {why}")


@contextmanager
def _only_node_in(folder: NodeFolder) -> Iterator[None]:
    with (folder.path / "node.crt").open("rb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"a node is running in {folder.path} already; stop it first") from None
        yield
