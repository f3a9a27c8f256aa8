"""The aggregator's picture of the cluster: for the ledger's table, and for the round loop."""

import time

from umbel.cluster.app.notes import Scene
from umbel.cluster.dispatcher import Dispatcher
from umbel.cluster.latency import Trend, means_of
from umbel.cluster.outlook import Outlook
from umbel.cluster.prober import MOST_NODES_FOR_ALL_PAIRS, Prober
from umbel.cluster.records import Link, Table

_LOOK_SECONDS = 1.0


class Survey:
    """Gathers what each node has reported with its last probe."""

    def __init__(self, outlook: Outlook, prober: Prober, dispatcher: Dispatcher) -> None:
        self._outlook = outlook
        self._prober = prober
        self._dispatcher = dispatcher
        self._trend = Trend(outlook.me.name, outlook.roster.silence_seconds)
        self._looked_at = 0.0

    def table(self) -> Table:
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
        is_small = len(names) <= MOST_NODES_FOR_ALL_PAIRS
        voters = {voter.name for voter in outlook.roster.voters}
        links = {
            name: {
                to: r.links[to]
                for to in names
                if to in r.links and (is_small or voters & {name, to})
            }
            for name, r in reports.items()
        }
        return Table(
            links=links,
            profiles={name: profiles[name] for name in names if name in profiles},
            online=tuple(member.name for member in self._dispatcher.online()),
        )

    def scene(self, table: Table) -> Scene:
        """What the policies are given."""
        roster, me = self._outlook.roster, self._outlook.me
        if (now := time.monotonic()) - self._looked_at >= _LOOK_SECONDS / 2:
            self._looked_at = now
            self._trend.add(now, means_of(table.links, [member.name for member in roster.members]))
        names, profiles = roster.names, table.profiles
        return Scene(
            names=names,
            members=frozenset(member.partition for member in roster.members),
            online=frozenset(map(names.index, table.online)),
            successors=frozenset(voter.partition for voter in self._prober.allies()),
            mean_seconds=list(map(self._trend.steady_mean, names)),
            links=[Link() if n == me.name else table.links.get(n, {}).get(me.name) for n in names],
            train_seconds=[profiles[n].train_seconds if n in profiles else None for n in names],
        )
