"""Keeps each checkpoint on a majority of the voters (Dautov and Husom, Section II-C)."""

import asyncio
from collections.abc import Awaitable, Iterable
from dataclasses import dataclass
from functools import partial

from umbel.cluster.kv.watcher import RunWatcher
from umbel.cluster.membership.node_folder import NodeFolder
from umbel.cluster.membership.roster import Member, majority_of
from umbel.cluster.replication.replica_store import ReplicaStore
from umbel.cluster.rpc.peer import PeerError
from umbel.cluster.rpc.peer_pool import PeerPool
from umbel.cluster.rpc.protocol import REPLICATE, EmptyMessage, ReplicateRequest
from umbel.cluster.rpc.server import RefusedError
from umbel.cluster.state.node_state import NodeState
from umbel.cluster.state.records import CheckpointRecord, Commit
from umbel.cluster.tasks import TICK_SECONDS, stop
from umbel.cluster.telemetry.liveness import Liveness
from umbel.errors import DiskError
from umbel.units import format_count

_MAX_INLINE_BYTES = 100_000
_MAX_INLINE_BLOBS = 4
_RETRY_SECONDS = 0.2
_STRAGGLER_SECONDS = 1.0
_NOT_FETCHED = "it could not fetch the blobs"


@dataclass(eq=False)
class Replicator:
    """Both sides of replication: the leader calls `replicate`, and each voter `follow_commits`."""

    folder: NodeFolder
    state: NodeState
    peers: PeerPool
    liveness: Liveness
    watcher: RunWatcher
    store: ReplicaStore

    def __post_init__(self) -> None:
        self.waiting: str | None = None
        """For the user: what replication is waiting for."""
        self._last_replicated: set[str] = set()

    async def follow_commits(self) -> None:
        """Fetch each commit's blobs, and any that turn out damaged, until cancelled."""
        while True:
            commit = self.watcher.snapshot.commit if self.watcher.snapshot else None
            if commit and await self.fetch(commit.checkpoint) and not self.state.view.is_aggregator:
                self.mark_held(commit)
            if not self.watcher.snapshot or self.watcher.snapshot.commit is commit:
                await self.state.changes.wait(2 * TICK_SECONDS)

    async def fetch(self, checkpoint: CheckpointRecord) -> bool:
        """Get a checkpoint from any voter. The leader, whose link is busy, is asked last."""
        sources = self.liveness.live_voters()
        sources.sort(key=lambda voter: self.liveness.echoes[voter.name].is_aggregator)
        return await self.store.ensure(checkpoint.blobs, sources)

    def mark_held(self, commit: Commit) -> None:
        """Record that this node has all blobs of a commit, and delete those of older ones."""
        self.state.update(model=commit.checkpoint.model)
        self.store.prune(commit)

    async def recover(self, checkpoint: CheckpointRecord) -> bool:
        """Get a freshly verified copy for a new leader. Returns False if no voter has one."""
        self.store.forget_verifications()
        self.waiting = f"for an intact copy of round {checkpoint.round} from another voter"
        try:
            fetch = partial(self.fetch, checkpoint)
            return await self.liveness.retry_while_voters_are_missing(fetch)
        finally:
            self.waiting = None

    async def replicate(
        self, names: Iterable[str], number: int
    ) -> tuple[dict[str, int], tuple[str, ...]]:
        """Wait until a majority has synced the blobs that this node wrote for commit `number`.

        Returns each blob's size, and the names of the voters that hold them all.
        """
        blobs = self.store.add_own(names)
        small = [n for n in blobs.keys() - self._last_replicated if blobs[n] <= _MAX_INLINE_BYTES]
        inline = tuple(map(self.store.read, small[:_MAX_INLINE_BLOBS]))
        request = ReplicateRequest(number=number, blobs=blobs, enclosed=inline)
        self._last_replicated = set(blobs)
        self.store.pin(blobs, number)
        holders = {self.folder.me}
        asked: dict[Member, asyncio.Task[Member]] = {}
        try:
            while True:
                voters = self.watcher.counted_voters()
                if len(holders.intersection(voters)) >= (needed := majority_of(len(voters))):
                    return blobs, tuple(sorted(holder.name for holder in holders))
                for voter in set(voters) - holders - asked.keys():
                    asked[voter] = asyncio.create_task(self._replicate_to(voter, request))
                done, _ = await asyncio.wait(
                    [task for voter, task in asked.items() if voter not in holders],
                    timeout=self.folder.roster.silence_seconds,
                    return_when=asyncio.FIRST_COMPLETED,
                )
                holders |= {task.result() for task in done}
                self.waiting = f"for {format_count(needed, 'voter')} to hold the round"
        finally:
            self.waiting = None
            await stop(*asked.values())

    async def serve_replicate(self, leader: Member, request: ReplicateRequest) -> EmptyMessage:
        """Answer `replicate`: return once the blobs are synced to this voter's disk."""
        if leader not in (voters := self.liveness.live_voters()):
            raise RefusedError("it is not known to run the same app")
        self.store.pin(request.blobs, request.number)
        await self.store.add_inline(request.enclosed)
        if not await self.store.ensure(request.blobs, dict.fromkeys([leader, *voters])):
            raise RefusedError(_NOT_FETCHED)
        return EmptyMessage()

    async def _replicate_to(self, voter: Member, request: ReplicateRequest) -> Member:
        while True:
            try:
                await _cancelling_late(self.peers[voter].ask(REPLICATE, request, None))
                return voter
            except PeerError as error:
                if not error.is_refusal:  # a request starts over after a break, but a fetch goes on
                    request = request.model_copy(update={"enclosed": ()})
                if str(error) == _NOT_FETCHED:  # the cause may be this node's own copy
                    self.store.forget_verifications()
                    if not await self.store.ensure(request.blobs, self.liveness.live_voters()):
                        raise DiskError("the round that it has just written is damaged") from None
            await asyncio.sleep(_RETRY_SECONDS)


async def _cancelling_late(rpc: Awaitable[object]) -> None:
    """Await an RPC that, if this task is cancelled, still gets a moment to end by itself.

    gRPC loses a little memory with each cancelled call, and every commit leaves a voter behind.
    """
    task = asyncio.ensure_future(rpc)
    task.add_done_callback(lambda task: task.cancelled() or task.exception())
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        asyncio.get_running_loop().call_later(_STRAGGLER_SECONDS, task.cancel)
        raise
