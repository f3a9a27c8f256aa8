"""Probes the other nodes all the time, and answers their probes (Dautov and Husom, Section II-B).

A probe is a small RPC over the nodes' own connection, because ICMP needs privileges and is often
filtered. It measures a round trip, serves as a heartbeat, and its echo carries the gossip.
"""

import asyncio
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

from umbel.cluster.membership.node_folder import NodeFolder
from umbel.cluster.membership.roster import RENEWED, REVOKED, Member
from umbel.cluster.rpc.peer import PeerError
from umbel.cluster.rpc.peer_pool import PeerPool
from umbel.cluster.rpc.protocol import PROBE, Echo, Probe, TelemetryReport
from umbel.cluster.rpc.server import NOT_LISTED, RefusedError
from umbel.cluster.rpc.transfers import Transfers
from umbel.cluster.state.node_state import NodeState
from umbel.cluster.state.records import LINK_DOWN, MeasuredLink, Term
from umbel.cluster.tasks import race
from umbel.cluster.telemetry.gossip import Gossip
from umbel.cluster.telemetry.latency import LinkEstimator
from umbel.cluster.telemetry.leader_watch import LeaderWatch
from umbel.cluster.telemetry.liveness import Liveness
from umbel.cluster.telemetry.profiles import OwnProfile
from umbel.errors import RunError

_INTERVAL_SECONDS = 1.0
_FIRST_INTERVAL_SECONDS = 0.1  # until a link has enough samples for an estimate
_RETRY_SECONDS = 0.5
_MAX_FAULT_CHARACTERS = 300
MAX_NODES_FOR_ALL_PAIRS = 8
"""In a larger cluster, only the voters are probed."""


@dataclass(eq=False)
class Prober:
    """Measures this node's links, and records in `liveness` who answers."""

    folder: NodeFolder
    state: NodeState
    peers: PeerPool
    transfers: Transfers
    liveness: Liveness
    gossip: Gossip
    own_profile: OwnProfile

    def __post_init__(self) -> None:
        self._estimators: dict[str, LinkEstimator] = defaultdict(LinkEstimator)
        self.leader_watch = LeaderWatch(
            self.folder, self.state, self.peers, self.liveness, self.probe
        )

    async def run(self) -> None:
        """Probe until cancelled, starting afresh whenever the roster changes."""
        folder, echoes = self.folder, self.liveness.echoes
        while True:
            roster = folder.roster
            if why := folder.why_shut_out:
                raise RunError(why)
            for name in echoes.keys() - {member.name for member in roster.members}:
                del echoes[name]
            await self.peers.hang_up(roster.shut_out)
            roster_changed = self.state.changes.until_replaced(lambda: folder.roster, roster)
            probing = map(self._keep_probing, self._targets())
            await race(roster_changed, self.leader_watch.run(), *probing)

    async def probe_voters(self) -> None:
        """Send each other voter one probe now."""
        voters = [member for member in self._targets() if member.is_voter]
        await asyncio.gather(*map(self.probe, voters))

    async def probe(self, member: Member) -> None:
        """Send a node one probe, time its echo, and act on the gossip in it."""
        me, view = self.folder.me, self.state.view
        if member == me:
            return
        estimator = self._estimators[member.name]
        probe = Probe(
            app_digest=self.state.manifest.app_digest,
            round=view.round,
            ended_epoch=view.ending.epoch if view.ending and me.name in view.informed else None,
            link=estimator.link,
            report=self.report() if member.is_voter else None,
            is_private=self.state.is_private,
            version=self.state.manifest.version,
        )
        previous, began = self.liveness.echoes.get(member.name), time.monotonic()
        # The first probe also connects, which takes several round trips.
        timeout = self.folder.roster.lease_seconds * (1 if previous else 2)
        try:
            echo = await self.peers[member].ask(PROBE, probe, timeout)
        except PeerError as error:
            await self._handle_failure(member, error, self.transfers.was_busy_since(began))
            return
        is_fair_sample = previous and not (echo.is_busy or self.transfers.was_busy_since(began))
        estimator.answered(time.monotonic() - began if is_fair_sample else None)
        self.liveness.echoes[member.name] = echo
        if echo != previous:
            self.state.changes.notify()
        with suppress(PeerError):
            is_new = not previous or previous.digest != echo.digest
            await self.gossip.process(member, echo, is_new=is_new)

    async def serve_probe(self, sender: Member, probe: Probe) -> Echo:
        """Answer a probe. This never waits, since the sender is timing it."""
        state, manifest, now = self.state, self.state.manifest, time.monotonic()
        if state.fault:  # so that no node counts on this one
            raise RefusedError(f"it cannot take part: {state.fault[:_MAX_FAULT_CHARACTERS]}")
        previous = self.liveness.recent_probe(sender.name)
        if probe.app_digest != manifest.app_digest:  # its profile is that of another run
            probe = probe.model_copy(update={"report": None})
        elif probe.is_private:
            state.observe_privacy()
        self.liveness.record_probe(sender.name, probe)
        if probe.ended_epoch and probe.app_digest == manifest.app_digest:
            state.observe_informed(sender.name, probe.ended_epoch)
        if not previous or _is_up(previous.link) != _is_up(probe.link):
            state.changes.notify()
        view = state.view
        return Echo(
            run=manifest.run,
            app_digest=manifest.app_digest,
            digest=manifest.digest,
            roster_version=self.folder.roster.version,
            is_aggregator=view.is_aggregator,
            is_busy=self.transfers.was_busy_since(now - _FIRST_INTERVAL_SECONDS),
            term=view.term,
            misses_aggregator=self.leader_watch.misses_leader(),
            ending=view.ending,
            round=view.round,
            finished=view.finished if probe.round < view.round else None,
            waiting=view.waiting,
            order=view.order,
            version=manifest.version,
        )

    def report(self) -> TelemetryReport:
        """This node's row of the latency table, and its profile."""
        me = self.folder.me
        links: dict[str, MeasuredLink | None] = {}
        # For a node that it does not probe itself, a voter uses what that node has measured.
        for member in self.folder.roster.members if me.is_voter else ():
            probe = self.liveness.recent_probe(member.name)
            links[member.name] = probe.link if probe else LINK_DOWN
        links |= {member.name: self._estimators[member.name].link for member in self._targets()}
        row = {name: link for name, link in links.items() if link and name != me.name}
        return TelemetryReport(links=row, profile=self.own_profile.current)

    def voters_missing_leader(self, term: Term) -> list[Member]:
        """The voters that take a term's leader for lost.

        The list is empty unless this node is one of them.
        """
        if self.state.view.term != term or not self.leader_watch.misses_leader():
            return []
        echoes = ((v, self.liveness.echoes[v.name]) for v in self.liveness.live_voters())
        return [self.folder.me, *(v for v, e in echoes if e.term == term and e.misses_aggregator)]

    def _targets(self) -> list[Member]:
        roster, me = self.folder.roster, self.folder.me
        is_small = len(roster.members) <= MAX_NODES_FOR_ALL_PAIRS
        return [m for m in roster.members if m.address and m != me and (m.is_voter or is_small)]

    async def _keep_probing(self, member: Member) -> None:
        while True:
            began = time.monotonic()
            await self.probe(member)
            await asyncio.sleep(began + self._interval_seconds(member) - time.monotonic())

    def _interval_seconds(self, member: Member) -> float:
        link = self._estimators[member.name].link
        if member.name in self.liveness.echoes and not link:
            return _FIRST_INTERVAL_SECONDS
        is_urgent = link == LINK_DOWN or self.leader_watch.misses_leader()
        return _RETRY_SECONDS if is_urgent else _INTERVAL_SECONDS

    async def _handle_failure(self, member: Member, error: PeerError, was_busy: bool) -> None:
        """Count an unanswered probe as a lost packet, or mark the whole link as down."""
        name, peer, echoes = member.name, self.peers[member], self.liveness.echoes
        silence_seconds = self.folder.roster.silence_seconds
        if str(error) in (REVOKED, RENEWED) and member.is_voter:
            raise RunError(str(error))
        if str(error) == NOT_LISTED:
            with suppress(PeerError):
                await self.gossip.exchange_rosters(member)
        is_silent = time.monotonic() - peer.heard_at > silence_seconds
        if error.code == "DEADLINE_EXCEEDED" and not is_silent:
            if not (was_busy or ((echo := echoes.get(name)) and echo.is_busy)):
                self._estimators[name].lost()
            return
        self._estimators[name].cut()
        self.liveness.problems[name] = f"{name} at {member.address}: {error}"
        if echoes.pop(name, None):
            self.state.changes.notify()
        if is_silent and time.monotonic() - peer.dialled_at > silence_seconds:
            await peer.hang_up()


def _is_up(link: MeasuredLink | None) -> bool:
    return bool(link and link.loss < 1)
