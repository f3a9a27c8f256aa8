"""Which node aggregates: the paper's Section II-B, with hysteresis."""

from typing import NamedTuple

import numpy as np

from umbel.arrays import Floats
from umbel.selection.history import Clients

PATIENCE = 2
"""How many looks in a row must find the aggregator slow."""
MIN_GAIN = 0.2
"""How much better its successor must be. Without this, jitter would move the role for ever."""


class Tenure(NamedTuple):
    """Who has the role, and for how many looks in a row it has been slow."""

    node: int
    slow_looks: int = 0


def review_tenure(
    tenure: Tenure, mean_seconds: Floats, candidates: Clients, threshold_seconds: float
) -> Tenure:
    """Look once at each node's mean latency, and keep the role where it is or move it."""
    present = mean_seconds[tenure.node]
    if present <= threshold_seconds:
        return Tenure(tenure.node)
    is_cut_off = present == np.inf
    if (is_cut_off or tenure.slow_looks + 1 >= PATIENCE) and len(candidates):
        best = int(candidates[np.argmin(mean_seconds[candidates])])
        if mean_seconds[best] < (1 - MIN_GAIN) * present:
            return Tenure(best)
    return Tenure(tenure.node, tenure.slow_looks + 1)
