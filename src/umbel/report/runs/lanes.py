"""When each worker was busy: the arithmetic of the timeline."""

import heapq
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from umbel.report.runs.calls import Calls
from umbel.report.runs.run import Run
from umbel.report.runs.words import brief

_Floats = NDArray[np.float64]


@dataclass(frozen=True, slots=True, kw_only=True)
class Lanes:
    """The lane, start and end of each call, in seconds from the first."""

    names: list[str]
    lane: NDArray[np.int64]
    starts: _Floats
    ends: _Floats
    resumptions: list[float]

    @property
    def seconds(self) -> float:
        """From the start of the first call to the end of the last."""
        return float(self.ends.max())

    def busy_shares(self, bins: int) -> _Floats:
        """For each lane, the share of each of some equal spans in which a call ran."""
        edges = np.linspace(0, self.seconds or 1, bins + 1)
        order = np.lexsort((self.starts, self.lane))
        fences = self.lane[order].searchsorted(np.arange(len(self.names) + 1))
        busy = [
            _busy_until(edges, self.starts[order[first:end]], self.ends[order[first:end]])
            for first, end in pairwise(fences)
        ]
        return np.asarray(np.diff(busy) / edges[1])


def lay_out(run: Run) -> Lanes | None:
    """None if no call has been profiled."""
    calls = run.calls
    if not len(calls.rows):
        return None
    starts, resumptions = calls.rows["started"] - calls.rows["started"].min(), []
    if any(notice.text.startswith("resuming") for notice in run.notices):
        for first, end in pairwise([*_restarts(calls), len(starts)]):
            resumptions.append(float((starts + calls.rows["wall_seconds"])[:first].max()))
            starts[first:end] += resumptions[-1] - starts[first:end].min()
    ends = starts + calls.rows["wall_seconds"]
    teams = _teams(calls, starts, ends)
    lane_of = np.empty(len(calls.workers), np.int64)
    for lane, team in enumerate(teams):
        lane_of[team] = lane
    return Lanes(
        names=[_name([calls.workers[worker] for worker in team]) for team in teams],
        lane=lane_of[calls.rows["worker"]],
        starts=starts,
        ends=ends,
        resumptions=resumptions,
    )


def _restarts(calls: Calls) -> list[int]:
    """The rows at which a resumed run's clock began again.

    In Umbel's loop, which alone resumes, a phase begins only when the one before it is over.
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


def _teams(calls: Calls, starts: _Floats, ends: _Floats) -> list[list[int]]:
    """The workers of each lane. One that has ended hands its lane on, so that it is not idle."""
    workers = sorted(range(len(calls.workers)), key=calls.workers.__getitem__)
    first, last = np.full(len(workers), np.inf), np.zeros(len(workers))
    np.minimum.at(first, calls.rows["worker"], starts)
    np.maximum.at(last, calls.rows["worker"], ends)
    teams: list[list[int]] = []
    free: dict[str, list[tuple[float, int]]] = {}
    for worker in sorted(workers, key=first.__getitem__):
        heap = free.setdefault(calls.workers[worker][0], [])
        if heap and heap[0][0] <= first[worker]:
            lane = heapq.heappop(heap)[1]
        else:
            lane = len(teams)
            teams.append([])
        teams[lane].append(worker)
        heapq.heappush(heap, (last[worker], lane))
    return sorted(teams, key=lambda team: calls.workers[team[0]])


def _name(team: list[tuple[str, int]]) -> str:
    machine, number = team[0]
    successors = f" and {len(team) - 1:,} later" * (len(team) > 1)
    return f"{brief(machine, 30)}: " * bool(machine) + f"worker {number}{successors}"


def _busy_until(moments: _Floats, starts: _Floats, ends: _Floats) -> _Floats:
    """The busy time up to each moment. Calls that ran together count once."""
    ends = np.maximum.accumulate(ends)
    starts = np.maximum(starts, np.concatenate([[0], ends[:-1]]))
    done = np.cumsum(ends - starts)
    corners = np.column_stack([starts, ends]).ravel()
    totals = np.column_stack([done - (ends - starts), done]).ravel()
    return np.asarray(np.interp(moments, corners, totals))
