"""The latency table: the round trips between pairs of nodes, and their changes over time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from umbel.arrays import Floats

MAX_TABLE_NODES = 3000
UNREACHABLE_SECONDS = 10.0
"""The round trip that a link with 100% loss counts as, in a node's mean latency."""


class Links(NamedTuple):
    """The figures of some links, as vectors or matrices. A row is the node that measured."""

    rtt_seconds: Floats
    """NaN where it was not measured."""
    jitter_seconds: Floats
    loss: Floats


class TableChange(NamedTuple):
    """From the simulated time `at`, this matrix of round trips replaces all earlier figures."""

    at: float
    rtt_seconds: Floats


class LinkChange(NamedTuple):
    """From the simulated time `at`, one link has these figures."""

    at: float
    source: int
    target: int
    rtt_seconds: float
    jitter_seconds: float
    loss: float


def apply_changes(changes: Sequence[TableChange | LinkChange], size: int) -> Links:
    """The latency table of the first `size` nodes, after these changes.

    A link's change applies to its reverse too, unless the reverse is stated for the same time.
    """
    links = Links(np.full((size, size), np.nan), np.zeros((size, size)), np.zeros((size, size)))
    tables = [index for index, change in enumerate(changes) if isinstance(change, TableChange)]
    stated = set()
    for change in changes[max(tables, default=0) :]:
        if isinstance(change, TableChange):
            links.rtt_seconds[:] = change.rtt_seconds[:size, :size]
            continue
        at, source, target, *figures = change
        if max(source, target) < size:
            stated.add((at, source, target))
            for matrix, figure in zip(links, figures, strict=True):
                matrix[source, target] = figure
                if (at, target, source) not in stated:
                    matrix[target, source] = figure
    np.fill_diagonal(links.rtt_seconds, 0)
    return links


def fill_gaps(rtt_seconds: Floats) -> Floats:
    """Fill in each unmeasured link from its reverse, or else with the worst at either end.

    A gap must never look fast, or a node that nobody reaches would be everyone's first choice.
    """
    known = np.where(np.isnan(rtt_seconds), rtt_seconds.T, rtt_seconds)
    worst = np.nanmax(known, axis=1)
    worst[worst == 0] = worst.max()
    return np.where(np.isnan(known), np.maximum.outer(worst, worst), known)


def dead_nodes(links: Links) -> NDArray[np.bool_]:
    """For each node, whether some node has tried to reach it and none has succeeded."""
    is_down = links.loss == 1
    is_silent = is_down | np.isnan(links.rtt_seconds) | np.eye(len(is_down), dtype=bool)
    return np.asarray(is_down.any(axis=0) & is_silent.all(axis=0))


def mean_latencies(links: Links) -> Floats:
    """Each node's mean round trip to the others, including the retries that loss causes.

    That is the mean of what the node measured. If it measured no more than half of its links, the
    rest are filled in, so that one lucky measurement does not make it the best placed.
    """
    size = len(links.rtt_seconds)
    others = ~np.eye(size, dtype=bool)
    measured_most = 2 * (others & ~np.isnan(links.rtt_seconds)).sum(axis=1) > size - 1
    rtt = np.where(measured_most[:, None], links.rtt_seconds, fill_gaps(links.rtt_seconds))
    is_down = links.loss == 1
    cost = np.where(is_down, UNREACHABLE_SECONDS, rtt / np.where(is_down, 1, 1 - links.loss))
    is_dead = dead_nodes(links)
    counted = others & ~is_dead & ~np.isnan(cost)  # a dead node would raise every mean alike
    means: Floats = np.where(counted, cost, 0).sum(axis=1) / np.maximum(counted.sum(axis=1), 1)
    return np.where(is_dead, np.inf, means)
