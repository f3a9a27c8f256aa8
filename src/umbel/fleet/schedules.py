"""When devices are online, for those that follow a daily cycle or a trace.

Times are whole milliseconds here. With floats, a clock that is moved to the start of an interval
could land just before it.
"""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from umbel.datasets.cells import fold_spelling
from umbel.errors import InputError
from umbel.spelling import suggest

Integers = NDArray[np.int64]

DAY_MS = 86_400_000
MAX_MS = 3000 * DAY_MS
"""The longest trace, and the longest time after which one repeats."""

_ROW_MS = 2**39  # over twice MAX_MS. Row r of a table has its times from r * _ROW_MS up.
_NEVER = 2**62
_MAX_CYCLE_MS = 366 * DAY_MS
_SHIFTS = 1  # a stream of random numbers


def fold_name(name: str) -> str:
    """A device's name without what people type differently from one row to the next."""
    return " ".join(fold_spelling(name).split())


@dataclass(frozen=True, eq=False)
class OnlineIntervals:
    """A table with a row of online intervals for each of some devices."""

    names: tuple[str, ...]
    """The folded name of each row's device. A table for any device has one row, named ""."""
    rows: Integers
    starts_ms: Integers
    ends_ms: Integers
    repeat_ms: int = 0
    """The time after which the intervals repeat, or 0 if they do not."""

    @cached_property
    def edges(self) -> Integers:
        """The sorted times of coming online and going offline, with overlaps merged.

        A table that repeats has two repetitions, so that a look ahead from the first never wraps.
        """
        is_kept = self.ends_ms > self.starts_ms
        laps = np.array([[0], [self.repeat_ms]] if self.repeat_ms else [[0]])
        starts, ends = (
            np.sort((self.rows * _ROW_MS + times)[is_kept] + laps, axis=None)
            for times in (self.starts_ms, self.ends_ms)
        )
        is_gap = starts[1:] > ends[:-1]
        parts = starts[:1], starts[1:][is_gap], ends[:-1][is_gap], ends[-1:]
        return np.sort(np.concatenate(parts))

    @cached_property
    def length_ms(self) -> int:
        """The time until the table repeats, or else until its last interval ends."""
        return self.repeat_ms or int((self.edges % _ROW_MS).max(initial=0))

    @cached_property
    def online_share(self) -> float:
        """The share of that time for which the mean device is online."""
        online_ms = np.diff(self.edges)[::2].sum() / (2 if self.repeat_ms else 1)
        return float(online_ms / len(self.names) / (self.length_ms or 1))

    @cached_property
    def sha256(self) -> str:
        """A hash that does not depend on how a file spells or orders the intervals."""
        names = "\0".join(self.names).encode()
        return hashlib.sha256(names + self.edges.astype("<i8").tobytes()).hexdigest()

    @cached_property
    def row_by_name(self) -> dict[str, int]:
        """The row of each device."""
        return {name: row for row, name in enumerate(self.names)}


@dataclass(frozen=True, slots=True, kw_only=True)
class Schedule:
    """The daily cycle or the trace of one kind of device."""

    intervals: OnlineIntervals
    offset_ms: int
    """The time in `intervals` at which the simulation begins."""
    spread_seconds: float
    """The deviation of the normal distribution by which each device's times are shifted."""
    daily: tuple[str, ...] = ()
    time_zone: str | None = None
    trace: str | None = None
    """These three are as in the fleet file, and only for showing."""

    def description(self) -> dict[str, object]:
        """All that a simulation depends on."""
        times = {"trace_sha256": self.intervals.sha256} if self.trace else {"daily": self.daily}
        return times | {
            "start_seconds": self.offset_ms / 1000,
            "repeat_seconds": self.intervals.repeat_ms / 1000 or None,
            "spread_seconds": self.spread_seconds,
        }

    def summary(self) -> dict[str, object]:
        """The fields for `FleetSummary`."""
        shown: dict[str, object] = {"time_zone": self.time_zone}
        if self.trace:
            shown["trace"], shown["trace_devices"] = self.trace, len(self.intervals.names)
            shown["trace_seconds"] = self.intervals.length_ms / 1000
        return self.description() | shown

    def rows_of(self, nodes: Sequence[str], *, is_counted: bool) -> Integers:
        """The row for each node: that of its name, or if none is named, the rows in turn."""
        known, nodes = self.intervals.row_by_name, list(map(fold_name, nodes))
        if (is_counted or len(known) == 1) and known.keys().isdisjoint(nodes):
            return np.arange(len(nodes)) % len(known)
        if missing := next((node for node in nodes if node not in known), None):
            fix = "give it a row, from 0 to 0 if it is never online"
            hint = fix if is_counted else suggest(missing, list(known), "it has")
            raise InputError(f'the trace {self.trace} has no device "{missing}"; {hint}')
        return np.array([known[node] for node in nodes])


class Presence(NamedTuple):
    """Whether each of some nodes is online, and the simulated time at which that next changes."""

    is_online: NDArray[np.bool_]
    until_seconds: NDArray[np.float64]


class Timetable:
    """The schedules of all of a fleet's nodes, in flat arrays."""

    def __init__(
        self, size: int, seed: int, parts: Mapping[int, tuple[Schedule, Integers]]
    ) -> None:
        """`parts` has a schedule and its nodes' rows, by the partition id of its first node."""
        self.is_scheduled = np.zeros(size, bool)
        self._bases, self._offsets, self._repeats = np.zeros((3, size), np.int64)
        normal = np.random.default_rng([seed, _SHIFTS]).standard_normal(size)
        first_rows: dict[OnlineIntervals, int] = {}
        row_count, end_ms = 1, 0  # row 0 is empty, for the nodes without a schedule
        for first, (schedule, rows) in parts.items():
            table, nodes = schedule.intervals, slice(first, first + len(rows))
            if table not in first_rows:
                first_rows[table], row_count = row_count, row_count + len(table.names)
            shifts = np.round(normal[nodes] * schedule.spread_seconds * 1000)
            self.is_scheduled[nodes] = True
            self._bases[nodes] = (first_rows[table] + rows) * _ROW_MS
            self._offsets[nodes] = schedule.offset_ms - shifts
            self._repeats[nodes] = table.repeat_ms
            if not table.repeat_ms:
                end_ms = max(end_ms, table.length_ms - int(self._offsets[nodes].min()))
        edges = [table.edges + row * _ROW_MS for table, row in first_rows.items()]
        self._edges = np.concatenate([*edges, [np.iinfo(np.int64).max]])
        repeats = {table.repeat_ms for table in first_rows}
        self.end_seconds = end_ms / 1000 if 0 in repeats else None
        """When the last of the traces that do not repeat is over, if there are any."""
        self.cycle_seconds = min(math.lcm(*repeats - {0}), max(_MAX_CYCLE_MS, *repeats)) / 1000
        """After how long all of the others have repeated, or a year if they never align."""

    def presence(self, moment: float, nodes: NDArray[np.intp] | slice = slice(None)) -> Presence:
        """Look up some nodes. One without a schedule is offline for ever."""
        now_ms = int(min(moment * 1000 + 0.01, _NEVER / 2))
        bases, repeats = self._bases[nodes], self._repeats[nodes]
        own_ms = now_ms + self._offsets[nodes]
        own_ms = np.where(repeats > 0, own_ms % np.maximum(repeats, 1), own_ms)
        passed = np.searchsorted(self._edges, bases + own_ms.clip(-1, _ROW_MS - 1), "right")
        next_ms = self._edges[passed] - bases
        changes = next_ms < np.where(repeats > 0, 2 * repeats, _ROW_MS)
        until_ms = now_ms + np.where(changes, next_ms, 0) - own_ms
        return Presence(passed % 2 == 1, np.where(changes, until_ms / 1000, np.inf))
