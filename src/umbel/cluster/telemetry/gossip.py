"""Acts on what an echo says: a newer roster, term or round, the run's end, or another app."""

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from umbel.cluster.membership.node_folder import NodeFolder
from umbel.cluster.membership.roster import REVOKED, Member, SignedRoster
from umbel.cluster.rpc.peer import PeerError
from umbel.cluster.rpc.peer_pool import PeerPool
from umbel.cluster.rpc.protocol import ROSTER, VIEW, Echo, ViewRequest
from umbel.cluster.rpc.server import RefusedError
from umbel.cluster.state.manifest import completed_run_differs
from umbel.cluster.state.node_state import NodeState
from umbel.cluster.state.records import NodeView
from umbel.cluster.state.reporter import NodeReporter
from umbel.cluster.telemetry.liveness import Liveness
from umbel.errors import InputError

_TABLE_INTERVAL_SECONDS = 30.0


@dataclass(eq=False)
class Gossip:
    """Keeps a node up to date without the key-value store, which only voters can read.

    Only a voter's echo is believed. A roster is taken from any node, because it is signed.
    """

    folder: NodeFolder
    state: NodeState
    reporter: NodeReporter
    peers: PeerPool
    liveness: Liveness

    def __post_init__(self) -> None:
        self._table_copied_at = 0.0

    async def process(self, member: Member, echo: Echo, *, is_new: bool) -> None:
        """Act on an echo. `is_new` says that the node has just come into reach, or changed apps."""
        state, is_voter = self.state, self.folder.me.is_voter
        if echo.roster_version != self.folder.roster.version:
            await self.exchange_rosters(member)
        if not member.is_voter:
            return
        if not self.liveness.runs_same_app(echo):
            await self._handle_other_app(member, echo, is_new=is_new)
            return
        self.liveness.problems.pop(member.name, None)
        state.observe_term(echo.term)
        if echo.ending or not is_voter:  # a voter reads each round from the key-value store
            state.observe_round(echo.round, echo.finished)
        state.observe_ending(echo.ending)
        if not is_voter and time.monotonic() - self._table_copied_at > _TABLE_INTERVAL_SECONDS:
            await self.copy_table([member])

    async def exchange_rosters(self, member: Member) -> None:
        """Send a node this one's roster, and adopt the node's own if that is newer."""
        folder = self.folder
        with suppress(ValueError):
            seconds = folder.roster.lease_seconds
            self._adopt(await self.peers[member].ask(ROSTER, folder.signed_roster, seconds))

    async def serve_roster(self, _sender: Member, theirs: SignedRoster) -> SignedRoster:
        """Answer `exchange_rosters`: keep the newer of the two rosters, and send it back."""
        try:
            self._adopt(theirs)
        except ValueError as error:
            raise RefusedError(f"cannot use the roster: {error}") from None
        return self.folder.signed_roster

    async def copy_table(self, voters: Iterable[Member]) -> None:
        """Copy the telemetry table from a voter, so that a client's folder can show it later."""
        self._table_copied_at = time.monotonic()
        for voter in voters:
            with suppress(PeerError):
                self.state.update(table=(await self._view_of(voter)).table)
                return

    async def _view_of(self, voter: Member, run: str | None = None) -> NodeView:
        seconds = self.folder.roster.lease_seconds
        return await self.peers[voter].ask(VIEW, ViewRequest(run=run), seconds)

    async def _learn_of_missed_ending(self, voter: Member) -> None:
        """Orders may have taken the cluster beyond the end of a run that this node was in."""
        state = self.state
        with suppress(PeerError):
            view = await self._view_of(voter, state.manifest.run)
            if state.view.term or view.manifest.app_digest == state.manifest.app_digest:
                state.observe_ending(view.ending)

    def _adopt(self, signed: SignedRoster) -> None:
        """Keep a roster if it is newer. Raises `ValueError` if its signature is wrong."""
        old = self.folder.roster
        if not self.folder.adopt(signed):
            return
        new = self.folder.roster
        for member in old.members:
            if why := new.why_shut_out(member):
                change = "has been revoked" if why == REVOKED else "has a new key"
                self.reporter.notice(f"{member.name} {change}")
        known = {member.first_serial for member in old.members}
        for member in new.members:
            if member.first_serial not in known:
                self.reporter.notice(f"{member.name} has been added")
        if len(new.names) != len(old.names):
            self.reporter.notice(f"the app's num-partitions is now {len(new.names)}")
        self.state.changes.notify()

    async def _handle_other_app(self, voter: Member, echo: Echo, *, is_new: bool) -> None:
        """Note how a voter's app or version differs, and stop if the cluster has settled on that.

        It has settled if the voter is the leader or has completed the run: both take a majority.
        """
        state, with_rules = self.state, self.folder.me.is_voter
        if state.fault or (state.is_standing and echo.order != state.view.order):
            self.liveness.problems[voter.name] = f"{voter.name} follows order {echo.order}"
            return
        if echo.order and not (state.is_standing or state.view.ending):
            await self._learn_of_missed_ending(voter)
        is_complete = echo.ending and not echo.ending.error and echo.run == state.manifest.run
        is_settled = is_complete or (echo.is_aggregator and not state.view.is_aggregator)
        if not (ours := state.manifest.version).works_with(echo.version):
            mismatch = self.liveness.problems[voter.name] = ours.mismatch(echo.version, voter.name)
            if is_settled and not state.view.ending:
                raise InputError(f"{mismatch}; {ours.advice(echo.version)}")
            if is_new and state.view.ending and state.is_standing:
                self.reporter.warn(f"{mismatch}, so the two cannot train together")
            return
        if state.view.ending or not (is_new or is_settled):
            return
        theirs = (await self._view_of(voter)).manifest
        if is_complete:
            raise completed_run_differs(state.manifest, theirs, with_rules=with_rules)
        differences = state.manifest.differences(theirs, f"on {voter.name}", with_rules=with_rules)
        self.liveness.problems[voter.name] = differences
        if is_settled:
            needs_stay = echo.order and not state.is_standing
            raise InputError(
                f"this node does not run what the cluster does: {differences}; give every node the "
                f"same app and settings{', and --stay to follow orders' if needs_stay else ''}"
            )
