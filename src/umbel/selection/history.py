"""What the aggregator has learned of each client, from probes and from rounds."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from umbel.arrays import Floats as Floats

Clients = NDArray[np.intp]

_LATENCY_GAIN = 0.5  # the weight of a new figure against all earlier ones
_LOSS_GAIN = 0.25
_TIME_GAIN = 0.5
_RELIABILITY_GAIN = 0.25
_LATE_FACTOR = 1.5  # of a client that was cut off, only a least time is known


class Outcome(NamedTuple):
    """What came of asking one client to train."""

    client: int
    seconds: float
    """Until its reply came, or until the round ended without it."""
    is_usable: bool
    is_late: bool = False
    worth: float | None = None
    """What its data still had to teach: its loss, or the length of its update."""


@dataclass(frozen=True, slots=True, kw_only=True)
class History:
    """One array for each figure, indexed by client. NaN means that it is not known yet."""

    rtt_seconds: Floats
    jitter_seconds: Floats
    loss: Floats
    busy_seconds: Floats
    """The time of a training call, less the round trip."""
    worth: Floats
    reliability: Floats
    last_asked: NDArray[np.int64]
    """The round of its last turn, or 0 for never."""

    @classmethod
    def blank(cls, clients: int) -> Self:
        """The history before anything has happened."""
        unknown = np.full(clients, np.nan)
        return cls(
            rtt_seconds=unknown,
            jitter_seconds=unknown,
            loss=unknown,
            busy_seconds=unknown,
            worth=unknown,
            reliability=np.ones(clients),
            last_asked=np.zeros(clients, np.int64),
        )

    def widened(self, clients: int) -> Self:
        """The same history, with room for clients that have joined since."""
        newcomers = asdict(self.blank(clients - len(self.loss)))
        return type(self)(**{k: np.append(getattr(self, k), new) for k, new in newcomers.items()})

    @property
    def latency_seconds(self) -> Floats:
        """What a link costs: the round trip and its jitter, times the tries that its loss takes.

        A link that has never answered costs infinity.
        """
        with np.errstate(divide="ignore", invalid="ignore"):
            cost = (self.rtt_seconds + self.jitter_seconds) / (1 - self.loss)
        return np.where(np.isnan(cost), np.inf, cost)

    def predicted_seconds(self, guessed_busy_seconds: Floats) -> Floats:
        """The time of each client's next training call. The guess serves until it has had one."""
        busy = np.where(np.isnan(self.busy_seconds), guessed_busy_seconds, self.busy_seconds)
        return busy + np.where(np.isnan(self.loss), 0, self.latency_seconds)

    def after_probes(self, clients: Clients, probes: Floats) -> Self:
        """Take in a row of round trips for each of these clients, with NaN for a lost one."""
        samples = np.ma.masked_invalid(probes)
        return replace(
            self,
            rtt_seconds=_smooth(self.rtt_seconds, clients, samples.mean(1), _LATENCY_GAIN),
            jitter_seconds=_smooth(self.jitter_seconds, clients, samples.std(1), _LATENCY_GAIN),
            loss=_smooth(self.loss, clients, np.isnan(probes).mean(1), _LOSS_GAIN),
        )

    def with_links(self, rtt_seconds: Floats, jitter_seconds: Floats, loss: Floats) -> Self:
        """Take over every client's link from a prober that has smoothed its figures itself."""
        return replace(self, rtt_seconds=rtt_seconds, jitter_seconds=jitter_seconds, loss=loss)

    def after_move(self) -> Self:
        """Forget the links, which all led to the aggregator before."""
        unknown = np.full(len(self.loss), np.nan)
        return replace(self, rtt_seconds=unknown, jitter_seconds=unknown, loss=unknown)

    def after_round(
        self,
        number: int,
        outcomes: Iterable[Outcome],
        guessed_busy_seconds: Floats,
        *,
        is_last_chance: bool = False,
    ) -> Self:
        """Take in how the training of a round went.

        A client that was cut off has not had its turn, unless the round waited as long as any can.
        """
        table = np.array(list(outcomes), float).reshape(-1, len(Outcome._fields))
        clients, (seconds, is_usable, is_late, worth) = table[:, 0].astype(np.intp), table.T[1:]
        busy = np.maximum(0, seconds - np.nan_to_num(self.rtt_seconds[clients]))
        expected = np.where(np.isnan(self.busy_seconds), guessed_busy_seconds, self.busy_seconds)
        if_late = np.where(expected[clients] < busy, _LATE_FACTOR * busy, np.nan)
        busy = np.where(is_usable, busy, np.where(is_late, if_late, np.nan))
        showed = np.where(is_late, np.nan, is_usable)
        last_asked = self.last_asked.copy()
        last_asked[clients[(is_late == 0) | is_last_chance]] = number
        return replace(
            self,
            busy_seconds=_smooth(self.busy_seconds, clients, busy, _TIME_GAIN),
            worth=_smooth(self.worth, clients, worth, gain=1),
            reliability=_smooth(self.reliability, clients, showed, _RELIABILITY_GAIN),
            last_asked=last_asked,
        )


def _smooth(old: Floats, clients: Clients, new: Floats, gain: float) -> Floats:
    """A moving average, in which a figure that is not known yields to one that is."""
    before, after = old[clients], np.ma.filled(new, np.nan)
    blended = np.where(np.isnan(before), after, before + gain * (after - before))
    smoothed = old.copy()
    smoothed[clients] = np.where(np.isnan(after), before, blended)
    return smoothed
