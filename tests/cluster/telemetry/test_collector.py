"""What a leader writes of its telemetry, and what the other voters keep, on a clock of our own."""

import asyncio
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

import umbel
from umbel.cluster.membership.node_folder import NodeFolder
from umbel.cluster.rpc.protocol import TelemetryReport
from umbel.cluster.state.records import (
    MeasuredLink,
    NodeProfile,
    Overheads,
    TelemetrySummary,
    TelemetryTable,
)
from umbel.cluster.telemetry import collector
from umbel.cluster.versions import NodeVersion


class Voter:
    """Stands in for all that a collector asks. `rtt_of(name, now)` is None for a silent node."""

    def __init__(self, monkeypatch, rtt_of, seconds):
        nodes = {f"n{n}": f"10.0.0.{n + 1}:7100" if n < 3 else None for n in range(12)}
        umbel.init_cluster("c", nodes)
        self.folder, self.rtt_of = NodeFolder(Path("c/n0")), rtt_of
        self.now, self.end = 0, seconds
        self.view = SimpleNamespace(table=TelemetryTable(), ending=None, is_aggregator=False)
        self.echoes = {"n1": SimpleNamespace(is_aggregator=True)}
        self.collector = collector.TelemetryCollector(self.folder, self, self, self, self.online)
        monkeypatch.setattr(collector, "time", self)
        monkeypatch.setattr(collector, "asyncio", self)

    def run(self, job):
        with suppress(TimeoutError):
            asyncio.run(job)

    def monotonic(self):
        return self.now

    async def sleep(self, seconds):
        self.now += seconds
        if self.now > self.end:
            raise TimeoutError

    def update(self, table):
        self.view.table = table

    def online(self):
        return [m for m in self.folder.roster.members if self.rtt_of(m.name, self.now)]

    def live_voters(self):
        return [voter for voter in self.online() if voter.name in self.echoes]

    def report(self, name="n0"):
        link = MeasuredLink(rtt_seconds=self.rtt_of(name, self.now))
        row = {other: link for other in self.folder.roster.names if other != name}
        return TelemetryReport(links=row, profile=NodeProfile(calls=1))

    def recent_probe(self, name):
        if self.rtt_of(name, self.now):
            return SimpleNamespace(report=self.report(name), version=NodeVersion())
        return None


def test_leader_publishes_news_at_once_and_jitter_once_a_minute(monkeypatch):
    def rtt_of(name, now):
        if name == "n7" and now >= 100:
            return None
        return (0.3 if name == "n1" and now >= 20 else 0.05) + now % 7 / 10_000

    async def publish(summary):
        published[voter.now] = summary

    voter, published = Voter(monkeypatch, rtt_of, 120), {}
    voter.run(voter.collector.keep_publishing(publish))
    assert list(published) == [1, 20, 81, 100]
    assert published[20].mean_seconds == pytest.approx({"n0": 0.05, "n1": 0.3, "n2": 0.05}, 0.02)
    assert set(published[81].online) - set(published[100].online) == {"n7"}
    assert len(voter.view.table.links) == 11


def test_follower_builds_its_own_table_and_keeps_it_once_the_leader_is_gone(monkeypatch):
    voter = Voter(monkeypatch, lambda name, now: 0.05 if now < 10 or name == "n0" else None, 30)
    summary = TelemetrySummary(online=("n1",), overheads=Overheads(server_seconds=2))
    voter.run(voter.collector.keep_following(lambda: summary))
    table = voter.view.table
    assert (len(table.links), len(table.profiles)) == (12, 12)
    assert (table.online, table.overheads) == (summary.online, summary.overheads)
