"""Finds out quickly that the leader's process has died, and who has succeeded it.

A machine refuses connections to a process that has died, whereas a slow or cut link is silent, or
resets the connections that it had. So only refusals shorten the wait for the lease. A firewall can
refuse too, and therefore they must go on for a while, with no word from the leader in between.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from umbel.cluster.membership.node_folder import NodeFolder
from umbel.cluster.membership.roster import Member
from umbel.cluster.rpc.peer import Peer, PeerError
from umbel.cluster.rpc.peer_pool import PeerPool
from umbel.cluster.rpc.protocol import AWAIT_TERM, EmptyMessage, TermRequest
from umbel.cluster.state.node_state import NodeState
from umbel.cluster.tasks import race, wait_forever
from umbel.cluster.telemetry.liveness import Liveness

_REFUSED_LEASES = 0.3  # by default just under etcd's election timeout, which passes in any case
_DIAL_SECONDS = 0.1


@dataclass(eq=False)
class LeaderWatch:
    """Does nothing until `suspect` is called. `probe` sends a node one probe."""

    folder: NodeFolder
    state: NodeState
    peers: PeerPool
    liveness: Liveness
    probe: Callable[[Member], Awaitable[None]]

    def __post_init__(self) -> None:
        self._is_suspected = asyncio.Event()
        self._refusals: list[float] = []
        """When this leader's port has refused a connection, since it last did anything else."""

    def suspect(self) -> None:
        """Note that this node's connection to the leader has broken."""
        self._is_suspected.set()

    def is_silent(self) -> bool:
        """Whether this node has heard nothing from the leader for a whole lease."""
        leader, lease_seconds = self._leader(), self.folder.roster.lease_seconds
        return bool(leader and time.monotonic() - self._heard_at(leader) > lease_seconds)

    def misses_leader(self) -> bool:
        """Whether the leader is silent, or has refused every connection for a part of a lease."""
        if not (leader := self._leader()):
            return False
        times = [at for at in self._refusals if at > self._heard_at(leader)]
        enough_seconds = _REFUSED_LEASES * self.folder.roster.lease_seconds
        return self.is_silent() or bool(times and times[-1] - times[0] >= enough_seconds)

    async def run(self) -> None:
        """After each suspicion, watch closely for a while. Later, the ordinary probes suffice."""
        state, folder = self.state, self.folder
        while True:
            await self._is_suspected.wait()
            self._is_suspected.clear()
            if not (leader := self._leader()):
                continue
            others = [voter for voter in self.liveness.live_voters() if voter != leader]
            try:
                await race(
                    state.changes.until_replaced(lambda: state.view.term, state.view.term),
                    self._dial(leader, others) if folder.me.is_voter else self._wait(),
                    *map(self._await_successor, others),
                )
            finally:
                self._refusals = []

    async def serve_await_term(self, _sender: Member, request: TermRequest) -> EmptyMessage:
        """Answer once this voter knows of a later term, or the sender has stopped waiting."""
        state, seconds = self.state, self.folder.roster.silence_seconds
        await state.changes.within(
            seconds, lambda: state.epoch > request.after_epoch or state.view.ending
        )
        return EmptyMessage()

    async def _wait(self) -> None:
        await asyncio.sleep(self.folder.roster.silence_seconds)

    async def _dial(self, leader: Member, others: list[Member]) -> None:
        """Dial the leader again and again, and once it is missed, ask whether the others agree."""
        ends_at = time.monotonic() + self.folder.roster.silence_seconds
        while (began := time.monotonic()) < ends_at:
            error = await self._connect_to(leader)
            if not error or error.is_refusal:  # it has answered
                return
            self._refusals = [*self._refusals, time.monotonic()] if error.is_port_closed else []
            if self._refusals and self.misses_leader():
                self.state.changes.notify()
                await asyncio.gather(*map(self.probe, others))
            await asyncio.sleep(began + _DIAL_SECONDS - time.monotonic())

    async def _connect_to(self, leader: Member) -> PeerError | None:
        """This takes a new connection: on an old one, gRPC repeats its last error for a while."""
        peer = Peer(leader, self.folder.credentials)
        try:
            await peer.ask(AWAIT_TERM, TermRequest(after_epoch=0), self.folder.roster.lease_seconds)
        except PeerError as error:
            return error
        finally:
            await peer.hang_up()
        return None

    async def _await_successor(self, voter: Member) -> None:
        """Probe a voter as soon as it knows of a later term, which its echo then tells."""
        request = TermRequest(after_epoch=self.state.epoch)
        with suppress(PeerError):
            await self.peers[voter].ask(AWAIT_TERM, request, self.folder.roster.silence_seconds)
            await self.probe(voter)
        await wait_forever()

    def _leader(self) -> Member | None:
        """The present term's leader, unless that is this node."""
        term = self.state.view.term
        leader = self.folder.roster.named(term.node) if term else None
        return None if leader == self.folder.me else leader

    def _heard_at(self, leader: Member) -> float:
        return max(self.peers[leader].heard_at, self.liveness.last_heartbeat_at(leader.name))
