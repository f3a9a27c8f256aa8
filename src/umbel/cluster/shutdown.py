"""The end of a run: each node fetches the weights and says so, and voters stay until all have."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from umbel.cluster.membership.node_folder import NodeFolder
from umbel.cluster.replication.replica_store import ReplicaStore
from umbel.cluster.replication.weights import fetch_weights
from umbel.cluster.rpc.peer import PeerError
from umbel.cluster.rpc.peer_pool import PeerPool
from umbel.cluster.rpc.transfers import Transfers
from umbel.cluster.state.node_state import NodeState
from umbel.cluster.state.records import RunEnding
from umbel.cluster.state.reporter import NodeReporter
from umbel.cluster.state.run_folder import NodeRunFolder
from umbel.cluster.tasks import TICK_SECONDS
from umbel.cluster.telemetry.gossip import Gossip
from umbel.cluster.telemetry.liveness import Liveness
from umbel.cluster.telemetry.prober import Prober
from umbel.errors import RunError
from umbel.runs.disk import writing
from umbel.runs.folder import RunFolder
from umbel.units import format_some


@dataclass(eq=False)
class NodeShutdown:
    """The steps after a run has ended. If the node is killed in them, its next process goes on."""

    folder: NodeFolder
    run_folder: NodeRunFolder
    state: NodeState
    reporter: NodeReporter
    peers: PeerPool
    transfers: Transfers
    liveness: Liveness
    gossip: Gossip
    prober: Prober

    def is_complete(self) -> bool:
        """Whether an earlier process of this node has done all the steps already."""
        ending = self.state.view.ending
        return bool(ending and not self._uninformed() and self._has_weights(ending))

    def why_waiting(self) -> str | None:
        """For the user: what keeps this node from exiting."""
        if self.folder.me.name in (names := self._uninformed()):
            return "for the final weights from a voter"
        return f"to tell {format_some(names)} of the end" if names else None

    async def collect_weights(self, ending: RunEnding, store: ReplicaStore | None) -> None:
        """Get the final weights, from a voter's own `store` if possible, and tell the voters."""
        if ending.weights and not await asyncio.to_thread(self._has_weights, ending):
            fetch = partial(self._fetch, ending.weights, ending.weights_bytes, store)
            if not await self.liveness.retry_while_voters_are_missing(fetch):
                raise RunError(
                    "the run has ended, but no voter has its weights any longer; to train "
                    "again, give every node --run with a new name"
                )
        if not self.folder.me.is_voter:
            await self.gossip.copy_table(self.liveness.live_voters())
        self.state.observe_informed(self.folder.me.name, ending.epoch)
        await self.prober.probe_voters()

    async def linger(self, seconds: float) -> None:
        """Stay for nodes that do not know of the end yet: `seconds`, or while one downloads."""
        began = time.monotonic()
        while not await self.state.changes.within(seconds, lambda: not self._uninformed()):
            if not self.transfers.was_busy_since(began):
                names = format_some(self._uninformed())
                self.reporter.notice(f"{names} never heard that the run has ended")
                break
            began = time.monotonic()
            await asyncio.sleep(TICK_SECONDS)
        await self.prober.probe_voters()

    def _uninformed(self) -> list[str]:
        """The nodes that still lack the ending. A voter minds all nodes; a client only itself."""
        folder, informed = self.folder, self.state.view.informed
        members = folder.roster.members if folder.me.is_voter else [folder.me]
        return [member.name for member in members if member.name not in informed]

    def _has_weights(self, ending: RunEnding) -> bool:
        stored = RunFolder(self.run_folder.path)
        return not ending.weights or stored.weights_sha256() == ending.weights

    async def _fetch(self, sha256: str, size_bytes: int, store: ReplicaStore | None) -> bool:
        target = self.run_folder.weights
        if store and await store.ensure({sha256: size_bytes}, self.liveness.live_voters()):
            with writing(target):
                await asyncio.to_thread(store.copy, sha256, target)
            return True
        # A standing voter has them even if it has gone on to another run.
        for voter in [v for v in self.folder.roster.voters if v.name in self.liveness.echoes]:
            with suppress(PeerError):
                run = self.state.manifest.run
                await fetch_weights(self.peers[voter], self.transfers, target, sha256, run=run)
                return True
        return False
