"""The memory of real etcd members under the writes of an aggregator with many nodes.

A hundred real nodes are too heavy for one small machine. So the aggregator's own collector,
committer and run store write to three real members, and the nodes' reports and the checkpoints'
hashes are made up. The collector's clock runs as fast as etcd takes the writes.
"""

import asyncio
import itertools
import random
import time
from collections.abc import Iterable, Iterator
from contextlib import AsyncExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import psutil

import umbel
from benchmarks.suites import Table
from umbel.cluster.demo.local_cluster import free_ports
from umbel.cluster.kv.connect import open_store
from umbel.cluster.kv.run_store import LeaderClaim, RunStore
from umbel.cluster.kv.store import UnavailableError
from umbel.cluster.membership.node_folder import NodeFolder
from umbel.cluster.replication.committer import Committer
from umbel.cluster.rpc.protocol import TelemetryReport
from umbel.cluster.state.manifest import ClusterManifest
from umbel.cluster.state.records import CheckpointRecord, MeasuredLink, NodeProfile, NodeView, Term
from umbel.cluster.tasks import race, stop
from umbel.cluster.telemetry import collector
from umbel.cluster.versions import own_version
from umbel.runs.checkpoints import Head
from umbel.runs.events import Round
from umbel.units import MB

_CASES = ((10, 12), (100, 12), (500, 12), (100, 3600))
"""The number of nodes, and the seconds that a round takes."""
_VOTERS = 3
_STEP_SECONDS = 6.0
_STEPS = 7200  # 12 hours
_COMMITS_PER_ROUND = 3
_MANIFEST = ClusterManifest(run="default", sources={}, shared={}, rules={})


def etcd_memory(scratch: Path, cases: Iterable[tuple[int, int]] = _CASES) -> Table:
    """Give the largest member's peak memory so far, after each third of 12 simulated hours."""
    yield ["Nodes", "A round", "4 h, MB", "8 h, MB", "12 h, MB", "Database, MB", "Real time, s"]
    for nodes, round_seconds in cases:
        directory, began = scratch / f"etcd-{nodes}-{round_seconds}", time.monotonic()
        addresses = [f"127.0.0.1:{port}" for port in itertools.islice(free_ports(), _VOTERS)]
        names = [f"device-{number:03}" for number in range(nodes)]
        umbel.init_cluster(directory, itertools.zip_longest(names, addresses), lease="1min")
        folders = [NodeFolder(directory / name) for name in names[:_VOTERS]]
        peaks = asyncio.run(_measure(folders, round_seconds))
        database = max(file.stat().st_size for file in directory.glob("*/etcd/data/*/snap/db"))
        sizes = (f"{size / MB:.0f}" for size in (*peaks, database))
        yield [str(nodes), f"{round_seconds:,} s", *sizes, f"{time.monotonic() - began:.0f}"]


class _MadeUpNodes:
    """Stands in for all that a collector and a committer ask about other nodes."""

    def __init__(self, folder: NodeFolder) -> None:
        self._chance, self._roster = random.Random(0), folder.roster
        self._me = folder.me.name
        self._names = folder.roster.names
        self._reports = {name: self._new_report(name) for name in self._names}

    def drift(self) -> None:
        """Change some reports, so that no table equals the one before it."""
        for name in (self._me, self._chance.choice(self._names)):
            self._reports[name] = self._new_report(name)

    def recent_probe(self, name: str) -> Any:
        return SimpleNamespace(report=self._reports[name], version=own_version())

    def report(self) -> TelemetryReport:
        return self._reports[self._me]

    async def replicate(self, names: Any, _number: int) -> Any:
        return dict.fromkeys(names, 100_000), tuple(self._names[:2])

    def mark_held(self, _commit: object) -> None:
        """No blob exists, so none is deleted."""

    def checkpoint(self, number: int) -> CheckpointRecord:
        """The record of a round in which every node has trained, and has changed its state."""
        everyone = tuple(range(len(self._names)))
        metrics: Any = {f"metric-{n}": self._chance.random() for n in range(4)}
        finished = Round(
            round=number,
            clients=everyone,
            participants=everyone,
            failed=0,
            failed_evaluations=0,
            wall_seconds=self._chance.random(),
            metrics=dict.fromkeys(("train", "evaluate", "server"), metrics),
        )
        layers = [self._hash() for _ in range(number.bit_length())]  # the most that a table has
        head = Head(run_round=number, state=self._hash(), tables={"rounds-1": layers}, unsaved=[])
        return CheckpointRecord(
            round=number,
            finished=asdict(finished),
            heads=(((1, number, True), asdict(head)),),
            blobs=dict.fromkeys(head.blobs, 0),
            states={1: {client: self._hash() for client in everyone}},
        )

    def _hash(self) -> str:
        return self._chance.randbytes(32).hex()

    def _new_report(self, name: str) -> TelemetryReport:
        voters = [voter.name for voter in self._roster.voters]
        links = {
            to: MeasuredLink(
                rtt_seconds=round(self._chance.gauss(0.05, 0.005), 6),
                jitter_seconds=round(self._chance.uniform(0, 0.01), 6),
            )
            for to in (self._names if name in voters else voters)
            if to != name
        }
        figures: Any = {
            key: self._chance.random() if key.endswith(("seconds", "load", "bps")) else 4
            for key in NodeProfile.model_fields
            if key.endswith(("seconds", "load", "bps", "bytes", "cores", "calls"))
        }
        return TelemetryReport(links=links, profile=NodeProfile(**figures))


async def _measure(folders: list[NodeFolder], round_seconds: float) -> list[int]:
    async with AsyncExitStack() as stack:
        for folder in reversed(folders):
            kv, member = open_store(folder)
            assert member
            stack.push_async_callback(kv.close)
            running = asyncio.create_task(member.run(mock.Mock(), print))
            stack.push_async_callback(stop, running)
        store, claim = RunStore(kv, _MANIFEST.run), None
        while not claim:
            await asyncio.sleep(0.2)
            with suppress(UnavailableError):
                term = Term(epoch=1, node=folders[0].me.name, reason="")
                claim = await store.claim(await store.read(), term, _MANIFEST, 86_400)
        return await _aggregate(folders[0], store, claim, round_seconds)


async def _aggregate(
    folder: NodeFolder, store: RunStore, claim: LeaderClaim, round_seconds: float
) -> list[int]:
    """Let the collector publish, and commit the rounds that fall due while it sleeps."""
    nodes: Any = _MadeUpNodes(folder)
    state: Any = SimpleNamespace(
        view=NodeView(manifest=_MANIFEST), update=_ignore, observe_round=_ignore
    )
    reporter: Any = SimpleNamespace(log=_ignore)
    committer = Committer(claim, state, reporter, store, nodes)
    committer.may_write.set()
    peaks, is_over, step = list[int](), asyncio.Event(), 0

    async def sleep(_seconds: float) -> None:
        nonlocal step
        step += 1
        nodes.drift()
        await asyncio.sleep(0)
        while committer.commits < _COMMITS_PER_ROUND * step * _STEP_SECONDS / round_seconds:
            number = 1 + committer.commits // _COMMITS_PER_ROUND
            await committer.commit_checkpoint(nodes.checkpoint(number))
        if step % (_STEPS // 3) == 0:
            peaks.append(max(_peak_bytes()))
        if step == _STEPS:
            is_over.set()

    clock = SimpleNamespace(monotonic=lambda: step * _STEP_SECONDS, sleep=sleep)
    with mock.patch.multiple(collector, time=clock, asyncio=clock):
        online = list(folder.roster.members)
        telemetry = collector.TelemetryCollector(folder, state, nodes, nodes, lambda: online)
        await race(telemetry.keep_publishing(committer.write_summary), is_over.wait())
    return peaks


def _peak_bytes() -> Iterator[int]:
    """The most resident memory that each etcd member has had, its program and files included."""
    for process in psutil.Process().children(recursive=True):
        if process.name() == "etcd":
            status = Path(f"/proc/{process.pid}/status").read_text()
            yield 1024 * int(status.partition("VmHWM:")[2].split()[0])


def _ignore(*_arguments: object, **_keywords: object) -> None:
    pass
