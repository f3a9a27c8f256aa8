"""Keeps each round on a majority of the voters (the paper's Section II-C)."""

import asyncio
from collections.abc import Callable, Iterable
from functools import partial

from umbel.cluster.kv.run_store import RunSnapshot
from umbel.cluster.membership.roster import Member, majority_of
from umbel.cluster.replication.replica_store import ReplicaStore
from umbel.cluster.rpc.peer import PeerError
from umbel.cluster.rpc.protocol import REPLICATE, EmptyMessage, ReplicateRequest
from umbel.cluster.rpc.server import RefusedError
from umbel.cluster.state.node_state import NodeState
from umbel.cluster.state.records import CheckpointRecord, Commit
from umbel.cluster.tasks import TICK_SECONDS, stop
from umbel.cluster.telemetry.prober import Prober
from umbel.errors import DiskError
from umbel.runs.disk import writing
from umbel.units import format_count

_SMALL_BYTES = 100_000
_MAX_ENCLOSED = 4
_RETRY_SECONDS = 0.2
_NOT_FETCHED = "it could not fetch the blobs"


class Replicator:
    """`page` gives the ledger's newest, if it has ever been read."""

    def __init__(
        self, outlook: NodeState, prober: Prober, page: Callable[[], RunSnapshot | None]
    ) -> None:
        self.store = ReplicaStore(outlook)
        self.waiting: str | None = None
        self._outlook = outlook
        self._prober = prober
        self._page = page
        self._spread: set[str] = set()

    def counted_voters(self) -> list[Member]:
        """One that was added counts only once it has run, or it would cost a majority."""
        page = self._page()
        voters = self._outlook.roster.voters
        return [v for v in voters if v.is_founder or (page and page.has_joined(v.serial))]

    async def keep_up(self) -> None:
        """Fetch each commit for ever, and again whatever is found damaged."""
        outlook = self._outlook
        while True:
            commit = page.commit if (page := self._page()) else None
            if commit and await self.fetch(commit.checkpoint) and not outlook.view.is_aggregator:
                self.settle(commit)
            if not (page := self._page()) or page.commit is commit:
                await outlook.changes.next(2 * TICK_SECONDS)

    async def fetch(self, checkpoint: CheckpointRecord) -> bool:
        """Get a checkpoint from any voter. The aggregator's link is busy, so it is asked last."""
        allies = self._prober.allies()
        allies.sort(key=lambda voter: self._prober.echoes[voter.name].is_aggregator)
        return await self.store.hold(checkpoint.blobs, allies)

    def settle(self, commit: Commit) -> None:
        """Note that this node holds a commit."""
        self._outlook.update(model=commit.checkpoint.model)
        self.store.prune(commit)

    async def recover(self, checkpoint: CheckpointRecord) -> bool:
        """Get a copy whose every byte has just been checked, unless no voter has one."""
        self.store.distrust()
        self.waiting = f"for an intact copy of round {checkpoint.round} from another voter"
        try:
            return await self._prober.ask_until_in_vain(partial(self.fetch, checkpoint))
        finally:
            self.waiting = None

    async def spread(
        self, names: Iterable[str], number: int
    ) -> tuple[dict[str, int], tuple[str, ...]]:
        """Have a majority sync blobs that this node has written. Give their sizes and holders."""
        outlook = self._outlook
        blobs = self.store.trust(names)
        small = [name for name in blobs.keys() - self._spread if blobs[name] <= _SMALL_BYTES]
        with writing(outlook.home.blobs):
            enclosed = tuple(self.store.path(name).read_bytes() for name in small[:_MAX_ENCLOSED])
        holding, self._spread = (
            ReplicateRequest(number=number, blobs=blobs, enclosed=enclosed),
            set(blobs),
        )
        self.store.pin(holding.blobs, number)
        holders = {outlook.me}
        asked: dict[Member, asyncio.Task[Member]] = {}
        try:
            while True:
                voters = self.counted_voters()
                if len(holders.intersection(voters)) >= (needed := majority_of(len(voters))):
                    return holding.blobs, tuple(sorted(holder.name for holder in holders))
                for voter in set(voters) - holders - asked.keys():
                    asked[voter] = asyncio.create_task(self._ask(voter, holding))
                done, _ = await asyncio.wait(
                    [task for voter, task in asked.items() if voter not in holders],
                    timeout=outlook.roster.silence_seconds,
                    return_when=asyncio.FIRST_COMPLETED,
                )
                holders |= {task.result() for task in done}
                self.waiting = f"for {format_count(needed, 'voter')} to hold the round"
        finally:
            self.waiting = None
            await stop(*asked.values())

    async def hold(self, aggregator: Member, holding: ReplicateRequest) -> EmptyMessage:
        """Answer `spread`."""
        if aggregator not in (allies := self._prober.allies()):
            raise RefusedError("it is not known to run the same app")
        self.store.pin(holding.blobs, holding.number)
        await self.store.take(holding.enclosed)
        if not await self.store.hold(holding.blobs, dict.fromkeys([aggregator, *allies])):
            raise RefusedError(_NOT_FETCHED)
        return EmptyMessage()

    async def _ask(self, voter: Member, holding: ReplicateRequest) -> Member:
        while True:
            try:
                await self._outlook.peer(voter).ask(REPLICATE, holding, None)
                return voter
            except PeerError as error:
                if str(error) == _NOT_FETCHED:
                    self.store.distrust()
                    if not await self.store.hold(holding.blobs, self._prober.allies()):
                        raise DiskError("the round that it has just written is damaged") from None
            await asyncio.sleep(_RETRY_SECONDS)
