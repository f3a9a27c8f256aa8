"""The selection policies, which choose the clients of a round. The strategy says how many."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from umbel.arrays import Floats
from umbel.selection.history import ClientHistory, Clients

PATIENCE_CYCLES = 3
"""A client is overdue after this many cycles: spans in which every client could have had a turn."""
_TYPICAL_QUANTILE = 0.3  # of the predicted times; only slower clients are penalised
_SLOWNESS_POWER = 16  # a client's chance falls with this power of its slowdown
_WORTH_QUANTILE = 0.9  # clients above it all count as equally useful
_MIN_WORTH = 0.1


@dataclass(frozen=True, slots=True, kw_only=True)
class SelectionRequest:
    """Everything that a policy may use to choose the clients of one round."""

    round: int
    seed: int
    count: int
    spare: int = 0
    """How many clients to choose beyond `count`, for over-selection."""
    available: Clients
    history: ClientHistory
    guessed_busy_seconds: Floats
    """An estimate of each client's training time, used until the client has trained once."""
    aggregator: int | None = None
    scores: Floats | None = None
    """The factor that the user's `--score` gives each client's chance."""


class ClientSelection(NamedTuple):
    """The chosen clients, and counts that explain the choice."""

    clients: list[int]
    excluded: int
    """How many available clients were over the latency threshold."""
    readmitted: int
    """How many of the excluded clients were chosen anyway, to fill the round."""
    overdue: int = 0
    """How many clients were chosen because they had waited too long for a turn."""


def choose_clients(
    policy: str, request: SelectionRequest, max_latency_seconds: float = math.inf
) -> ClientSelection:
    """Apply a policy to the clients within the latency threshold (the paper's Section II-A).

    If too few clients are within the threshold, those with the lowest latency beyond it fill the
    round.
    """
    within, beyond, reserve = _split(policy, request, max_latency_seconds)
    ranking = np.concatenate([_POLICIES[policy](within, request), reserve])
    chosen = ranking[: request.count + request.spare]
    overdue = _is_overdue(within, request).sum() if policy == "utility" else 0
    readmitted = np.isin(chosen, beyond).sum()
    return ClientSelection(
        chosen.tolist(), len(beyond), int(readmitted), min(int(overdue), request.count)
    )


def rank_idle_clients(
    policy: str,
    request: SelectionRequest,
    training: Collection[int],
    places: int,
    max_latency_seconds: float = math.inf,
) -> list[int]:
    """Order the clients that could fill a free place, when `places` of them train at once.

    The request's `count` is how many take a turn in each round. A client that an unbuffered round
    would take only to make up its number is left out, unless it is needed for `places`.
    """
    within, _, reserve = _split(policy, request, max_latency_seconds)
    if request.scores is not None:
        is_wanted = request.scores[within] > 0
        within, reserve = within[is_wanted], np.concatenate([within[~is_wanted], reserve])
    reserve, busy = reserve[: max(0, places - len(within))], list(training)
    idle = _POLICIES[policy](within[~np.isin(within, busy)], request)
    return [*idle.tolist(), *reserve[~np.isin(reserve, busy)].tolist()]


def _split(
    policy: str, request: SelectionRequest, max_latency_seconds: float
) -> tuple[Clients, Clients, Clients]:
    """The clients for the policy to order, those beyond the threshold, and the reserve in order."""
    available, history = request.available, request.history
    rtt_seconds = np.where(np.isnan(history.rtt_seconds), np.inf, history.rtt_seconds)
    is_within = rtt_seconds[available] <= max_latency_seconds
    within, beyond = available[is_within], available[~is_within]
    reserve = _order_by_latency(beyond, request)
    if policy == "latency":  # as in the paper, the aggregator trains only if nobody else can
        is_aggregator = within == request.aggregator
        within, reserve = within[~is_aggregator], np.concatenate([reserve, within[is_aggregator]])
    return within, beyond, reserve


def _order_at_random(clients: Clients, request: SelectionRequest) -> Clients:
    return clients[np.argsort(_gumbel_noise(request)[clients])]


def _order_by_latency(clients: Clients, request: SelectionRequest) -> Clients:
    """Put the lowest latency first. Of equal clients, the one that has waited longest leads."""
    history = request.history
    return clients[np.lexsort((history.last_asked[clients], history.latency_seconds[clients]))]


def _order_by_utility(clients: Clients, request: SelectionRequest) -> Clients:
    """Draw clients at random, favouring useful data and penalising slow clients.

    Clients that have waited too long go first, and the slowest of them go together: a round lasts
    as long as its slowest client, so each further slow one costs no time.
    """
    if not len(clients):
        return clients
    history = request.history
    scores = np.ones(len(clients)) if request.scores is None else request.scores[clients]
    seconds = np.maximum(history.predicted_seconds(request.guessed_busy_seconds)[clients], 1e-9)
    waited_cycles = _waited_cycles(clients, request)
    overdue = np.lexsort((-seconds, -waited_cycles))
    overdue = overdue[_is_overdue(clients, request)[overdue]][: request.count]

    typical_rank = (
        min(max(request.count + request.spare, int(_TYPICAL_QUANTILE * len(clients))), len(clients))
        - 1
    )
    typical_seconds = max(
        np.partition(seconds, typical_rank)[typical_rank], seconds[overdue].max(initial=0)
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        slowdown = np.fmax(1, seconds / typical_seconds)
        log_weight = (
            np.log(_relative_worth(history.worth[clients]) * history.reliability[clients] * scores)
            + np.log(waited_cycles)
            - _SLOWNESS_POWER * np.log(slowdown)
        )
    # Sorting by this is a draw without replacement, in proportion to the weights.
    keys = log_weight + _gumbel_noise(request)[clients]
    keys[overdue] = np.inf
    return clients[np.argsort(-keys)]


def _waited_cycles(clients: Clients, request: SelectionRequest) -> Floats:
    rounds = request.round - request.history.last_asked[clients]
    return rounds * request.count / max(len(clients), 1)


def _is_overdue(clients: Clients, request: SelectionRequest) -> NDArray[np.bool_]:
    is_wanted = True if request.scores is None else request.scores[clients] > 0
    return (_waited_cycles(clients, request) > PATIENCE_CYCLES) & is_wanted


def _relative_worth(worth: Floats) -> Floats:
    """Scale each client's worth to between 0.1 and 1. Unknown clients and outliers get 1."""
    known = worth[np.isfinite(worth)]
    top = np.quantile(known, _WORTH_QUANTILE) if len(known) else 0
    if top <= 0:
        return np.ones(len(worth))
    relative: Floats = np.clip(np.nan_to_num(worth / top, nan=1), _MIN_WORTH, 1)
    return relative


def _gumbel_noise(request: SelectionRequest) -> Floats:
    """Return one Gumbel variate per client, fixed by the seed, the round and the client."""
    return np.random.default_rng([request.seed, request.round]).gumbel(
        size=len(request.history.loss)
    )


_POLICIES: dict[str, Callable[[Clients, SelectionRequest], Clients]] = {
    "random": _order_at_random,
    "latency": _order_by_latency,
    "utility": _order_by_utility,
}
