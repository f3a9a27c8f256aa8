"""Estimates a fleet file's fixed costs from the times that the leader measures. No I/O here."""

import statistics
from collections import defaultdict, deque
from collections.abc import Collection, Sequence

from umbel.cluster.app.ipc import RoundTiming, TimedCall
from umbel.cluster.state.records import MeasuredLink, Overheads, TelemetryTable
from umbel.cluster.telemetry.rates import LinkRates

_WINDOW = 50
_TRIMMED = 10  # one sample in ten is dropped at each end


class OverheadEstimator:
    """Averages the server's, the commit's and each call's overhead over a term's last rounds."""

    def __init__(self, leader: str) -> None:
        self.figures = Overheads()
        self._leader = leader
        self._first_round_seconds: float | None = None
        self._server: deque[float] = deque(maxlen=_WINDOW)
        self._commit: deque[float] = deque(maxlen=_WINDOW)
        self._calls: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_WINDOW))

    def add(self, timing: RoundTiming, names: Sequence[str], table: TelemetryTable) -> None:
        """Update `figures` with the times of one round."""
        if timing.is_first:
            self._first_round_seconds = timing.server_seconds + timing.commit_seconds
            return
        self._server.append(timing.server_seconds)
        self._commit.append(timing.commit_seconds)
        calls = dict(self.figures.call_seconds)
        for call in timing.calls:
            name = names[call.client]
            if (on_link := self._link_seconds(call, name, table)) is not None:
                self._calls[name].append(call.seconds - on_link)
                calls[name] = _trimmed_mean(self._calls[name])
        server, commit = _trimmed_mean(self._server), _trimmed_mean(self._commit)
        first = self._first_round_seconds
        self._update(
            server_seconds=server,
            commit_seconds=commit,
            server_warmup_seconds=first and round(max(first - server - commit, 0), 6),
            call_seconds=calls,
        )

    def set_rates(self, rates: LinkRates) -> None:
        """Update `figures` with the links' data rates."""
        uplinks, downlinks = rates.figures(self._leader)
        self._update(uplink_bps=uplinks, downlink_bps=downlinks)

    def _update(self, **fields: object) -> None:
        self.figures = self.figures.model_copy(update=fields)

    def _link_seconds(self, call: TimedCall, name: str, table: TelemetryTable) -> float | None:
        """The time for which a simulation charges the link, and which must not count twice."""
        if name == self._leader:
            return 0.0
        link: MeasuredLink | None = table.links.get(name, {}).get(self._leader)
        if not link or link.loss == 1 or call.message_seconds is None or call.reply_seconds is None:
            return None
        ups, downs, leader = self.figures.uplink_bps, self.figures.downlink_bps, self._leader
        down = call.message_seconds if name in downs or leader in ups else 0
        up = call.reply_seconds if name in ups or leader in downs else 0
        return link.rtt_seconds / (1 - link.loss) + down + up


def _trimmed_mean(seconds: Collection[float]) -> float:
    """A mean, since times add up; a trimmed one, since a stall says nothing about other runs."""
    cut = len(seconds) // _TRIMMED
    return round(max(statistics.fmean(sorted(seconds)[cut : len(seconds) - cut]), 0), 6)
