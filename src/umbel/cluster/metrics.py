"""Serves a node's figures to Prometheus. This module is imported only for `--metrics`.

No figure comes from the app. A label's values are fixed words, or the names in the roster.
"""

import asyncio
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    Metric,
    ProcessCollector,
    start_http_server,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from umbel.cluster.membership.addresses import Address
from umbel.cluster.membership.node_folder import NodeFolder
from umbel.cluster.state.monitor import NodeMonitor, NodeReading
from umbel.cluster.versions import own_version
from umbel.errors import InputError
from umbel.runs.events import Cause

_SCRAPE_SECONDS = 5.0
_ROUND_BUCKETS = (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000, 10_000)
_COMMIT_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
_STATES = ("running", "waiting", "disk_full", "cannot_take_part", "complete", "failed")
_COUNTED_EVENTS = {
    "term": ("terms", "Changes of the aggregator that this node has learned of."),
    "damage": ("damaged_checkpoints", "Files of checkpoints that were found damaged."),
    "warning": ("warnings", "Warnings that this node has given."),
    "disk_full": ("disk_full", "Times that this node has left the run for a full disk."),
}


class NodeMetrics(NodeMonitor, Collector):
    """Counts a node's events for as long as its process lives, and reads the rest on a scrape."""

    def __init__(self, folder: NodeFolder) -> None:
        super().__init__()
        self._folder = folder
        self._loop = asyncio.get_running_loop()
        self._registry = registry = CollectorRegistry()
        own: dict[str, Any] = {"namespace": "umbel", "registry": registry}
        ProcessCollector(**own)
        self._events = {kind: Counter(*about, **own) for kind, about in _COUNTED_EVENTS.items()}
        self._failures = Counter("call_failures", "Calls that have failed.", ["cause"], **own)
        for cause in get_args(Cause):
            self._failures.labels(cause)
        self._rounds = Histogram(
            "round_duration_seconds", "The time of a round.", buckets=_ROUND_BUCKETS, **own
        )
        self._commits = Histogram(
            "commit_duration_seconds",
            "The time that this node took, as the aggregator, to replicate and commit.",
            buckets=_COMMIT_BUCKETS,
            **own,
        )

    def record(self, event: str, fields: Mapping[str, Any]) -> None:
        """Count an event."""
        if event in self._events:
            self._events[event].inc()
        elif event == "call_failed":
            self._failures.labels(fields["cause"]).inc()
        elif event == "round":
            self._rounds.observe(fields["wall_seconds"])
        elif event in ("commit", "partial_commit"):
            self._commits.observe(fields["seconds"])

    @contextmanager
    def serving(self, address: Address) -> Iterator[None]:
        """Answer scrapes, on threads of their own, for as long as the `with` block lasts."""
        registry = CollectorRegistry()
        registry.register(self)
        try:
            server, _ = start_http_server(address.port, address.host, registry)
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"--metrics cannot listen on {address}: {getattr(error, 'strerror', error)}; give "
                "an address of this machine with a free port, such as 127.0.0.1:9464"
            ) from None
        try:
            yield
        finally:
            server.shutdown()
            server.server_close()

    def collect(self) -> Iterable[Metric]:
        """Read the node on its own thread. So a scrape of a node that hangs fails, as it should."""

        async def read() -> list[Metric]:
            return [*self._gauges(), *self._registry.collect()]

        families = asyncio.run_coroutine_threadsafe(read(), self._loop).result(_SCRAPE_SECONDS)
        for family in families:  # the library's `_created` series would only add to the load
            family.samples = [s for s in family.samples if not s.name.endswith("_created")]
        return families

    def _gauges(self) -> Iterator[Metric]:
        me, disk = self._folder.me, os.statvfs(self._folder.path)
        info = GaugeMetricFamily("umbel_node_info", "This node.", labels=["node", "version"])
        info.add_metric([me.name, own_version().umbel], 1)
        yield info
        yield _gauge("disk_free_bytes", "Room on its disk.", disk.f_bavail * disk.f_frsize)
        yield _gauge("nodes", "The nodes in the roster.", len(self._folder.roster.members))
        yield _gauge("voters", "The voters in the roster.", len(self._folder.roster.voters))
        sent_bytes, received_bytes = self.transferred_bytes()
        about = "The bytes of messages, replies, checkpoints and weights that it has"
        yield CounterMetricFamily("umbel_sent_bytes", f"{about} sent.", sent_bytes)
        yield CounterMetricFamily("umbel_received_bytes", f"{about} received.", received_bytes)
        if reading := self.read():
            role = "voter" if me.is_voter else "client"
            role = "aggregator" if reading.view.is_aggregator else role
            roles = {name: name == role for name in ("aggregator", "voter", "client")}
            yield _labelled("role", "1 for the node's present role.", "role", roles)
            yield from _run_gauges(reading, is_out=self.is_out_of_space)


def _run_gauges(reading: NodeReading, *, is_out: bool) -> Iterator[Metric]:
    view = reading.view
    state = "waiting" if view.waiting else "running"
    if view.ending:
        state = "failed" if view.ending.error else "complete"
    state = "disk_full" if is_out else "cannot_take_part" if reading.has_fault else state
    states = {name: name == state for name in _STATES}
    yield _labelled("state", "1 for the node's present state.", "state", states)
    yield _gauge("round", "The last round that it knows to be committed.", view.round)
    yield _gauge("epoch", "The number of the present term.", view.term.epoch if view.term else 0)
    if is_out:  # it measures nothing meanwhile
        return
    yield _gauge("lag_rounds", "How far it is behind the newest round.", reading.lag_rounds)
    yield _gauge("reachable_voters", "The voters in its reach, with itself.", reading.voters)
    up = {name: link.loss < 1 for name, link in reading.links.items()}
    yield _labelled("peer_up", "Whether the link to a node works.", "peer", up)
    links = {name: link for name, link in reading.links.items() if up[name]}
    for name, about, values in (
        ("latency_seconds", "The round trip", {n: k.rtt_seconds for n, k in links.items()}),
        ("jitter_seconds", "The jitter", {n: k.jitter_seconds for n, k in links.items()}),
        ("lost_probes_ratio", "The share of probes lost", {n: k.loss for n, k in links.items()}),
    ):
        yield _labelled(f"peer_{name}", f"{about} on the link to a node.", "peer", values)


def _gauge(name: str, about: str, value: float) -> Metric:
    return GaugeMetricFamily(f"umbel_{name}", about, value)


def _labelled(name: str, about: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"umbel_{name}", about, labels=[label])
    for key, value in values.items():
        family.add_metric([key], float(value))
    return family
