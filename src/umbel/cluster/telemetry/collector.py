"""The aggregator's picture of the cluster: for the ledger's table, and for the round loop."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from umbel.cluster.app.ipc import ClusterSnapshot, RoundTiming
from umbel.cluster.calls.dispatcher import CallDispatcher
from umbel.cluster.kv.run_store import LeaderClaim
from umbel.cluster.state.node_state import NodeState
from umbel.cluster.state.records import LINK_DOWN, MeasuredLink, TelemetryTable
from umbel.cluster.telemetry.latency import LatencyTrend, mean_rtts
from umbel.cluster.telemetry.overheads import OverheadEstimator
from umbel.cluster.telemetry.prober import MAX_NODES_FOR_ALL_PAIRS, Prober

_LOOK_SECONDS = 1.0
_TABLE_SECONDS = 5.0


class TelemetryCollector:
    """Gathers what each node has reported with its last probe."""

    def __init__(self, outlook: NodeState, prober: Prober, dispatcher: CallDispatcher) -> None:
        self._outlook = outlook
        self._prober = prober
        self._dispatcher = dispatcher
        self._trend = LatencyTrend(outlook.me.name, outlook.roster.silence_seconds)
        self._looked_at = 0.0
        self._overheads = OverheadEstimator(outlook.me.name)

    def table(self) -> TelemetryTable:
        """A silent node has no row, but keeps its profile."""
        outlook, prober = self._outlook, self._prober
        names = [member.name for member in outlook.roster.members]
        probes = {name: prober.last_probe_from(name) for name in names}
        reports = {name: probe.report for name, probe in probes.items() if probe and probe.report}
        reports[outlook.me.name] = prober.report()
        profiles = dict(outlook.view.table.profiles)
        for name, report in reports.items():
            if report.profile.calls or not (name in profiles and profiles[name].calls):
                profiles[name] = report.profile
        # No row may be larger than the protocol gives it reason to be.
        is_small = len(names) <= MAX_NODES_FOR_ALL_PAIRS
        voters = {voter.name for voter in outlook.roster.voters}
        links = {
            name: {
                to: r.links[to]
                for to in names
                if to in r.links and (is_small or voters & {name, to})
            }
            for name, r in reports.items()
        }
        return TelemetryTable(
            links=links,
            profiles={name: profiles[name] for name in names if name in profiles},
            online=tuple(member.name for member in self._dispatcher.online()),
            overheads=self._overheads.figures,
        )

    def take_times(self, timed: RoundTiming) -> None:
        """Take in where a round's time went."""
        self._overheads.add(timed, self._outlook.roster.names, self.table())

    async def keep_table(self, publish: Callable[[TelemetryTable], Awaitable[None]]) -> None:
        """For ever, when its outline changes and else only now and then, to spare an SD card."""
        written, written_at = None, time.monotonic()
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            table = self.table()
            rows = table.links.items()
            cuts = {(a, b, link.loss == 1) for a, row in rows for b, link in row.items()}
            if (table.online, cuts) != written or time.monotonic() - written_at > _TABLE_SECONDS:
                written, written_at = (table.online, cuts), time.monotonic()
                await publish(table)

    def expected(self, claim: LeaderClaim, *, is_first: bool) -> set[str]:
        """The clients that a term waits for: all in a new run, and else those that seem alive."""
        page, names, me = claim.page, self._outlook.roster.names, self._outlook.me.name
        online = page.table.online if page.table else ()
        alive = {name for name in names if name in online or self._prober.last_probe_from(name)}
        lost = page.term.node if page.term and not claim.is_offered else None
        others = (set(names) if is_first else alive) - {me, lost}
        return others | {me} if self._outlook.settings.aggregator_trains else others

    def absent(self, expected: set[str], *, with_links: bool) -> list[str]:
        """Those that are not online, or `with_links`, have no latency yet to be chosen by."""
        table, me = self.table(), self._outlook.me.name
        ready = set(table.online)
        if with_links:
            ready -= {
                n for n in ready - {me} if table.links.get(n, {}).get(me, LINK_DOWN).loss == 1
            }
        return [m.name for m in self._outlook.roster.members if m.name in expected - ready]

    def scene(self, table: TelemetryTable) -> ClusterSnapshot:
        """What the policies are given."""
        roster, me = self._outlook.roster, self._outlook.me
        if (now := time.monotonic()) - self._looked_at >= _LOOK_SECONDS / 2:
            self._looked_at = now
            self._trend.add(now, mean_rtts(table.links, [member.name for member in roster.members]))
        names, profiles = roster.names, table.profiles
        return ClusterSnapshot(
            names=names,
            members=frozenset(member.partition for member in roster.members),
            online=frozenset(map(names.index, table.online)),
            successors=frozenset(voter.partition for voter in self._prober.allies()),
            mean_seconds=list(map(self._trend.steady_mean, names)),
            links=[
                MeasuredLink() if n == me.name else table.links.get(n, {}).get(me.name)
                for n in names
            ],
            train_seconds=[profiles[n].train_seconds if n in profiles else None for n in names],
        )
