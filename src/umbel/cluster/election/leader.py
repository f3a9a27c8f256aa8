"""Being the leader for one term: renewing the lease, and handing the role to another voter."""

import asyncio
import time
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass

from umbel.cluster.kv.etcd_supervisor import EtcdSupervisor
from umbel.cluster.kv.run_store import FencedError, LeaderClaim
from umbel.cluster.kv.store import KeyValueStore, UnavailableError
from umbel.cluster.membership.node_folder import NodeFolder
from umbel.cluster.membership.roster import Member
from umbel.cluster.replication.committer import Committer
from umbel.cluster.rpc.peer import PeerError
from umbel.cluster.rpc.peer_pool import PeerPool
from umbel.cluster.rpc.protocol import HANDOVER, HandoverRequest
from umbel.cluster.state.node_state import NodeState
from umbel.cluster.tasks import race, wait_forever

_RENEWALS_PER_LEASE = 4
_RETRY_SECONDS = 0.1
_RELEASE_SECONDS = 0.5


@dataclass(eq=False)
class Leader:
    """This node's hold on the role.

    Safety rests only on the fence in the key-value store, which rejects a deposed leader's writes.
    The timers here merely decide when to stop trying.
    """

    claim: LeaderClaim
    folder: NodeFolder
    state: NodeState
    peers: PeerPool
    kv: KeyValueStore
    committer: Committer
    supervisor: EtcdSupervisor | None

    async def lead(self, work: Awaitable[None]) -> None:
        """Do `work` until it ends, the lease is lost, or another leader is elected."""
        state, epoch = self.state, self.claim.term.epoch
        is_deposed = state.changes.until(lambda: state.epoch > epoch)
        with suppress(FencedError):
            await race(is_deposed, work, self._begin_writing(), self._renew_lease())

    async def hand_over(self, successor: Member, reason: str) -> None:
        """Ask another voter to take the role. Raises `FencedError` if it has; returns if not."""
        _, is_taken = await asyncio.gather(
            self._give_raft_lead(successor), self._ask_to_take_over(successor, reason)
        )
        if is_taken:
            raise FencedError
        await self._take_raft_lead()

    async def resign(self) -> None:
        """Release the lease, so that a successor need not wait for it to expire."""
        with suppress(UnavailableError, TimeoutError):
            await asyncio.wait_for(self.kv.release(self.claim.lease), _RELEASE_SECONDS)

    async def _begin_writing(self) -> None:
        """Fetch the Raft lead while the first round runs. Only the term's writes wait for it."""
        await self._take_raft_lead()
        await wait_forever()

    async def _take_raft_lead(self) -> None:
        if self.supervisor:
            await self.supervisor.take_raft_lead()
        self.committer.may_write.set()

    async def _give_raft_lead(self, successor: Member) -> None:
        self.committer.may_write.clear()
        if self.supervisor:
            await self.supervisor.give_raft_lead(successor)

    async def _renew_lease(self) -> None:
        """Return once the lease has expired, or could not be renewed for too long."""
        roster, renewed_at = self.folder.roster, time.monotonic()
        while time.monotonic() - renewed_at < roster.silence_seconds:
            due_at = renewed_at + roster.lease_seconds / _RENEWALS_PER_LEASE
            await asyncio.sleep(due_at - time.monotonic())
            asked_at = time.monotonic()
            try:
                if not await self.kv.renew(self.claim.lease):
                    return
                renewed_at = asked_at
            except UnavailableError:
                await asyncio.sleep(_RETRY_SECONDS)

    async def _ask_to_take_over(self, successor: Member, reason: str) -> bool:
        epoch, commits = self.claim.term.epoch, self.committer.commits
        request = HandoverRequest(epoch=epoch, commits=commits, reason=reason)
        try:
            self.state.observe_term(await self.peers[successor].ask(HANDOVER, request, None))
        except PeerError:
            return False
        return True
