"""A voter's picture of the whole cluster, put together from each node's last probe."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from umbel.cluster.app.ipc import ClusterSnapshot, RoundTiming
from umbel.cluster.membership.node_folder import NodeFolder
from umbel.cluster.membership.roster import Member
from umbel.cluster.state.node_state import NodeState
from umbel.cluster.state.records import LINK_DOWN, MeasuredLink, TelemetrySummary, TelemetryTable
from umbel.cluster.telemetry.latency import LatencyTrend, has_shifted, mean_rtts
from umbel.cluster.telemetry.liveness import Liveness
from umbel.cluster.telemetry.overheads import OverheadEstimator
from umbel.cluster.telemetry.prober import MAX_NODES_FOR_ALL_PAIRS, Prober
from umbel.cluster.telemetry.rates import LinkRates
from umbel.cluster.versions import own_version

_POLL_SECONDS = 1.0
_STORE_SECONDS = 5.0
_PUBLISH_SECONDS = 60.0


@dataclass(eq=False)
class TelemetryCollector:
    """Builds the table that a voter shows, and for a leader the input of the selection policies.

    Every node reports to every voter, so the table itself need not be replicated. That matters,
    because etcd keeps its last 5,000 writes in memory.
    """

    folder: NodeFolder
    state: NodeState
    liveness: Liveness
    prober: Prober
    online: Callable[[], list[Member]]
    """Gives the clients that are listening for calls."""

    def __post_init__(self) -> None:
        self._trend = LatencyTrend(self.folder.me.name, self.folder.roster.silence_seconds)
        self._trend_updated_at = self._stored_at = 0.0
        self._overheads = OverheadEstimator(self.folder.me.name)

    def table(self) -> TelemetryTable:
        """The table as it is now. A silent node has no row of links, but keeps the rest."""
        roster = self.folder.roster
        names = [member.name for member in roster.members]
        probes = {name: self.liveness.recent_probe(name) for name in names}
        reports = {name: probe.report for name, probe in probes.items() if probe and probe.report}
        reports[self.folder.me.name] = self.prober.report()
        profiles = dict(self.state.view.table.profiles)
        for name, report in reports.items():
            # The blank profile of a node that has restarted does not replace a measured one.
            if report.profile.calls or not (name in profiles and profiles[name].calls):
                profiles[name] = report.profile
        versions = self.state.view.table.versions | {self.folder.me.name: own_version()}
        versions |= {name: probe.version for name, probe in probes.items() if probe}
        # Keep only the links that a node is meant to probe, so that none can inflate the table.
        is_small = len(names) <= MAX_NODES_FOR_ALL_PAIRS
        voters = {voter.name for voter in roster.voters}
        links = {
            name: {
                to: link
                for to, link in report.links.items()
                if to in probes and (is_small or voters & {name, to})
            }
            for name, report in reports.items()
        }
        return TelemetryTable(
            links=links,
            profiles={name: profiles[name] for name in names if name in profiles},
            online=tuple(member.name for member in self.online()),
            overheads=self._overheads.figures,
            versions={name: versions[name] for name in names if name in versions},
        )

    def record_round_times(self, timing: RoundTiming) -> None:
        """Update the overheads with the times that the leader has measured in a round."""
        self._overheads.add(timing, self.folder.roster.names, self.table())

    def record_rates(self, rates: LinkRates) -> None:
        """Update the links' data rates."""
        self._overheads.set_rates(rates)

    async def keep_publishing(self, publish: Callable[[TelemetrySummary], Awaitable[None]]) -> None:
        """As the leader, keep the table in this node's view and publish summaries, until cancelled.

        A summary goes out promptly if it has news. A mere drift of its figures can wait.
        """
        published, published_at = None, 0.0
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            self._store(table := self.table())
            summary, now = self._summary_of(table), time.monotonic()
            is_due = now - published_at > _PUBLISH_SECONDS and summary != published
            if not published or is_due or _has_news(published, summary):
                published, published_at = summary, now
                await publish(summary)

    async def keep_following(self, read_summary: Callable[[], TelemetrySummary]) -> None:
        """Keep the table in this node's view while another voter leads, until cancelled.

        Without a leader the table stays as it is, so a cluster that was stopped can be exported.
        """
        liveness = self.liveness
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            is_led = any(liveness.echoes[v.name].is_aggregator for v in liveness.live_voters())
            if is_led and not self.state.view.is_aggregator:
                summary = read_summary()
                leaders_part = {"online": summary.online, "overheads": summary.overheads}
                self._store(self.table().model_copy(update=leaders_part))

    def not_ready(self, expected: set[str], *, needs_latency: bool) -> list[str]:
        """Those of `expected` that are offline or, if `needs_latency`, not yet measured."""
        table, me = self.table(), self.folder.me.name
        ready = set(table.online)
        if needs_latency:
            links = {name: table.links.get(name, {}).get(me, LINK_DOWN) for name in ready - {me}}
            ready -= {name for name, link in links.items() if link.loss == 1}
        return [m.name for m in self.folder.roster.members if m.name in expected - ready]

    def snapshot(self) -> ClusterSnapshot:
        """The cluster as it is now, for the policies that select clients and place the leader."""
        roster, me, table = self.folder.roster, self.folder.me, self.table()
        if (now := time.monotonic()) - self._trend_updated_at >= _POLL_SECONDS / 2:
            self._trend_updated_at = now
            self._trend.add(now, mean_rtts(table.links, [member.name for member in roster.members]))
        names, profiles = roster.names, table.profiles
        return ClusterSnapshot(
            names=names,
            members=frozenset(member.partition for member in roster.members),
            online=frozenset(map(names.index, table.online)),
            successors=frozenset(voter.partition for voter in self.liveness.live_voters()),
            mean_seconds=list(map(self._trend.steady_mean, names)),
            links=[
                MeasuredLink() if name == me.name else table.links.get(name, {}).get(me.name)
                for name in names
            ],
            train_seconds=[profiles[n].train_seconds if n in profiles else None for n in names],
        )

    def _store(self, table: TelemetryTable) -> None:
        """Put a table into the node's view, unless the run has ended, which fixes the table.

        That happens promptly when a node or a link comes or goes, and otherwise only every few
        seconds, to spare the voters' SD cards.
        """
        view, now = self.state.view, time.monotonic()
        is_due = now - self._stored_at > _STORE_SECONDS
        if not view.ending and (is_due or _topology(table) != _topology(view.table)):
            self._stored_at = now
            self.state.update(table=table)

    def _summary_of(self, table: TelemetryTable) -> TelemetrySummary:
        roster = self.folder.roster
        means = mean_rtts(table.links, roster.names)
        voters = (voter.name for voter in roster.voters if math.isfinite(means[voter.name]))
        return TelemetrySummary(
            mean_seconds={name: round(means[name], 6) for name in voters},
            online=table.online,
            overheads=table.overheads,
        )


def _has_news(old: TelemetrySummary, new: TelemetrySummary) -> bool:
    """Whether a node has come or gone, a voter has shifted, or there are overheads at last."""
    return (
        old.online != new.online
        or has_shifted(old.mean_seconds, new.mean_seconds)
        or bool(new.overheads.call_seconds.keys() - old.overheads.call_seconds.keys())
    )


def _topology(table: TelemetryTable) -> object:
    """Which nodes are online with which versions, and which links are up or down."""
    links = {(a, b, link.loss == 1) for a, row in table.links.items() for b, link in row.items()}
    return table.online, table.versions, links
