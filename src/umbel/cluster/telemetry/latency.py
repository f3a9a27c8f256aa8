"""From probes to the latency table, and from that to each node's mean. There is no I/O here."""

import statistics
from collections import deque
from collections.abc import Mapping, Sequence

import numpy as np

from umbel.arrays import Floats
from umbel.cluster.state.records import LINK_DOWN, MeasuredLink
from umbel.fleet.links import Links, mean_latencies

_WINDOW = 9
_MIN_SAMPLES = 3
_NORMAL_MAD = 1.4826  # makes the median deviation of a normal distribution its standard one


class LinkEstimator:
    """The last probes of one link. Medians keep a retransmission from counting as a slow link."""

    def __init__(self) -> None:
        self._samples: deque[float | None] = deque(maxlen=_WINDOW)
        self._is_cut = False

    @property
    def link(self) -> MeasuredLink | None:
        """None until enough is known. A node that does not answer is cut, and never fast."""
        answered = [seconds for seconds in self._samples if seconds is not None]
        if self._is_cut or len(answered) < _MIN_SAMPLES:
            return LINK_DOWN if self._is_cut else None
        median = statistics.median(answered)
        deviation = statistics.median(abs(seconds - median) for seconds in answered)
        return MeasuredLink(
            rtt_seconds=round(median, 6),
            jitter_seconds=round(_NORMAL_MAD * deviation, 6),
            loss=round(1 - len(answered) / len(self._samples), 3),
        )

    def answered(self, seconds: float | None) -> None:
        """Take in an echo. None is for one whose time says nothing of the link."""
        self._is_cut = False
        if seconds is not None:
            self._samples.append(seconds)

    def lost(self) -> None:
        """Take in a probe that was not answered in time."""
        if not self._is_cut:
            self._samples.append(None)

    def cut(self) -> None:
        """Take in that the node is out of reach."""
        self._is_cut = True
        self._samples.clear()


def link_matrix(rows: Mapping[str, Mapping[str, MeasuredLink]], names: Sequence[str]) -> Links:
    """The table between these nodes, with NaN where nothing was measured."""
    place, size = {name: index for index, name in enumerate(names)}, len(names)
    links = Links(np.full((size, size), np.nan), np.zeros((size, size)), np.zeros((size, size)))
    for source, row in rows.items():
        for target, link in row.items():
            if source in place and target in place and source != target:
                pair = place[source], place[target]
                links.rtt_seconds[pair] = np.nan if link.loss == 1 else link.rtt_seconds
                links.jitter_seconds[pair], links.loss[pair] = link.jitter_seconds, link.loss
    np.fill_diagonal(links.rtt_seconds, 0)
    return links


def mean_rtts(
    rows: Mapping[str, Mapping[str, MeasuredLink]], names: Sequence[str]
) -> dict[str, float]:
    """Each node's mean round trip. That of a node that has not reported is infinite."""
    means: Floats = mean_latencies(link_matrix(rows, names))
    return {n: float(mean) if n in rows else np.inf for n, mean in zip(names, means, strict=True)}


class LatencyTrend:
    """The means of the last seconds, so that the role moves only if it *stays* badly placed."""

    def __init__(self, aggregator: str, span_seconds: float) -> None:
        self._aggregator = aggregator
        self._span_seconds = span_seconds
        self._looks: deque[tuple[float, Mapping[str, float]]] = deque()

    def add(self, now: float, means: Mapping[str, float]) -> None:
        """Take in one look at the table."""
        self._looks.append((now, means))
        while len(self._looks) > 1 and self._looks[1][0] <= now - self._span_seconds:
            self._looks.popleft()

    def steady_mean(self, name: str) -> float:
        """The aggregator's best over the span, or any other node's worst."""
        looks = self._looks
        if not looks or looks[-1][0] - looks[0][0] < self._span_seconds:
            return 0.0
        pick = min if name == self._aggregator else max
        return pick(means.get(name, np.inf) for _, means in looks)
