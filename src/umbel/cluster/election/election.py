"""Leader election: when a voter tries to become the leader, and how it accepts a handover.

No votes are exchanged here. The winner is the voter whose transaction lands first in the key-value
store (`RunStore.claim`), which takes a majority of etcd's members.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from umbel.cluster.election.succession import succession_rank
from umbel.cluster.kv import etcd_members
from umbel.cluster.kv.etcd_supervisor import EtcdSupervisor
from umbel.cluster.kv.run_store import LeaderClaim, RunSnapshot, RunStore
from umbel.cluster.kv.store import UnavailableError
from umbel.cluster.kv.watcher import RunWatcher
from umbel.cluster.membership.node_folder import NodeFolder
from umbel.cluster.membership.roster import Member, majority_of
from umbel.cluster.replication.replicator import Replicator
from umbel.cluster.rpc.protocol import HandoverRequest
from umbel.cluster.rpc.server import RefusedError
from umbel.cluster.state.node_state import NodeState
from umbel.cluster.state.records import Term
from umbel.cluster.tasks import stop
from umbel.cluster.telemetry.liveness import Liveness
from umbel.cluster.telemetry.prober import Prober

_TURN_SECONDS = 1.0  # each voter's head start over the next in the order of succession
_RETRY_SECONDS = 0.1
_POLL_SECONDS = 0.025


@dataclass(eq=False)
class Election:
    """One voter's candidacy."""

    folder: NodeFolder
    state: NodeState
    liveness: Liveness
    prober: Prober
    run_store: RunStore
    watcher: RunWatcher
    replicator: Replicator
    supervisor: EtcdSupervisor | None
    wait_for_all_seconds: float
    is_ready: Callable[[], bool]
    """Whether this node has a process that could run the ServerApp right now."""

    def __post_init__(self) -> None:
        self._handed_over: LeaderClaim | None = None
        self._claiming_handover: asyncio.Task[LeaderClaim | None] | None = None

    async def campaign(self) -> LeaderClaim:
        """Return once this voter is the leader, by winning a vacant role or by a handover."""
        changes, vacant_since = self.state.changes, None
        while not (claim := self._handed_over):
            snapshot = self.watcher.snapshot
            if not (snapshot and self._is_eligible() and self._is_vacant(snapshot)):
                vacant_since = None
                await changes.wait()
                continue
            if await self._awaits_raft_election(snapshot):
                vacant_since = None
                await asyncio.sleep(_POLL_SECONDS)
                continue
            if snapshot is not self.watcher.snapshot or self._handed_over:
                continue
            vacant_since = vacant_since or time.monotonic()
            if time.monotonic() - vacant_since >= self._backoff_seconds(snapshot):
                me = self.folder.me.name
                former = snapshot.term.node if snapshot.term else me
                reason = f"{me} aggregates" if former == me else f"{me} takes over from {former}"
                if claim := await self._claim(snapshot, reason):
                    return claim
            if not self._handed_over:
                await changes.wait(_RETRY_SECONDS)
        self._handed_over = None
        return claim

    async def serve_handover(self, leader: Member, request: HandoverRequest) -> Term:
        """Take over from a leader that asks for it, and that waits between two rounds."""

        def current_snapshot() -> RunSnapshot | None:
            """The records, once the watch has caught up with that leader's last commit."""
            found = self.watcher.snapshot
            if not (found and found.term and found.manifest) or found.ending:
                return None
            is_leader = (found.term.node, found.term.epoch) == (leader.name, request.epoch)
            is_current = (found.commit.number if found.commit else 0) == request.commits
            is_same_app = found.manifest.digest == self.state.manifest.digest
            return found if is_leader and is_current and is_same_app else None

        if self.supervisor:
            await self.supervisor.wait_for_raft_lead()
        await self.state.changes.within(self.folder.roster.lease_seconds, current_snapshot)
        snapshot = current_snapshot() if self.is_ready() else None
        if snapshot and (
            not snapshot.commit or await self.replicator.fetch(snapshot.commit.checkpoint)
        ):
            # The old leader may see the claim land before this node does. It then hangs up, which
            # cancels this handler, but must not cancel the claim.
            self._claiming_handover = asyncio.create_task(self._claim_handover(snapshot, request))
            if claim := await asyncio.shield(self._claiming_handover):
                return claim.term
        raise RefusedError("it cannot take the role now")

    async def close(self) -> None:
        """Cancel a handover that is under way."""
        await stop(self._claiming_handover)

    def why_no_majority(self) -> str | None:
        """For the user: which voters are missing, or None if a majority is in reach."""
        voters, present = self.watcher.counted_voters(), self._present_voters()
        if len(present) >= (needed := majority_of(len(voters))):
            return None
        problems = [self.liveness.problems.get(v.name, v.name) for v in voters if v not in present]
        return (
            f"for a majority: {needed} of the {len(voters)} voters are needed, and this node has "
            f"only {len(present)} ({'; '.join(problems)})"
        )

    def _present_voters(self) -> list[Member]:
        in_reach = [self.folder.me, *self.liveness.live_voters()]
        return [voter for voter in self.watcher.counted_voters() if voter in in_reach]

    def _is_eligible(self) -> bool:
        is_counted = self.folder.me in self._present_voters()
        return is_counted and not (self.watcher.error or self.why_no_majority())

    def _is_vacant(self, snapshot: RunSnapshot) -> bool:
        """Whether the leader's lease has expired, or a majority of the voters misses the leader.

        The majority need not wait for etcd to agree: etcd restarts every lease when it loses its
        Raft leader, which may be the same machine.
        """
        if not (snapshot.has_leader and snapshot.term):
            return True
        voters = self.watcher.counted_voters()
        missing = [v for v in self.prober.voters_missing_leader(snapshot.term) if v in voters]
        return len(missing) >= majority_of(len(voters))

    async def _awaits_raft_election(self, snapshot: RunSnapshot) -> bool:
        """Whether etcd has yet to replace the member of a leader that refuses connections.

        Until it has, it would drop a claim without a word, and the voters' head starts would run
        out. If that member lives on, the leader is not dead either, and only its silence counts.
        """
        if not (self.supervisor and snapshot.has_leader and snapshot.term):
            return False
        if self.prober.leader_watch.is_silent():
            return False
        with suppress(UnavailableError):
            raft_leader = await etcd_members.raft_leader(self.supervisor.etcd, self.folder.roster)
            return not raft_leader or raft_leader.name == snapshot.term.node
        return True

    def _backoff_seconds(self, snapshot: RunSnapshot) -> float:
        """How long this voter leaves a vacant role to those before it in the succession."""
        me, roster = self.folder.me.name, self.folder.roster
        if not snapshot.term:  # the first voter leads first, even if it is a little slow to start
            rank = succession_rank(me, [voter.name for voter in roster.voters], {}, None)
            return rank * min(roster.silence_seconds, self.wait_for_all_seconds)
        means = snapshot.summary.mean_seconds
        present = [voter.name for voter in self._present_voters()]
        failed = None if snapshot.is_just_extended else snapshot.term.node
        return _TURN_SECONDS * succession_rank(me, present, means, failed)

    async def _claim(self, snapshot: RunSnapshot, reason: str) -> LeaderClaim | None:
        epoch = max(self.state.epoch, snapshot.term.epoch if snapshot.term else 0) + 1
        term = Term(epoch=epoch, node=self.folder.me.name, reason=reason)
        with suppress(UnavailableError):  # if the claim lands all the same, its lease runs out
            lease_seconds = self.folder.roster.lease_seconds
            return await self.run_store.claim(snapshot, term, self.state.manifest, lease_seconds)
        return None

    async def _claim_handover(
        self, snapshot: RunSnapshot, request: HandoverRequest
    ) -> LeaderClaim | None:
        if claim := await self._claim(snapshot, request.reason):
            self._handed_over = claim._replace(is_handover=True)
            self.state.changes.notify()
        return claim
