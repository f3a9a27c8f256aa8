"""Lays out calls on the timeline. A lane is one row: a worker, and the workers that replaced it."""

import heapq
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from umbel.arrays import Floats
from umbel.report.runs.readers.calls import CallTable
from umbel.report.runs.run import RunData
from umbel.report.runs.wording import one_line


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerLanes:
    """The lane, start and end of each call, in seconds from the start of the first call."""

    names: list[str]
    lane: NDArray[np.int64]
    starts: Floats
    ends: Floats
    resumptions: list[float]
    """The times at which the run was resumed. The pause before each is left out."""

    @property
    def seconds(self) -> float:
        """The time from the start of the first call to the end of the last."""
        return float(self.ends.max())

    def busy_shares(self, bins: int) -> Floats:
        """Split the timeline into equal bins, and return the busy share of each, per lane."""
        edges = np.linspace(0, self.seconds or 1, bins + 1)
        order = np.lexsort((self.starts, self.lane))
        boundaries = self.lane[order].searchsorted(np.arange(len(self.names) + 1))
        busy = [
            _busy_until(edges, self.starts[order[first:end]], self.ends[order[first:end]])
            for first, end in pairwise(boundaries)
        ]
        return np.asarray(np.diff(busy) / edges[1])


def lay_out_lanes(run: RunData) -> WorkerLanes | None:
    """Place each call on the timeline. Return None if no call has been profiled."""
    calls = run.calls
    if not len(calls.rows):
        return None
    starts, resumptions = calls.rows["started"] - calls.rows["started"].min(), []
    if resumed := [notice.round for notice in run.notices if notice.text.startswith("resuming")]:
        is_buffered = "--buffer" in run.settings
        restarts = _buffered_restarts(calls, resumed) if is_buffered else _restarts(calls)
        for first, end in pairwise([*restarts, len(starts)]):
            resumptions.append(float((starts + calls.rows["wall_seconds"])[:first].max()))
            starts[first:end] += resumptions[-1] - starts[first:end].min()
    ends = starts + calls.rows["wall_seconds"]
    lanes = _workers_of_lanes(calls, starts, ends)
    lane_of = np.empty(len(calls.workers), np.int64)
    for lane, lane_workers in enumerate(lanes):
        lane_of[lane_workers] = lane
    return WorkerLanes(
        names=[_name([calls.workers[worker] for worker in lane_workers]) for lane_workers in lanes],
        lane=lane_of[calls.rows["worker"]],
        starts=starts,
        ends=ends,
        resumptions=resumptions,
    )


def _restarts(calls: CallTable) -> list[int]:
    """Return the rows at which the clock of a resumed run started again.

    Only Umbel's round loop can resume, and it begins a phase only when the one before is over. So a
    phase whose first call starts before a call of the previous phase marks a restart.
    """
    kept = np.flatnonzero(calls.is_ok)  # a call that timed out may be written after its phase
    rows = calls.rows[kept]
    is_new = (np.diff(rows["round"]) != 0) | (np.diff(calls.in_category("train")[kept]) != 0)
    if not is_new.any():
        return []
    firsts = np.concatenate([[0], np.flatnonzero(is_new) + 1])
    earliest, latest = (f.reduceat(rows["started"], firsts) for f in (np.minimum, np.maximum))
    restarts = []
    for first in firsts[1:][earliest[1:] < latest[:-1]]:
        row, number = int(kept[first]), rows["round"][first]
        while row - 1 > kept[first - 1] and calls.rows["round"][row - 1] == number:
            row -= 1  # the phase began with calls that failed
        restarts.append(row)
    return restarts


def _buffered_restarts(calls: CallTable, resumed_rounds: list[int]) -> list[int]:
    """The same where rounds overlap. A resumed run logs only the calls of later rounds."""
    firsts = {int(np.argmax(calls.rows["round"] > number)) for number in resumed_rounds}
    return sorted(firsts - {0})


def _workers_of_lanes(calls: CallTable, starts: Floats, ends: Floats) -> list[list[int]]:
    """Group the workers into lanes. A worker that has ended passes its lane to a later one."""
    workers = sorted(range(len(calls.workers)), key=calls.workers.__getitem__)
    first, last = np.full(len(workers), np.inf), np.zeros(len(workers))
    np.minimum.at(first, calls.rows["worker"], starts)
    np.maximum.at(last, calls.rows["worker"], ends)
    lanes: list[list[int]] = []
    free: dict[str, list[tuple[float, int]]] = {}
    for worker in sorted(workers, key=first.__getitem__):
        heap = free.setdefault(calls.workers[worker][0], [])
        if heap and heap[0][0] <= first[worker]:
            lane = heapq.heappop(heap)[1]
        else:
            lane = len(lanes)
            lanes.append([])
        lanes[lane].append(worker)
        heapq.heappush(heap, (last[worker], lane))
    return sorted(lanes, key=lambda lane_workers: calls.workers[lane_workers[0]])


def _name(lane_workers: list[tuple[str, int]]) -> str:
    machine, number = lane_workers[0]
    name = f"{one_line(machine, 30)}: worker {number}" if machine else f"worker {number}"
    return f"{name} and {len(lane_workers) - 1:,} later" if len(lane_workers) > 1 else name


def _busy_until(moments: Floats, starts: Floats, ends: Floats) -> Floats:
    """Return a lane's total busy time up to each moment. Calls that overlap count once."""
    ends = np.maximum.accumulate(ends)
    starts = np.maximum(starts, np.concatenate([[0], ends[:-1]]))
    done = np.cumsum(ends - starts)
    corners = np.column_stack([starts, ends]).ravel()
    totals = np.column_stack([done - (ends - starts), done]).ravel()
    return np.asarray(np.interp(moments, corners, totals))
