"""Probes the other nodes all the time (the paper's Section II-B), and answers their probes.

A probe is an echo over the nodes' own connection. ICMP needs rights, and is often filtered.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

from umbel.cluster.membership.roster import Member
from umbel.cluster.rpc.peer import PeerError
from umbel.cluster.rpc.protocol import PROBE, Echo, Probe, TelemetryReport
from umbel.cluster.rpc.server import NOT_LISTED, REVOKED
from umbel.cluster.state.node_state import NodeState
from umbel.cluster.state.records import LINK_DOWN, MeasuredLink, NodeProfile, Term
from umbel.cluster.tasks import race
from umbel.cluster.telemetry.gossip import Gossip
from umbel.cluster.telemetry.latency import LinkEstimator
from umbel.errors import RunError

_INTERVAL_SECONDS = 1.0
_FIRST_INTERVAL_SECONDS = 0.1  # until there is a figure
_RETRY_SECONDS = 0.5
MAX_NODES_FOR_ALL_PAIRS = 8


class _Visit(NamedTuple):
    at: float
    probe: Probe


class Prober:
    """Knows who is in reach, and how near."""

    def __init__(self, outlook: NodeState) -> None:
        self.echoes: dict[str, Echo] = {}
        """The last of each node that is in reach."""
        self.news = Gossip(outlook)
        self._outlook = outlook
        self._gauges: dict[str, LinkEstimator] = defaultdict(LinkEstimator)
        self._visits: dict[str, _Visit] = {}

    async def run(self) -> None:
        """Probe for ever."""
        outlook = self._outlook
        while True:
            roster = outlook.roster
            if outlook.folder.is_revoked:
                raise RunError(REVOKED)
            for name in self.echoes.keys() - {member.name for member in roster.members}:
                del self.echoes[name]
            await outlook.hang_up(roster.revoked)
            is_amended = outlook.changes.until_other(lambda: outlook.roster, roster)
            await race(is_amended, *map(self._keep_probing, self._targets()))

    async def probe_voters(self) -> None:
        """Send each voter one probe now."""
        voters = [member for member in self._targets() if member.is_voter]
        await asyncio.gather(*map(self.probe, voters))

    def allies(self) -> list[Member]:
        """The other voters that are in reach, and that run what this node does."""
        echoes, voters = self.echoes, self._outlook.roster.voters
        return [v for v in voters if v.name in echoes and self.news.agrees(echoes[v.name])]

    async def ask_until_in_vain(self, fetch: Callable[[], Awaitable[bool]]) -> bool:
        """Try a fetch until it works, or has kept failing although all voters are in reach."""
        outlook, hopeful_at = self._outlook, time.monotonic()
        while not await fetch():
            if set(outlook.roster.voters) - {outlook.me, *self.allies()}:
                hopeful_at = time.monotonic()
            elif time.monotonic() - hopeful_at > outlook.roster.silence_seconds:
                return False
            await asyncio.sleep(_RETRY_SECONDS)
        return True

    def who_misses(self, term: Term) -> list[Member]:
        """The voters that have not heard from a term's node for a lease, if this node is one."""
        if self._outlook.view.term != term or not self._misses_aggregator():
            return []
        echoes = ((voter, self.echoes[voter.name]) for voter in self.allies())
        return [self._outlook.me, *(v for v, e in echoes if e.term == term and e.misses_aggregator)]

    def last_probe_from(self, name: str) -> Probe | None:
        """None if that node has been silent."""
        visit = self._visits.get(name)
        if visit and time.monotonic() - visit.at < self._outlook.roster.silence_seconds:
            return visit.probe
        return None

    def heard_from(self, name: str) -> None:
        """A node has shown that it is alive, as by a transfer that may hold up its probes."""
        if visit := self._visits.get(name):
            self._visits[name] = visit._replace(at=time.monotonic())

    def take_profile(self, name: str, profile: NodeProfile) -> None:
        """A reply has brought a newer profile than the node's last probe."""
        if (visit := self._visits.get(name)) and (report := visit.probe.report):
            newer = {"report": report.model_copy(update={"profile": profile})}
            self._visits[name] = visit._replace(probe=visit.probe.model_copy(update=newer))

    def report(self) -> TelemetryReport:
        """This node's row of the table, and its profile."""
        outlook = self._outlook
        links: dict[str, MeasuredLink | None] = {}
        for member in outlook.roster.members if outlook.me.is_voter else ():
            probe = self.last_probe_from(member.name)
            links[member.name] = probe.link if probe else LINK_DOWN
        links |= {member.name: self._gauges[member.name].link for member in self._targets()}
        row = {name: link for name, link in links.items() if link and name != outlook.me.name}
        return TelemetryReport(links=row, profile=outlook.profile)

    async def answer(self, sender: Member, probe: Probe) -> Echo:
        """Answer a probe at once."""
        outlook, now = self._outlook, time.monotonic()
        before = self.last_probe_from(sender.name)
        self._visits[sender.name] = _Visit(now, probe)
        if probe.ended_epoch and probe.app_digest == outlook.manifest.app_digest:
            outlook.hear_informed(sender.name, probe.ended_epoch)
        if not before or _is_up(before.link) != _is_up(probe.link):
            outlook.changes.notify()
        view, manifest = outlook.view, outlook.manifest
        return Echo(
            run=manifest.run,
            app_digest=manifest.app_digest,
            digest=manifest.digest,
            roster_version=outlook.roster.version,
            is_aggregator=view.is_aggregator,
            is_busy=outlook.transfers.was_busy_since(now - _FIRST_INTERVAL_SECONDS),
            term=view.term,
            misses_aggregator=self._misses_aggregator(),
            ending=view.ending,
            round=view.round,
            finished=view.finished if probe.round < view.round else None,
            waiting=view.waiting,
        )

    def _misses_aggregator(self) -> bool:
        outlook, term = self._outlook, self._outlook.view.term
        if not term or not (holder := outlook.roster.named(term.node)) or holder == outlook.me:
            return False
        visit = self._visits.get(holder.name)
        heard_at = max(outlook.peer(holder).heard_at, visit.at if visit else 0)
        return time.monotonic() - heard_at > outlook.roster.lease_seconds

    def _targets(self) -> list[Member]:
        roster, me = self._outlook.roster, self._outlook.me
        is_small = len(roster.members) <= MAX_NODES_FOR_ALL_PAIRS
        return [m for m in roster.members if m.address and m != me and (m.is_voter or is_small)]

    async def _keep_probing(self, member: Member) -> None:
        while True:
            began = time.monotonic()
            await self.probe(member)
            link = self._gauges[member.name].link
            is_new = member.name in self.echoes and not link
            is_urgent = link == LINK_DOWN or self._misses_aggregator()
            seconds = _RETRY_SECONDS if is_urgent else _INTERVAL_SECONDS
            seconds = _FIRST_INTERVAL_SECONDS if is_new else seconds
            await asyncio.sleep(began + seconds - time.monotonic())

    async def probe(self, member: Member) -> None:
        """Send one probe, and take in its news."""
        if member == self._outlook.me:
            return
        outlook, name = self._outlook, member.name
        peer, gauge, view = outlook.peer(member), self._gauges[name], outlook.view
        probe = Probe(
            app_digest=outlook.manifest.app_digest,
            round=view.round,
            ended_epoch=view.ending.epoch
            if view.ending and outlook.me.name in view.informed
            else None,
            link=gauge.link,
            report=self.report() if member.is_voter else None,
        )
        before, began = self.echoes.get(name), time.monotonic()
        try:
            # The first probe also connects, which takes several round trips.
            echo = await peer.ask(PROBE, probe, outlook.roster.lease_seconds * (1 if before else 2))
        except PeerError as error:
            await self._missed(member, error, outlook.transfers.was_busy_since(began))
            return
        is_clean = before and not (echo.is_busy or outlook.transfers.was_busy_since(began))
        gauge.answered(time.monotonic() - began if is_clean else None)
        self.echoes[name] = echo
        if echo != before:
            outlook.changes.notify()
        with suppress(PeerError):
            await self.news.take(member, echo, is_new=not before or before.digest != echo.digest)

    async def _missed(self, member: Member, error: PeerError, was_busy: bool) -> None:
        outlook, name = self._outlook, member.name
        peer = outlook.peer(member)
        if str(error) == REVOKED and member.is_voter:
            raise RunError(REVOKED)
        if str(error) == NOT_LISTED:
            with suppress(PeerError):
                await self.news.send_roster(member)
        is_silent = time.monotonic() - peer.heard_at > outlook.roster.silence_seconds
        if error.code == "DEADLINE_EXCEEDED" and not is_silent:
            if not (was_busy or ((echo := self.echoes.get(name)) and echo.is_busy)):
                self._gauges[name].lost()
            return
        self._gauges[name].cut()
        self.news.problems[name] = f"{name} at {member.address}: {error}"
        if self.echoes.pop(name, None):
            outlook.changes.notify()
        if is_silent and time.monotonic() - peer.dialled_at > outlook.roster.silence_seconds:
            await peer.hang_up()


def _is_up(link: MeasuredLink | None) -> bool:
    return bool(link and link.loss < 1)
