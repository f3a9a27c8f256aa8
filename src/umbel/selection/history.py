"""What the aggregator has learned about each client, from latency probes and from past rounds."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from umbel.arrays import Floats as Floats

Clients = NDArray[np.intp]

_LATENCY_GAIN = 0.5  # the weight of a new measurement in the moving average
_LOSS_GAIN = 0.25
_TIME_GAIN = 0.5
_RELIABILITY_GAIN = 0.25
_LATE_FACTOR = 1.5  # for a client that was cut off, the time waited is only a lower bound


class TrainingOutcome(NamedTuple):
    """The result of asking one client to train."""

    client: int
    seconds: float
    """The time until the reply came, or until the round ended without it."""
    is_usable: bool
    is_late: bool = False
    worth: float | None = None
    """How useful the client's data still is: its loss, or else the norm of its update."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ClientHistory:
    """Moving averages of each client's link and training, as arrays indexed by client.

    NaN marks a value that is not known yet. Checkpoints store the arrays under the names of these
    fields, so the fields cannot be renamed.
    """

    rtt_seconds: Floats
    jitter_seconds: Floats
    loss: Floats
    """The share of probes that were lost."""
    busy_seconds: Floats
    """The time of a training call, without the round trip."""
    worth: Floats
    """The latest `TrainingOutcome.worth`, which Oort calls statistical utility."""
    reliability: Floats
    """The share of calls that gave a usable reply. Late calls do not count."""
    last_asked: NDArray[np.int64]
    """The last round in which the client had a turn, or 0 if it never had one."""

    @classmethod
    def blank(cls, clients: int) -> Self:
        """Return the history of clients about which nothing is known."""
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
        """Return the history extended to `clients` entries, for nodes that have joined."""
        newcomers = asdict(self.blank(clients - len(self.loss)))
        return type(self)(**{k: np.append(getattr(self, k), new) for k, new in newcomers.items()})

    @property
    def latency_seconds(self) -> Floats:
        """The cost of each link: round trip plus jitter, times the expected number of tries.

        A link that has never answered costs infinity.
        """
        with np.errstate(divide="ignore", invalid="ignore"):
            cost = (self.rtt_seconds + self.jitter_seconds) / (1 - self.loss)
        return np.where(np.isnan(cost), np.inf, cost)

    def predicted_seconds(self, guessed_busy_seconds: Floats) -> Floats:
        """Predict each client's next training time, from the guess if it has never trained."""
        busy = np.where(np.isnan(self.busy_seconds), guessed_busy_seconds, self.busy_seconds)
        return busy + np.where(np.isnan(self.loss), 0, self.latency_seconds)

    def after_probes(self, clients: Clients, probes: Floats) -> Self:
        """Return the history updated with a row of round trips per client, NaN for a lost one."""
        samples = np.ma.masked_invalid(probes)
        return replace(
            self,
            rtt_seconds=_smooth(self.rtt_seconds, clients, samples.mean(1), _LATENCY_GAIN),
            jitter_seconds=_smooth(self.jitter_seconds, clients, samples.std(1), _LATENCY_GAIN),
            loss=_smooth(self.loss, clients, np.isnan(probes).mean(1), _LOSS_GAIN),
        )

    def with_links(self, rtt_seconds: Floats, jitter_seconds: Floats, loss: Floats) -> Self:
        """Replace the link statistics of all clients with ones that are already smoothed."""
        return replace(self, rtt_seconds=rtt_seconds, jitter_seconds=jitter_seconds, loss=loss)

    def after_move(self) -> Self:
        """Forget the link statistics, which were measured from the previous aggregator."""
        unknown = np.full(len(self.loss), np.nan)
        return replace(self, rtt_seconds=unknown, jitter_seconds=unknown, loss=unknown)

    def after_round(
        self,
        number: int,
        outcomes: Iterable[TrainingOutcome],
        guessed_busy_seconds: Floats,
        *,
        is_last_chance: bool = False,
    ) -> Self:
        """Return the history updated with the outcomes of one round's training.

        A client that was cut off keeps waiting for its turn, unless `is_last_chance` says that the
        round already waited as long as any round can.
        """
        table = np.array(list(outcomes), float).reshape(-1, len(TrainingOutcome._fields))
        clients, (seconds, is_usable, is_late, worth) = table[:, 0].astype(np.intp), table.T[1:]
        busy = np.maximum(0, seconds - np.nan_to_num(self.rtt_seconds[clients]))
        expected = np.where(np.isnan(self.busy_seconds), guessed_busy_seconds, self.busy_seconds)
        busy_if_late = np.where(expected[clients] < busy, _LATE_FACTOR * busy, np.nan)
        busy = np.where(is_usable, busy, np.where(is_late, busy_if_late, np.nan))
        has_replied = np.where(is_late, np.nan, is_usable)
        last_asked = self.last_asked.copy()
        last_asked[clients[(is_late == 0) | is_last_chance]] = number
        return replace(
            self,
            busy_seconds=_smooth(self.busy_seconds, clients, busy, _TIME_GAIN),
            worth=_smooth(self.worth, clients, worth, gain=1),
            reliability=_smooth(self.reliability, clients, has_replied, _RELIABILITY_GAIN),
            last_asked=last_asked,
        )


def _smooth(old: Floats, clients: Clients, new: Floats, gain: float) -> Floats:
    """Update a moving average at `clients`. If the old or the new value is NaN, take the other."""
    before, after = old[clients], np.ma.filled(new, np.nan)
    blended = np.where(np.isnan(before), after, before + gain * (after - before))
    smoothed = old.copy()
    smoothed[clients] = np.where(np.isnan(after), before, blended)
    return smoothed
