"""Chooses the node that aggregates, as in Section II-B of the paper, with added hysteresis."""

from typing import NamedTuple

import numpy as np

from umbel.arrays import Floats
from umbel.selection.history import Clients

SLOW_CHECKS_BEFORE_MOVE = 2
"""How many checks in a row must find the aggregator slow before its role moves."""
MIN_GAIN = 0.2
"""The share by which a successor's latency must be lower, so that jitter cannot move the role."""


class AggregatorRole(NamedTuple):
    """The node that aggregates, and how many checks in a row have found it slow."""

    node: int
    slow_checks: int = 0


def review_aggregator(
    role: AggregatorRole, mean_seconds: Floats, candidates: Clients, threshold_seconds: float
) -> AggregatorRole:
    """Check the aggregator's mean latency against the threshold, and keep or move the role.

    `mean_seconds` holds each node's mean latency to the others. An aggregator that is cut off is
    replaced at the first check.
    """
    current_seconds = mean_seconds[role.node]
    if current_seconds <= threshold_seconds:
        return AggregatorRole(role.node)
    is_cut_off = current_seconds == np.inf
    if (is_cut_off or role.slow_checks + 1 >= SLOW_CHECKS_BEFORE_MOVE) and len(candidates):
        best = int(candidates[np.argmin(mean_seconds[candidates])])
        if mean_seconds[best] < (1 - MIN_GAIN) * current_seconds:
            return AggregatorRole(best)
    return AggregatorRole(role.node, role.slow_checks + 1)
