"""Estimates data rates from the transfers between a leader and its clients. No I/O here.

A transfer is limited either by its client's link, or by its share of the leader's. Transfers that
overlap cannot tell which, but one that has the leader's link to itself can.
"""

import statistics
from collections import defaultdict, deque
from typing import NamedTuple

import numpy as np

from umbel.arrays import Floats
from umbel.units import MB

_MIN_BYTES = 16_000
_MIN_SECONDS = 0.05  # less may be the nodes' own work, unless the transfer is large
_CLOCK_SECONDS = 1e-6
_LARGE_BYTES = 2 * MB
_WINDOW_FOR_A_CLIENT = 20
_MAX_WINDOW = 2000
_MAX_ALONE = 1.2  # a transfer's mean number of sharers, with itself
_CLEARLY = 1.3  # rates that differ by less than this factor may be the same
_UNFAIRNESS = 2.0  # TCP may give a transfer so much less than an equal share


class TimedTransfer(NamedTuple):
    """A message or a reply that has arrived unbroken. `began` is on the leader's clock."""

    client: str
    size_bytes: int
    began: float
    seconds: float

    @property
    def bps(self) -> float:
        """Its mean rate."""
        return 8 * self.size_bytes / self.seconds


class ClientRate(NamedTuple):
    """The medians of one client's transfers in one direction."""

    usual_bps: float
    """In the app's own transfers."""
    sharers: float
    """How many transfers were under way during those, on average."""
    alone_bps: float | None
    """With the leader's link to itself, if that has happened."""

    @property
    def is_held_back(self) -> bool:
        """Whether sharing the leader's link is known to slow this client down."""
        return self.sharers > _MAX_ALONE and (self.alone_bps or 0) > _CLEARLY * self.usual_bps

    @property
    def total_bps(self) -> float:
        """What the leader's link has carried, if the other transfers were as fast."""
        return self.usual_bps * self.sharers


class RateEstimator:
    """The last transfers in one direction."""

    def __init__(self) -> None:
        self._transfers: deque[TimedTransfer] = deque(maxlen=_MAX_WINDOW)
        self._names: set[str] = set()
        self._tested_bps: dict[str, float] = {}

    def add(self, transfer: TimedTransfer) -> None:
        """Record a transfer, unless it is too small to say anything about a rate."""
        if transfer.size_bytes < _MIN_BYTES or transfer.seconds < _CLOCK_SECONDS:
            return
        self._transfers.append(transfer)
        self._names.add(transfer.client)
        if len(self._transfers) > _WINDOW_FOR_A_CLIENT * len(self._names):
            self._transfers.popleft()

    def add_test(self, client: str, bps: float) -> None:
        """Record the result of a speed test."""
        if bps:
            self._tested_bps[client] = bps

    def clients(self) -> dict[str, ClientRate]:
        """The rates of the clients whose transfers were long enough to be timed."""
        samples: dict[str, list[tuple[TimedTransfer, float]]] = defaultdict(list)
        for transfer, sharers in zip(self._transfers, self._mean_sharers(), strict=True):
            samples[transfer.client].append((transfer, float(sharers)))
        rates = {name: self._rate_of(name, own) for name, own in samples.items()}
        return {name: rate for name, rate in rates.items() if rate}

    def figures(self) -> tuple[dict[str, float], float | None]:
        """The rates of the clients' own links and of the leader's, where each is the limit."""
        rates = self.clients()
        if not (held_back := [rate.total_bps for rate in rates.values() if rate.is_held_back]):
            return {name: rate.usual_bps for name, rate in rates.items()}, None
        slow_bps = statistics.median(held_back) / _UNFAIRNESS
        own = {
            name: rate.usual_bps
            for name, rate in rates.items()
            if not rate.is_held_back and (rate.alone_bps or rate.total_bps < slow_bps)
        }
        sharing = {name: rate for name, rate in rates.items() if name not in own}
        leaders_bps = statistics.harmonic_mean(rate.total_bps for rate in sharing.values())
        for name, rate in sharing.items():
            if rate.alone_bps and _CLEARLY * rate.alone_bps < leaders_bps:
                own[name] = rate.alone_bps
        return own, leaders_bps

    def _rate_of(self, name: str, samples: list[tuple[TimedTransfer, float]]) -> ClientRate | None:
        largest = max(transfer.size_bytes for transfer, _ in samples)
        samples = [sample for sample in samples if 2 * sample[0].size_bytes > largest]
        seconds = statistics.median(transfer.seconds for transfer, _ in samples)
        if seconds < _MIN_SECONDS and largest < _LARGE_BYTES:
            return None
        shared = [sample for sample in samples if sample[1] > _MAX_ALONE]
        usual_bps = statistics.median(transfer.bps for transfer, _ in shared or samples)
        return ClientRate(
            usual_bps=usual_bps,
            sharers=statistics.median(sharers for _, sharers in shared or samples),
            alone_bps=self._tested_bps.get(name) if shared else usual_bps,
        )

    def _mean_sharers(self) -> Floats:
        """For each transfer, the mean number that were under way while it was."""
        if not self._transfers:
            return np.zeros(0)
        starts, seconds = np.array([(t.began, t.seconds) for t in self._transfers]).T
        moments = np.concatenate([starts, starts + seconds])
        order = np.argsort(moments)
        under_way = np.cumsum(np.where(order < len(starts), 1, -1))
        integral = np.empty(len(moments))
        integral[order] = np.cumsum([0, *under_way[:-1] * np.diff(moments[order])])
        means: Floats = (integral[len(starts) :] - integral[: len(starts)]) / seconds
        return means


class LinkRates:
    """Both directions of one term's transfers."""

    def __init__(self) -> None:
        self.messages = RateEstimator()
        self.replies = RateEstimator()

    def figures(self, leader: str) -> tuple[dict[str, float], dict[str, float]]:
        """The nodes' uplinks and their downlinks, as far as they are known."""
        uplinks, leaders_down = self.replies.figures()
        downlinks, leaders_up = self.messages.figures()
        uplinks |= {leader: leaders_up} if leaders_up else {}
        downlinks |= {leader: leaders_down} if leaders_down else {}
        return _rounded(uplinks), _rounded(downlinks)

    def in_doubt(self) -> list[str]:
        """The clients that may be faster alone, which none is if a faster one has proved not to be.

        The fastest are first, so one speed test settles it if the leader's link is not the limit.
        """
        names: dict[str, None] = {}
        for rates in (self.messages.clients(), self.replies.clients()):
            shared = (rate for rate in rates.values() if rate.sharers > _MAX_ALONE)
            settled = [r.usual_bps for r in shared if r.alone_bps and not r.is_held_back]
            for name, rate in sorted(rates.items(), key=lambda item: -item[1].usual_bps):
                if not rate.alone_bps and rate.usual_bps > _CLEARLY * max(settled, default=0):
                    names[name] = None
        return list(names)


def _rounded(rates_bps: dict[str, float]) -> dict[str, float]:
    return {name: max(round(min(rate, 1e15)), 1) for name, rate in rates_bps.items()}
