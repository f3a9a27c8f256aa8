"""A fleet: its nodes, and the links between them at any moment."""

import bisect
import hashlib
import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from umbel.arrays import Floats
from umbel.errors import InputError
from umbel.fleet.devices import DeviceKind, Devices, apportion
from umbel.fleet.links import (
    LinkChange,
    Links,
    TableChange,
    apply_changes,
    dead_nodes,
    fill_gaps,
    mean_latencies,
)
from umbel.fleet.schedules import Timetable
from umbel.memory import check_memory
from umbel.units import format_count

_BYTES_PER_DEVICE, _BYTES_PER_NAME, _BYTES_PER_PAIR = 150, 70, 80  # peak memory
_ROUND_COSTS = ("server_seconds", "commit_seconds", "server_warmup_seconds")
_OPTIONAL = ("evaluation_seconds", "overhead_seconds", "warmup_seconds", "schedule")


@dataclass(frozen=True, kw_only=True)
class Fleet:
    """The devices of a run, and their links. The i-th node has `partition-id` i.

    With `changes`, there is a latency table, and one of the nodes aggregates. Without, each node
    has only its own link, to a server outside the fleet.
    """

    source: str
    kinds: tuple[DeviceKind, ...]
    size: int
    table_size: int = 0
    table_names: tuple[str, ...] = ()
    """The nodes' names, if the latency table has names. Otherwise the kinds give them."""
    has_fixed_nodes: bool = False
    """Whether latencies or the aggregator are tied to certain devices, which then cannot scale."""
    changes: tuple[TableChange | LinkChange, ...] = ()
    """The changes to the latency table, sorted by time."""
    first_aggregator: int | None = None
    server_uplink_bps: float = math.inf
    server_downlink_bps: float = math.inf
    server_seconds: float | None = None
    commit_seconds: float | None = None
    """The time that each round takes beyond its calls: for the server's work, and to commit."""
    server_warmup_seconds: float | None = None
    """How much longer those take in the first round."""
    availability_seconds: float = 60.0
    seed: int = 0
    remarks: tuple[str, ...] = ()
    """Notes for the user on what had to be assumed to read the fleet."""

    @cached_property
    def devices(self) -> Devices:
        """The figures of each node."""
        check_memory(self.size * _BYTES_PER_DEVICE, self.source)
        return Devices.draw(self.kinds, self.seed)

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The name of each node."""
        characters = sum(kind.count * len(kind.name) for kind in self.kinds)
        check_memory(self.size * _BYTES_PER_NAME + characters, self.source)
        return self.table_names[: self.size] or tuple(
            f"{kind.name}-{number}" if kind.is_counted else kind.name
            for kind in self.kinds
            for number in range(kind.count)
        )

    @cached_property
    def timetable(self) -> Timetable | None:
        """When the nodes with a daily cycle or a trace are online. None if there are none."""
        parts, first = {}, 0
        for kind in self.kinds:
            if schedule := kind.schedule:
                names = self.names[first : first + kind.count]
                parts[first] = schedule, schedule.rows_of(names, is_counted=kind.is_counted)
            first += kind.count
        if not parts:
            return None
        check_memory(self.size * _BYTES_PER_DEVICE, self.source)
        return Timetable(self.size, self.seed, parts)

    def checked(self) -> "Fleet":
        """This fleet, unless one of its nodes is missing from a trace."""
        _ = self.timetable
        return self

    def online_chances(self, moment: float) -> Floats:
        """Each node's chance of being awake at a simulated time."""
        if not (timetable := self.timetable):
            return self.devices.availability
        is_online = timetable.presence(moment).is_online
        return np.where(timetable.is_scheduled, is_online, self.devices.availability)

    @property
    def needs_calibration(self) -> bool:
        """Whether some device's speed is only given relative to the simulating machine."""
        return any(kind.example_seconds is None for kind in self.kinds)

    def scaled_to(self, clients: int, flag: str = "--clients") -> "Fleet":
        """This fleet with `clients` nodes. `flag` names that number in an error.

        Counted kinds scale in proportion. If nothing can scale, the first nodes are kept.
        """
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
            if count:
                kinds.append(replace(kind, count=count))
            room -= count
        return replace(self, kinds=tuple(kinds), size=clients).checked()

    def epoch_at(self, moment: float) -> int:
        """A number that is the same for two simulated times if no link changes between them."""
        return bisect.bisect_right(self._moments, moment)

    def next_link_change(self, moment: float) -> float:
        """The first simulated time after `moment` at which a link changes, or infinity."""
        epoch = self.epoch_at(moment)
        return self._moments[epoch] if epoch < len(self._moments) else math.inf

    def measured_links(self, moment: float) -> Links:
        """The links between all pairs, including each node's own link. Unmeasured ones are NaN."""
        check_memory(self.size**2 * _BYTES_PER_PAIR, self.source)
        own = self._own_links(moment)
        links = _in_series(self._table(moment), Links(*(f[:, None] for f in own)), own)
        for matrix in links:
            np.fill_diagonal(matrix, 0)
        return links

    def links_to(self, aggregator: int | None, moment: float) -> Links:
        """Each node's link to the aggregator, or to the server. Unmeasured ones are filled in."""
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
        """Everything that a simulation depends on, for a run's manifest. Resuming compares it."""
        digest = hashlib.sha256()
        for change in self.changes:
            for figures in change:
                digest.update(np.nan_to_num(np.asarray(figures, "<f8"), nan=-1).tobytes())
        return {
            "device": {
                kind.name: {k: v for k, v in kind.figures().items() if _is_described(k, v)}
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


def _is_described(key: str, value: object) -> bool:
    """Whether a kind's field goes into `Fleet.description`.

    No simulation depends on the SNRs. Stored manifests omit the optional fields that a fleet does
    not give, and the description must equal theirs for those runs to resume.
    """
    return not (key.startswith("snr_") or (key in _OPTIONAL and value is None))


def _in_series(*hops: Links) -> Links:
    """Combine the hops of a path into one link, with independent jitter and loss."""
    rtt_seconds, jitter_seconds, loss = hops[0]
    for hop in hops[1:]:
        rtt_seconds = rtt_seconds + hop.rtt_seconds
        jitter_seconds = np.hypot(jitter_seconds, hop.jitter_seconds)
        loss = 1 - (1 - loss) * (1 - hop.loss)
    return Links(rtt_seconds, jitter_seconds, loss)
