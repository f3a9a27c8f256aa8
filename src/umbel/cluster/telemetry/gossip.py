"""What a node makes of an echo: a newer roster, term, round or ending, or another app."""

import time
from collections.abc import Iterable
from contextlib import suppress

from umbel.cluster.membership.roster import Member, SignedRoster
from umbel.cluster.rpc.peer import PeerError
from umbel.cluster.rpc.protocol import ROSTER, VIEW, Echo, EmptyMessage
from umbel.cluster.rpc.server import RefusedError
from umbel.cluster.state.node_state import NodeState
from umbel.errors import InputError

_TABLE_SECONDS = 30.0


class Gossip:
    """Only a voter's word counts, but for a roster, which carries its own proof."""

    def __init__(self, outlook: NodeState) -> None:
        self.problems: dict[str, str] = {}
        """What is wrong with each node that is out of reach, or that runs something else."""
        self._outlook = outlook
        self._table_at = 0.0

    def agrees(self, echo: Echo) -> bool:
        """Whether a node runs what this one does."""
        outlook, manifest = self._outlook, self._outlook.manifest
        if outlook.me.is_voter:
            return echo.digest == manifest.digest
        return echo.app_digest == manifest.app_digest

    async def take(self, member: Member, echo: Echo, *, is_new: bool) -> None:
        """Act on an echo. It `is_new` if it is the first from a process of that node's."""
        outlook = self._outlook
        if echo.roster_version != outlook.roster.version:
            await self.send_roster(member)
        if not member.is_voter:
            return
        if not self.agrees(echo):
            await self._disagree(member, echo, is_new=is_new)
            return
        self.problems.pop(member.name, None)
        outlook.hear_term(echo.term)
        if echo.ending or not outlook.me.is_voter:  # a voter has each round from the ledger
            outlook.hear_round(echo.round, echo.finished)
        outlook.hear_ending(echo.ending)
        if not outlook.me.is_voter and time.monotonic() - self._table_at > _TABLE_SECONDS:
            await self.copy_table([member])

    async def swap_rosters(self, _sender: Member, theirs: SignedRoster) -> SignedRoster:
        """Keep the newer of two rosters, and answer with it."""
        try:
            self._outlook.adopt(theirs)
        except ValueError as error:
            raise RefusedError(f"cannot use the roster: {error}") from None
        return self._outlook.folder.signed_roster

    async def send_roster(self, member: Member) -> None:
        """Swap rosters with a node."""
        outlook = self._outlook
        with suppress(ValueError):
            signed = outlook.folder.signed_roster
            outlook.adopt(
                await outlook.peer(member).ask(ROSTER, signed, self._outlook.roster.lease_seconds)
            )

    async def copy_table(self, voters: Iterable[Member]) -> None:
        """For a node without the ledger, so that its folder can show the table later."""
        self._table_at = time.monotonic()
        for voter in voters:
            with suppress(PeerError):
                view = await self._outlook.peer(voter).ask(
                    VIEW, EmptyMessage(), self._outlook.roster.lease_seconds
                )
                self._outlook.update(table=view.table)
                return

    async def _disagree(self, voter: Member, echo: Echo, *, is_new: bool) -> None:
        """A node gives up only if a majority of the voters has settled on something else."""
        outlook = self._outlook
        is_complete = echo.ending and not echo.ending.error and echo.run == outlook.manifest.run
        if outlook.view.ending or not (is_new or echo.is_aggregator or is_complete):
            return
        theirs = (
            await outlook.peer(voter).ask(VIEW, EmptyMessage(), self._outlook.roster.lease_seconds)
        ).manifest
        if is_complete:
            raise outlook.ended_otherwise(theirs)
        changes = outlook.manifest.differences(
            theirs, f"on {voter.name}", with_rules=outlook.me.is_voter
        )
        self.problems[voter.name] = changes
        if echo.is_aggregator and not outlook.view.is_aggregator:
            raise InputError(
                f"this node does not run what the cluster does: {changes}; give every node the "
                "same app and settings"
            )
