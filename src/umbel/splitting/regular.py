"""The paper's Section IV as printed: each node has `depth` layers of `lower` x `upper` weights.

It disagrees with Section V on the same layout, and its Rx can be negative, so it serves to redraw
the paper and never to plan.
"""

import math

from umbel.splitting.results import RegularCost


def regular_cost(
    width: int, layers: int, nodes: int, depth: int, lower: int, *, smooth: bool
) -> RegularCost:
    """For the paper's N, L, P, l and d. `smooth` drops the ceilings, as its figures do."""
    ceil = float if smooth else math.ceil
    weights = ceil(layers * width**2 / nodes)
    upper = ceil(weights / (lower * depth))
    return RegularCost(
        depth=depth,
        lower=lower,
        upper=upper,
        rx=depth * lower * ceil(width / lower - 1) - (depth - 1) * min(upper, lower),
        tx=depth * upper,
        memory=weights + depth * max(lower, upper) + min(lower, upper),
    )
