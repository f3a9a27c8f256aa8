"""Which clients train in a round. The strategy has said how many."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from umbel.arrays import Floats
from umbel.selection.history import Clients, History

# A cycle is the number of rounds in which every client could have had one turn.
PATIENCE_CYCLES = 3
_PACE_QUANTILE = 0.3
_SLOWNESS_POWER = 16
_WORTH_QUANTILE = 0.9
_MIN_WORTH = 0.1


@dataclass(frozen=True, slots=True, kw_only=True)
class Ballot:
    """All that a policy may look at."""

    round: int
    seed: int
    count: int
    spare: int = 0
    """How many more to name after those, for over-selection."""
    available: Clients
    history: History
    guessed_busy_seconds: Floats
    aggregator: int | None = None
    scores: Floats | None = None
    """The user's factor for each client."""


class Choice(NamedTuple):
    """The clients that are to train."""

    clients: list[int]
    excluded: int
    """How many of the available ones were over the threshold."""
    readmitted: int
    """How many of those had to be taken all the same."""
    overdue: int = 0
    """How many were taken because they had waited too long."""


def choose_clients(policy: str, ballot: Ballot, max_latency_seconds: float = math.inf) -> Choice:
    """Apply a policy to the clients within the threshold (the paper's Section II-A).

    A threshold never leaves a round short: the nearest of those over it make up the number.
    """
    available, history = ballot.available, ballot.history
    rtt_seconds = np.where(np.isnan(history.rtt_seconds), np.inf, history.rtt_seconds)
    is_within = rtt_seconds[available] <= max_latency_seconds
    within, beyond = available[is_within], available[~is_within]
    reserve = _by_latency(beyond, ballot)
    if policy == "latency":  # as in the paper, the aggregator trains only if nobody else can
        is_aggregator = within == ballot.aggregator
        within, reserve = within[~is_aggregator], np.concatenate([reserve, within[is_aggregator]])
    chosen = np.concatenate([_POLICIES[policy](within, ballot), reserve])[
        : ballot.count + ballot.spare
    ]
    overdue = _is_overdue(within, ballot).sum() if policy == "utility" else 0
    readmitted = np.isin(chosen, beyond).sum()
    return Choice(chosen.tolist(), len(beyond), int(readmitted), min(int(overdue), ballot.count))


def _at_random(clients: Clients, ballot: Ballot) -> Clients:
    return clients[np.argsort(_noise(ballot)[clients])]


def _by_latency(clients: Clients, ballot: Ballot) -> Clients:
    """Lowest latency first. Among equals, the one that has waited longest."""
    history = ballot.history
    return clients[np.lexsort((history.last_asked[clients], history.latency_seconds[clients]))]


def _by_utility(clients: Clients, ballot: Ballot) -> Clients:
    """Draw clients by what their data is worth, less what they would slow the round.

    Those that have waited too long go first, the slowest together: a round lasts as long as its
    slowest client, so each further slow one is free.
    """
    if not len(clients):
        return clients
    history = ballot.history
    scores = np.ones(len(clients)) if ballot.scores is None else ballot.scores[clients]
    seconds = np.maximum(history.predicted_seconds(ballot.guessed_busy_seconds)[clients], 1e-9)
    waited_cycles = _waited_cycles(clients, ballot)
    overdue = np.lexsort((-seconds, -waited_cycles))
    overdue = overdue[_is_overdue(clients, ballot)[overdue]][: ballot.count]

    pace_rank = (
        min(max(ballot.count + ballot.spare, int(_PACE_QUANTILE * len(clients))), len(clients)) - 1
    )
    pace = max(np.partition(seconds, pace_rank)[pace_rank], seconds[overdue].max(initial=0))
    with np.errstate(divide="ignore", invalid="ignore"):
        slowdown = np.fmax(1, seconds / pace)
        log_weight = (
            np.log(_relative_worth(history.worth[clients]) * history.reliability[clients] * scores)
            + np.log(waited_cycles)
            - _SLOWNESS_POWER * np.log(slowdown)
        )
    # Sorting by this is a draw without replacement, in proportion to the weights.
    keys = log_weight + _noise(ballot)[clients]
    keys[overdue] = np.inf
    return clients[np.argsort(-keys)]


def _waited_cycles(clients: Clients, ballot: Ballot) -> Floats:
    rounds = ballot.round - ballot.history.last_asked[clients]
    return rounds * ballot.count / max(len(clients), 1)


def _is_overdue(clients: Clients, ballot: Ballot) -> NDArray[np.bool_]:
    is_wanted = True if ballot.scores is None else ballot.scores[clients] > 0
    return (_waited_cycles(clients, ballot) > PATIENCE_CYCLES) & is_wanted


def _relative_worth(worth: Floats) -> Floats:
    """From a tenth to one. A client that is not known gets one, and no outlier gets more."""
    known = worth[np.isfinite(worth)]
    top = np.quantile(known, _WORTH_QUANTILE) if len(known) else 0
    if top <= 0:
        return np.ones(len(worth))
    relative: Floats = np.clip(np.nan_to_num(worth / top, nan=1), _MIN_WORTH, 1)
    return relative


def _noise(ballot: Ballot) -> Floats:
    """A Gumbel number for each client, which depends on the seed, the round and the client."""
    return np.random.default_rng([ballot.seed, ballot.round]).gumbel(size=len(ballot.history.loss))


_POLICIES: dict[str, Callable[[Clients, Ballot], Clients]] = {
    "random": _at_random,
    "latency": _by_latency,
    "utility": _by_utility,
}
