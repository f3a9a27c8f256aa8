"""The end of a run: each node fetches the weights and says so, and voters stay until all have."""

import asyncio
import time
from contextlib import suppress
from functools import partial

from umbel.cluster.replication.replica_store import ReplicaStore
from umbel.cluster.replication.weights import fetch_weights
from umbel.cluster.rpc.peer import PeerError
from umbel.cluster.state.node_state import NodeState
from umbel.cluster.state.records import RunEnding
from umbel.cluster.tasks import TICK_SECONDS
from umbel.cluster.telemetry.prober import Prober
from umbel.errors import RunError
from umbel.runs.disk import writing
from umbel.runs.folder import RunFolder
from umbel.units import format_some


class NodeShutdown:
    """It may be begun by one process of a node, and finished by a later one."""

    def __init__(self, outlook: NodeState, prober: Prober) -> None:
        self._outlook = outlook
        self._prober = prober

    def is_over(self) -> bool:
        """Whether an earlier process has left nothing to do."""
        ending = self._outlook.view.ending
        return bool(ending and not self._uninformed() and self._has_weights(ending))

    def why_waiting(self) -> str | None:
        """What it still lacks."""
        if self._outlook.me.name in (names := self._uninformed()):
            return "for the final weights from a voter"
        return f"to tell {format_some(names)} of the end" if names else None

    async def collect(self, ending: RunEnding, store: ReplicaStore | None) -> None:
        """Get the weights, from a voter's own `store` if they are there, and tell the voters."""
        outlook, prober = self._outlook, self._prober
        if ending.weights and not await asyncio.to_thread(self._has_weights, ending):
            fetch = partial(self._fetch, ending.weights, ending.weights_bytes, store)
            if not await prober.ask_until_in_vain(fetch):
                raise RunError(
                    "the run has ended, but no voter has its weights any longer; to train "
                    "again, give every node --run with a new name"
                )
        if not outlook.me.is_voter:
            await prober.news.copy_table(prober.allies())
        outlook.hear_informed(outlook.me.name, ending.epoch)
        await prober.probe_voters()

    async def linger(self) -> None:
        """Stay for the nodes that have yet to hear of the end, and for as long as one downloads."""
        outlook, seconds = self._outlook, self._outlook.settings.linger_seconds
        began = time.monotonic()
        while not await outlook.changes.within(seconds, lambda: not self._uninformed()):
            if not outlook.transfers.was_busy_since(began):
                outlook.tell(
                    f"{format_some(self._uninformed())} never heard that the run has ended"
                )
                break
            began = time.monotonic()
            await asyncio.sleep(TICK_SECONDS)
        await self._prober.probe_voters()

    def _uninformed(self) -> list[str]:
        """Among those that this node answers for."""
        outlook = self._outlook
        members = outlook.roster.members if outlook.me.is_voter else [outlook.me]
        return [member.name for member in members if member.name not in outlook.view.informed]

    def _has_weights(self, ending: RunEnding) -> bool:
        stored = RunFolder(self._outlook.home.path).weights_sha256
        return not ending.weights or stored() == ending.weights

    async def _fetch(self, sha256: str, size_bytes: int, store: ReplicaStore | None) -> bool:
        outlook, target = self._outlook, self._outlook.home.weights
        if store and await store.hold({sha256: size_bytes}, self._prober.allies()):
            with writing(target):
                await asyncio.to_thread(store.copy, sha256, target)
            return True
        for ally in self._prober.allies():
            with suppress(PeerError):
                await fetch_weights(outlook.peer(ally), outlook.transfers, target, sha256)
                return True
        return False
