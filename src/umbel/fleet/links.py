"""The latency table: what each node has measured to each other, and how that changes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from umbel.arrays import Floats

MAX_TABLE_NODES = 3000
UNREACHABLE_SECONDS = 10.0
"""What a link that loses everything counts as in a node's mean."""


class Links(NamedTuple):
    """The figures of some links. In a table, the row is the node that measured."""

    rtt_seconds: Floats
    """NaN where it was not measured."""
    jitter_seconds: Floats
    loss: Floats


class Table(NamedTuple):
    """From the moment `at`, these round trips replace all earlier ones."""

    at: float
    rtt_seconds: Floats


class Link(NamedTuple):
    """From the moment `at`, one link has these figures."""

    at: float
    source: int
    target: int
    rtt_seconds: float
    jitter_seconds: float
    loss: float


def apply_changes(changes: Sequence[Table | Link], size: int) -> Links:
    """The table between the first `size` nodes, after these changes."""
    links = Links(np.full((size, size), np.nan), np.zeros((size, size)), np.zeros((size, size)))
    tables = [index for index, change in enumerate(changes) if isinstance(change, Table)]
    stated = set()
    for change in changes[max(tables, default=0) :]:
        if isinstance(change, Table):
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
    """Give a link that was not measured its reverse, or else the worst that either end has seen.

    A gap must never look fast, or a node that nobody reaches would be everyone's first choice.
    """
    known = np.where(np.isnan(rtt_seconds), rtt_seconds.T, rtt_seconds)
    worst = np.nanmax(known, axis=1)
    worst[worst == 0] = worst.max()
    return np.where(np.isnan(known), np.maximum.outer(worst, worst), known)


def dead_nodes(links: Links) -> NDArray[np.bool_]:
    """Those that some node has tried to reach, and that none has reached."""
    is_cut = links.loss == 1
    is_silent = is_cut | np.isnan(links.rtt_seconds) | np.eye(len(is_cut), dtype=bool)
    return np.asarray(is_cut.any(axis=0) & is_silent.all(axis=0))


def mean_latencies(links: Links) -> Floats:
    """Each node's mean round trip to the others, with the repeats that loss causes.

    That is the mean of what the node measured. If it measured no more than half of its links, the
    rest are filled in, so that one lucky measurement does not make it the best placed.
    """
    size = len(links.rtt_seconds)
    others = ~np.eye(size, dtype=bool)
    is_thorough = 2 * (others & ~np.isnan(links.rtt_seconds)).sum(axis=1) > size - 1
    rtt = np.where(is_thorough[:, None], links.rtt_seconds, fill_gaps(links.rtt_seconds))
    is_cut = links.loss == 1
    cost = np.where(is_cut, UNREACHABLE_SECONDS, rtt / np.where(is_cut, 1, 1 - links.loss))
    is_dead = dead_nodes(links)
    counted = others & ~is_dead & ~np.isnan(cost)  # a dead node would raise every mean alike
    means: Floats = np.where(counted, cost, 0).sum(axis=1) / np.maximum(counted.sum(axis=1), 1)
    return np.where(is_dead, np.inf, means)
