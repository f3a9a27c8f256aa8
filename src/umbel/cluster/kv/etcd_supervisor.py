"""Runs a voter's etcd, keeps etcd's membership in line with the roster, and moves its leader."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass

from umbel.cluster.kv import etcd_members
from umbel.cluster.kv.etcd import EtcdStore
from umbel.cluster.kv.etcd_members import PeerUrls
from umbel.cluster.kv.etcd_process import EtcdProcess
from umbel.cluster.kv.store import UnavailableError
from umbel.cluster.membership.node_folder import NodeFolder
from umbel.cluster.membership.roster import Member
from umbel.cluster.rpc.peer import PeerError
from umbel.cluster.rpc.peer_pool import PeerPool
from umbel.cluster.rpc.protocol import ADMIT, TRANSFER_RAFT_LEADER, AdmitResponse, EmptyMessage
from umbel.cluster.rpc.server import RefusedError, RpcServer
from umbel.cluster.state.reporter import NodeReporter
from umbel.cluster.tasks import ChangeSignal, race
from umbel.cluster.telemetry.liveness import Liveness
from umbel.errors import InputError

_RETRY_SECONDS = 1.0
_TRANSFER_SECONDS = 1.0
_POLL_SECONDS = 0.01
_TO_JOIN = (
    "a majority of the present voters must be running, and any other new voter must have joined or "
    "be revoked"
)


@dataclass(eq=False)
class EtcdSupervisor:
    """Every voter has one. They all make the same changes to etcd, which are safe to repeat."""

    folder: NodeFolder
    changes: ChangeSignal
    reporter: NodeReporter
    peers: PeerPool
    liveness: Liveness
    process: EtcdProcess
    etcd: EtcdStore

    def serve(self, server: RpcServer) -> None:
        """Register the handlers for new voters, and for new leaders that want the Raft lead."""
        server.add_unary(ADMIT, self._serve_admit)
        server.add_unary(TRANSFER_RAFT_LEADER, self._serve_transfer)

    async def run(self) -> None:
        """Keep etcd running and its membership current, until cancelled."""
        await race(self.process.run(self._ask_to_join, self.reporter.warn), self._follow_roster())

    async def take_raft_lead(self) -> None:
        """Try to make this voter's etcd the Raft leader.

        Otherwise each commit travels through whichever member etcd has elected, however far away.
        """
        roster = self.folder.roster
        with suppress(UnavailableError, PeerError):
            leader = await etcd_members.raft_leader(self.etcd, roster)
            if leader and leader != self.folder.me:
                request = EmptyMessage()
                await self.peers[leader].ask(TRANSFER_RAFT_LEADER, request, roster.lease_seconds)

    async def give_raft_lead(self, successor: Member) -> None:
        """Try to make a successor the Raft leader, so that its claim avoids this slow node."""
        with suppress(UnavailableError):
            await etcd_members.transfer_raft_leader(self.etcd, successor)

    async def wait_for_raft_lead(self) -> None:
        """Wait briefly for the Raft lead that comes with a handover; etcd drops writes meanwhile.

        The successor waits, and not the old leader, which would learn of the transfer only a round
        trip and a heartbeat later.
        """
        folder = self.folder
        with suppress(TimeoutError):
            async with asyncio.timeout(_TRANSFER_SECONDS):
                while True:
                    with suppress(UnavailableError):  # during the transfer, there is no leader
                        if await etcd_members.raft_leader(self.etcd, folder.roster) == folder.me:
                            return
                    await asyncio.sleep(_POLL_SECONDS)

    async def _follow_roster(self) -> None:
        revocations_version = members_version = 1  # etcd starts out with the first roster
        while True:
            roster = self.folder.roster
            if roster.version != revocations_version:
                self.process.write_revocation_list()
                revocations_version = roster.version
            with suppress(UnavailableError):
                is_current = roster.version == members_version
                if is_current or await etcd_members.reconcile(self.etcd, roster):
                    members_version = roster.version
                    await self.changes.until_replaced(lambda: self.folder.roster, roster)
                    continue
            await asyncio.sleep(_RETRY_SECONDS)

    async def _ask_to_join(self) -> PeerUrls:
        """Ask the other voters in turn to add this one's etcd to theirs, until one does."""
        began, seconds, is_reported = time.monotonic(), self.folder.roster.silence_seconds, False
        while True:
            for voter in self.liveness.live_voters():
                try:
                    return (await self.peers[voter].ask(ADMIT, EmptyMessage(), seconds)).peers
                except PeerError as error:
                    if str(error) == etcd_members.HAS_RUN:
                        raise InputError(self.process.data_loss_message()) from None
                    if error.is_refusal and not is_reported and time.monotonic() - began > seconds:
                        is_reported = True
                        cause = f"{voter.name} cannot add this voter to etcd yet ({error})"
                        self.reporter.warn(f"{cause}; {_TO_JOIN}")
            await asyncio.sleep(_RETRY_SECONDS)

    async def _serve_admit(self, newcomer: Member, _request: EmptyMessage) -> AdmitResponse:
        try:
            urls = await etcd_members.admit(self.etcd, newcomer, self.folder.roster)
        except UnavailableError as error:
            raise RefusedError(str(error)) from None
        return AdmitResponse(peers=urls)

    async def _serve_transfer(self, leader: Member, _request: EmptyMessage) -> EmptyMessage:
        try:
            await etcd_members.transfer_raft_leader(self.etcd, leader)
        except UnavailableError as error:
            raise RefusedError(str(error)) from None
        return EmptyMessage()
