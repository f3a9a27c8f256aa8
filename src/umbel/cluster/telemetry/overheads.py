"""Estimates a fleet file's fixed costs from the times that the leader measures. No I/O here."""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Collection, Sequence

from umbel.cluster.app.ipc import RoundTiming, TimedCall
from umbel.cluster.state.records import MeasuredLink, NodeProfile, Overheads, TelemetryTable

_WINDOW = 50
_TRIMMED = 10  # one sample in ten is dropped at each end


class OverheadEstimator:
    """Averages the server's, the commit's and each call's overhead over a term's last rounds."""

    def __init__(self, leader: str) -> None:
        self.figures = Overheads()
        self._leader = leader
        self._server: deque[float] = deque(maxlen=_WINDOW)
        self._commit: deque[float] = deque(maxlen=_WINDOW)
        self._calls: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_WINDOW))

    def add(self, timing: RoundTiming, names: Sequence[str], table: TelemetryTable) -> None:
        """Update `figures` with the times of one round."""
        self._server.append(timing.server_seconds)
        self._commit.append(timing.commit_seconds)
        calls = dict(self.figures.call_seconds)
        for call in timing.calls:
            name = names[call.client]
            if (on_link := self._link_seconds(call, name, table)) is not None:
                self._calls[name].append(call.seconds - on_link)
                calls[name] = _trimmed_mean(self._calls[name])
        self.figures = Overheads(
            server_seconds=_trimmed_mean(self._server),
            commit_seconds=_trimmed_mean(self._commit),
            call_seconds=calls,
        )

    def _link_seconds(self, call: TimedCall, name: str, table: TelemetryTable) -> float | None:
        """The time that a simulation charges for the link, which must not be counted twice."""
        if name == self._leader:
            return 0.0
        link: MeasuredLink | None = table.links.get(name, {}).get(self._leader)
        if not link or link.loss == 1:
            return None
        own, leader = (table.profiles.get(n, NodeProfile()) for n in (name, self._leader))
        down_bps = min(
            own.downlink_bps or math.inf, (leader.uplink_bps or math.inf) / call.recipients
        )
        up_bps = min(
            own.uplink_bps or math.inf, (leader.downlink_bps or math.inf) / call.recipients
        )
        transfers = 8 * (call.down_bytes / down_bps + call.up_bytes / up_bps)
        return (link.rtt_seconds + transfers) / (1 - link.loss)


def _trimmed_mean(seconds: Collection[float]) -> float:
    """A mean, since times add up; a trimmed one, since a stall says nothing about other runs."""
    cut = len(seconds) // _TRIMMED
    return round(max(statistics.fmean(sorted(seconds)[cut : len(seconds) - cut]), 0), 6)
