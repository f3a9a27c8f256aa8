"""Runs a voter's member of etcd, and keeps etcd's membership in line with the roster."""

import asyncio
from contextlib import suppress

from umbel.cluster.kv.etcd import EtcdStore
from umbel.cluster.kv.etcd_member import EtcdMember, Peers, admit, pass_lead, raft_leader, reconcile
from umbel.cluster.kv.store import UnavailableError
from umbel.cluster.membership.roster import Member
from umbel.cluster.rpc.peer import PeerError
from umbel.cluster.rpc.protocol import ADMIT, TRANSFER_RAFT_LEADER, AdmitResponse, EmptyMessage
from umbel.cluster.rpc.server import RefusedError, RpcServer
from umbel.cluster.state.node_state import NodeState
from umbel.cluster.tasks import race
from umbel.cluster.telemetry.prober import Prober

_RETRY_SECONDS = 1.0
_LEAD_SECONDS = 1.0
_LOOK_SECONDS = 0.01


class EtcdSupervisor:
    """Every voter has one. What they do to the membership is the same, and may be done twice."""

    def __init__(
        self, outlook: NodeState, prober: Prober, member: EtcdMember, ledger: EtcdStore
    ) -> None:
        self._outlook = outlook
        self._prober = prober
        self._member = member
        self._ledger = ledger

    def serve(self, server: RpcServer) -> None:
        """Answer the voters that are new, and those that begin a term."""
        server.answer(ADMIT, self._admit)
        server.answer(TRANSFER_RAFT_LEADER, self._pass_lead)

    async def take_lead(self) -> None:
        """Try to make this voter's member lead etcd.

        Else each write goes by way of whichever member has won the election, however far that is.
        """
        outlook = self._outlook
        with suppress(UnavailableError, PeerError):
            leader = await raft_leader(self._ledger, outlook.roster)
            if leader and leader != outlook.me:
                await outlook.peer(leader).ask(
                    TRANSFER_RAFT_LEADER, EmptyMessage(), outlook.roster.lease_seconds
                )

    async def give_lead(self, successor: Member) -> None:
        """Try to make another voter's member lead, or its claim goes by way of this slow one."""
        with suppress(UnavailableError):
            await pass_lead(self._ledger, successor)

    async def expect_lead(self) -> None:
        """Wait a little for the lead that comes with an offer, since etcd drops a write meanwhile.

        Its giver would learn that it has passed only a round trip and a heartbeat later.
        """
        outlook = self._outlook
        with suppress(TimeoutError):
            async with asyncio.timeout(_LEAD_SECONDS):
                while True:
                    with suppress(UnavailableError):  # while the lead passes, no member has it
                        if await raft_leader(self._ledger, outlook.roster) == outlook.me:
                            return
                    await asyncio.sleep(_LOOK_SECONDS)

    async def run(self) -> None:
        """For ever."""

        def warn(text: str) -> None:
            self._outlook.tell(text, is_warning=True)

        await race(self._member.run(self._seek_admission, warn), self._follow_roster())

    async def _follow_roster(self) -> None:
        outlook = self._outlook
        listed = settled = 1  # the founders' roster
        while True:
            roster = outlook.roster
            if roster.version != listed:
                self._member.shut_out_the_revoked()
                listed = roster.version
            with suppress(UnavailableError):
                if roster.version == settled or await reconcile(self._ledger, roster):
                    settled = roster.version
                    await outlook.changes.until_other(lambda: outlook.roster, roster)
                    continue
            await asyncio.sleep(_RETRY_SECONDS)

    async def _seek_admission(self) -> Peers:
        while True:
            for voter in self._prober.allies():
                with suppress(PeerError):
                    seconds = self._outlook.roster.silence_seconds
                    return (
                        await self._outlook.peer(voter).ask(ADMIT, EmptyMessage(), seconds)
                    ).peers
            await asyncio.sleep(_RETRY_SECONDS)

    async def _admit(self, newcomer: Member, _request: EmptyMessage) -> AdmitResponse:
        try:
            return AdmitResponse(peers=await admit(self._ledger, newcomer, self._outlook.roster))
        except UnavailableError as error:
            raise RefusedError(str(error)) from None

    async def _pass_lead(self, aggregator: Member, _request: EmptyMessage) -> EmptyMessage:
        try:
            await pass_lead(self._ledger, aggregator)
        except UnavailableError as error:
            raise RefusedError(str(error)) from None
        return EmptyMessage()
