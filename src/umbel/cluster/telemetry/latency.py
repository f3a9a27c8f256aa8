"""Estimates each link from its probes, and each node's mean round trip. There is no I/O here."""

import math
import statistics
from collections import deque
from collections.abc import Mapping, Sequence

import numpy as np

from umbel.arrays import Floats
from umbel.cluster.state.records import LINK_DOWN, MeasuredLink
from umbel.fleet.links import Links, mean_latencies

_WINDOW = 9
_MIN_SAMPLES = 3
_SHIFT_SHARE = 0.1
_SHIFT_SECONDS = 0.005
_NORMAL_MAD = 1.4826  # scales a median absolute deviation to a standard deviation


class LinkEstimator:
    """Keeps the last probes of one link. It uses medians, which a retransmission cannot move."""

    def __init__(self) -> None:
        self._samples: deque[float | None] = deque(maxlen=_WINDOW)
        self._is_down = False

    @property
    def link(self) -> MeasuredLink | None:
        """The estimate, or None while there are too few samples. A silent node is `LINK_DOWN`."""
        answered = [seconds for seconds in self._samples if seconds is not None]
        if self._is_down or len(answered) < _MIN_SAMPLES:
            return LINK_DOWN if self._is_down else None
        median = statistics.median(answered)
        deviation = statistics.median(abs(seconds - median) for seconds in answered)
        return MeasuredLink(
            rtt_seconds=round(median, 6),
            jitter_seconds=round(_NORMAL_MAD * deviation, 6),
            loss=round(1 - len(answered) / len(self._samples), 3),
        )

    def answered(self, seconds: float | None) -> None:
        """Record an echo. `seconds` is None if a transfer or a handshake has distorted its time."""
        self._is_down = False
        if seconds is not None:
            self._samples.append(seconds)

    def lost(self) -> None:
        """Record a probe that was not answered in time."""
        if not self._is_down:
            self._samples.append(None)

    def cut(self) -> None:
        """Record that the node cannot be reached, and forget the samples."""
        self._is_down = True
        self._samples.clear()


def link_matrix(rows: Mapping[str, Mapping[str, MeasuredLink]], names: Sequence[str]) -> Links:
    """The links between these nodes as matrices, with NaN where nothing was measured."""
    index_of, size = {name: index for index, name in enumerate(names)}, len(names)
    links = Links(np.full((size, size), np.nan), np.zeros((size, size)), np.zeros((size, size)))
    for source, row in rows.items():
        for target, link in row.items():
            if source in index_of and target in index_of and source != target:
                pair = index_of[source], index_of[target]
                links.rtt_seconds[pair] = np.nan if link.loss == 1 else link.rtt_seconds
                links.jitter_seconds[pair], links.loss[pair] = link.jitter_seconds, link.loss
    np.fill_diagonal(links.rtt_seconds, 0)
    return links


def mean_rtts(
    rows: Mapping[str, Mapping[str, MeasuredLink]], names: Sequence[str]
) -> dict[str, float]:
    """Each node's mean round trip to the others; infinite for a node that has not reported."""
    means: Floats = mean_latencies(link_matrix(rows, names))
    return {n: float(mean) if n in rows else np.inf for n, mean in zip(names, means, strict=True)}


def has_shifted(old: Mapping[str, float], new: Mapping[str, float]) -> bool:
    """Whether a mean round trip has appeared, vanished, or moved by more than jitter would."""
    return old.keys() != new.keys() or not all(
        math.isclose(old[name], new[name], rel_tol=_SHIFT_SHARE, abs_tol=_SHIFT_SECONDS)
        for name in old
    )


class LatencyTrend:
    """Keeps the last seconds' means, so that the leader moves only if it *stays* badly placed."""

    def __init__(self, leader: str, span_seconds: float) -> None:
        self._leader = leader
        self._span_seconds = span_seconds
        self._samples: deque[tuple[float, Mapping[str, float]]] = deque()

    def add(self, now: float, means: Mapping[str, float]) -> None:
        """Record every node's mean round trip at the time `now`."""
        self._samples.append((now, means))
        while len(self._samples) > 1 and self._samples[1][0] <= now - self._span_seconds:
            self._samples.popleft()

    def steady_mean(self, name: str) -> float:
        """The leader's lowest mean in the span, or another node's highest; 0 at first."""
        samples = self._samples
        if not samples or samples[-1][0] - samples[0][0] < self._span_seconds:
            return 0.0
        pick = min if name == self._leader else max
        return pick(means.get(name, np.inf) for _, means in samples)
