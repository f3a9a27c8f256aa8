"""Copies a fleet's latency table into the run's events, since the fleet's file may change or go."""

from typing import TYPE_CHECKING

from umbel.fleet.api import in_ms
from umbel.runs.events import Round

if TYPE_CHECKING:
    from umbel.fleet.fleet import Fleet

MAX_NODES = 40


class LatencyLog:
    """Must be given every round in order, from the first."""

    def __init__(self, fleet: "Fleet") -> None:
        self._fleet = fleet
        self._now = 0.0
        self._aggregator = fleet.first_aggregator or 0
        self._epoch: int | None = None

    def change_in(self, finished: Round) -> dict[str, object] | None:
        """The fields of a `latency` event, if a link or the aggregator has changed."""
        fleet, began_at, before = self._fleet, self._now, self._aggregator
        self._now += finished.simulated_seconds or 0
        if finished.aggregator not in (None, fleet.names[before]):
            self._aggregator = fleet.names.index(finished.aggregator)
        if (epoch := fleet.epoch_at(began_at)) == self._epoch and self._aggregator == before:
            return None
        self._epoch = epoch
        return {"round": finished.round, **_table(fleet, began_at, {before, self._aggregator})}


def _table(fleet: "Fleet", moment: float, aggregators: set[int]) -> dict[str, object]:
    import numpy as np

    from umbel.fleet.links import mean_latencies

    links = fleet.measured_links(moment)
    means = mean_latencies(links)
    nodes = list(range(fleet.size))
    if fleet.size > MAX_NODES:  # from the best placed to the worst, in even steps
        ranks = np.linspace(0, fleet.size - 1, MAX_NODES - len(aggregators)).astype(int)
        nodes = sorted({*aggregators, *means.argsort(kind="stable")[ranks].tolist()})
    pairs = np.ix_(nodes, nodes)
    rows = np.where(links.loss[pairs] == 1, np.nan, links.rtt_seconds[pairs])
    return {
        "nodes": nodes,
        "latency_ms": [in_ms(row) for row in rows.tolist()],
        "mean_latency_ms": in_ms(means[nodes].tolist()),
    }
