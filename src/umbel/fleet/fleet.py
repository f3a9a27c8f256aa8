"""A fleet: its nodes, and the links between them at any moment."""

import bisect
import hashlib
import math
from dataclasses import asdict, dataclass, replace
from functools import cached_property

import numpy as np

from umbel.arrays import Floats
from umbel.errors import InputError
from umbel.fleet.devices import Devices, Kind, apportion
from umbel.fleet.links import (
    Link,
    Links,
    Table,
    apply_changes,
    dead_nodes,
    fill_gaps,
    mean_latencies,
)
from umbel.memory import check_memory
from umbel.units import format_count

_BYTES_A_DEVICE, _BYTES_A_NAME, _BYTES_A_PAIR = 150, 70, 80  # of memory, at the peak
_ROUND_COSTS = ("server_seconds", "commit_seconds")
_CALL_COSTS = ("evaluation_seconds", "overhead_seconds", "warmup_seconds")


@dataclass(frozen=True, kw_only=True)
class Fleet:
    """The i-th node is `partition-id` i.

    With `changes`, there is a latency table, and one of the nodes aggregates. Without, each node
    has only its own link, to a server that is none of them.
    """

    source: str
    kinds: tuple[Kind, ...]
    size: int
    table_size: int = 0
    table_names: tuple[str, ...] = ()
    """Where the latency table, and not the devices, gives the names."""
    has_fixed_nodes: bool = False
    """Whether latencies or the aggregator are tied to certain devices, which then cannot scale."""
    changes: tuple[Table | Link, ...] = ()
    """In the order of their moments."""
    first_aggregator: int | None = None
    server_uplink_bps: float = math.inf
    server_downlink_bps: float = math.inf
    server_seconds: float | None = None
    commit_seconds: float | None = None
    """Each round takes these two beyond its calls."""
    availability_seconds: float = 60.0
    seed: int = 0
    remarks: tuple[str, ...] = ()
    """What its reader had to assume, for the user to hear."""

    @cached_property
    def devices(self) -> Devices:
        """The figures of each node."""
        check_memory(self.size * _BYTES_A_DEVICE, self.source)
        return Devices.draw(self.kinds, self.seed)

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The name of each node."""
        characters = sum(kind.count * len(kind.name) for kind in self.kinds)
        check_memory(self.size * _BYTES_A_NAME + characters, self.source)
        return self.table_names[: self.size] or tuple(
            f"{kind.name}-{number}" if kind.is_counted else kind.name
            for kind in self.kinds
            for number in range(kind.count)
        )

    @property
    def needs_calibration(self) -> bool:
        """Whether some device's speed is given only against the machine that simulates it."""
        return any(kind.example_seconds is None for kind in self.kinds)

    def scaled_to(self, clients: int, flag: str = "--clients") -> "Fleet":
        """The same fleet with this many nodes: counted kinds scale, and others are cut off."""
        if self.changes and clients > self.table_size:
            raise InputError(
                f"{flag} is {clients:,}, but the latency table of {self.source} has only "
                f"{format_count(self.table_size, 'node')}; lower {flag}, or leave it out"
            )
        counts = [kind.count for kind in self.kinds if kind.is_counted]
        singles = len(self.kinds) - len(counts)
        is_fixed = self.has_fixed_nodes or not counts
        if is_fixed and clients > self.size:
            raise InputError(
                f"{flag} is {clients:,}, but {self.source} has only "
                f"{format_count(self.size, 'device')}; lower {flag}, or add devices"
            )
        if (self.first_aggregator or 0) >= clients:
            raise InputError(
                f"{flag} {clients:,} leaves out the aggregator of {self.source}; "
                f"raise {flag}, or name one of the first nodes"
            )
        scaled = iter(counts if is_fixed else apportion(counts, max(0, clients - singles)))
        kinds, room = [], clients
        for kind in self.kinds:
            count = min(next(scaled) if kind.is_counted else 1, room)
            kinds += [replace(kind, count=count)] * bool(count)
            room -= count
        return replace(self, kinds=tuple(kinds), size=clients)

    def epoch_at(self, moment: float) -> int:
        """A number that changes whenever a link does."""
        return bisect.bisect_right(self._moments, moment)

    def measured_links(self, moment: float) -> Links:
        """The links between all pairs, each node's own link included, with the table's gaps."""
        check_memory(self.size**2 * _BYTES_A_PAIR, self.source)
        own = self._own_links(moment)
        links = _in_series(self._table(moment), Links(*(f[:, None] for f in own)), own)
        for matrix in links:
            np.fill_diagonal(matrix, 0)
        return links

    def links_to(self, aggregator: int | None, moment: float) -> Links:
        """Each node's link to the aggregator, or to the server. There are no gaps."""
        if aggregator is None:
            return self._own_links(moment)
        links = self.measured_links(moment)
        rtt_seconds = fill_gaps(links.rtt_seconds)[:, aggregator].copy()
        loss = np.where(dead_nodes(links), 1, links.loss[:, aggregator])
        loss[aggregator] = 0
        return Links(rtt_seconds, links.jitter_seconds[:, aggregator].copy(), loss)

    def mean_latencies(self, moment: float) -> Floats:
        """Each node's mean round trip to the others."""
        if self.changes:
            return mean_latencies(self.measured_links(moment))
        own = self._own_links(moment).rtt_seconds
        means: Floats = own + (own.sum() - own) / max(self.size - 1, 1)
        return means

    def description(self) -> dict[str, object]:
        """All that a simulation depends on, in a form that can be kept and compared."""
        digest = hashlib.sha256()
        for change in self.changes:
            for figures in change:
                digest.update(np.nan_to_num(np.asarray(figures, "<f8"), nan=-1).tobytes())
        return {
            "device": {
                kind.name: {k: v for k, v in asdict(kind).items() if _is_decisive(k, v)}
                for kind in self.kinds
            },
            "latency_sha256": digest.hexdigest() if self.changes else None,
            "first_aggregator": self.first_aggregator,
            "server_uplink_bps": self.server_uplink_bps,
            "server_downlink_bps": self.server_downlink_bps,
            "availability_seconds": self.availability_seconds,
            "seed": self.seed,
        } | {key: value for key in _ROUND_COSTS if (value := getattr(self, key)) is not None}

    @cached_property
    def _moments(self) -> list[float]:
        own = {at for kind in self.kinds for at, _ in kind.latency_steps}
        return sorted(own | {change.at for change in self.changes})

    def _table(self, moment: float) -> Links:
        table = apply_changes([c for c in self.changes if c.at <= moment], self.size)
        return table if self.changes else table._replace(rtt_seconds=np.zeros_like(table.loss))

    def _own_links(self, moment: float) -> Links:
        devices = self.devices
        medians = np.array([kind.latency_at(moment) for kind in self.kinds])[devices.kind]
        return Links(medians * devices.latency_factor, devices.jitter_seconds, devices.loss)


def _is_decisive(key: str, value: object) -> bool:
    """A cost that is not given is left out, so that a run from before it existed can resume."""
    return not (key.startswith("snr_") or (key in _CALL_COSTS and value is None))


def _in_series(*hops: Links) -> Links:
    rtt_seconds, jitter_seconds, loss = hops[0]
    for hop in hops[1:]:
        rtt_seconds = rtt_seconds + hop.rtt_seconds
        jitter_seconds = np.hypot(jitter_seconds, hop.jitter_seconds)
        loss = 1 - (1 - loss) * (1 - hop.loss)
    return Links(rtt_seconds, jitter_seconds, loss)
