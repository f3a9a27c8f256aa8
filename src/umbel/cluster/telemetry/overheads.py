"""From the aggregator's stopwatch to the fixed costs of a fleet. There is no I/O here."""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Collection, Sequence

from umbel.cluster.app.ipc import RoundTiming, TimedCall
from umbel.cluster.state.records import MeasuredLink, NodeProfile, Overheads, TelemetryTable

_WINDOW = 50
_TRIMMED = 10  # one in so many, at each end


class OverheadEstimator:
    """The last rounds of one term."""

    def __init__(self, aggregator: str) -> None:
        self.figures = Overheads()
        self._aggregator = aggregator
        self._server: deque[float] = deque(maxlen=_WINDOW)
        self._commit: deque[float] = deque(maxlen=_WINDOW)
        self._calls: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_WINDOW))

    def add(self, timed: RoundTiming, names: Sequence[str], table: TelemetryTable) -> None:
        """Take in a round."""
        self._server.append(timed.server_seconds)
        self._commit.append(timed.commit_seconds)
        calls = dict(self.figures.call_seconds)
        for call in timed.calls:
            name = names[call.client]
            if (on_link := self._link_seconds(call, name, table)) is not None:
                self._calls[name].append(call.seconds - on_link)
                calls[name] = _usual(self._calls[name])
        self.figures = Overheads(
            server_seconds=_usual(self._server),
            commit_seconds=_usual(self._commit),
            call_seconds=calls,
        )

    def _link_seconds(self, call: TimedCall, name: str, table: TelemetryTable) -> float | None:
        """What a simulation charges for the link, and so must not be counted twice."""
        if name == self._aggregator:
            return 0.0
        link: MeasuredLink | None = table.links.get(name, {}).get(self._aggregator)
        if not link or link.loss == 1:
            return None
        own, hub = (table.profiles.get(n, NodeProfile()) for n in (name, self._aggregator))
        down_bps = min(own.downlink_bps or math.inf, (hub.uplink_bps or math.inf) / call.recipients)
        up_bps = min(own.uplink_bps or math.inf, (hub.downlink_bps or math.inf) / call.recipients)
        transfers = 8 * (call.down_bytes / down_bps + call.up_bytes / up_bps)
        return (link.rtt_seconds + transfers) / (1 - link.loss)


def _usual(seconds: Collection[float]) -> float:
    """A mean, since times add up, but a trimmed one, since a stall says nothing of other runs."""
    cut = len(seconds) // _TRIMMED
    return round(max(statistics.fmean(sorted(seconds)[cut : len(seconds) - cut]), 0), 6)
