"""Says which of a fleet's nodes are awake at a simulated time, and when more of them can be."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from umbel.errors import RunError
from umbel.fleet.fleet import Fleet
from umbel.units import format_count, format_seconds

Mask = NDArray[np.bool_]

_ONLINE = 1  # a stream of random numbers
_MAX_DRAWS = 1000  # how often the draws get a chance to complete a count, at the least


class AwakeNodes:
    """A node follows its schedule, or else is drawn anew in each period of availability.

    The answers depend only on the fleet, the seed and the time, so a checkpoint keeps nothing.
    """

    def __init__(self, fleet: Fleet, seed: int) -> None:
        self._fleet = fleet
        self._seed = seed
        self._timetable = fleet.timetable
        self._drawn_in = lru_cache(1)(self._draw)
        self._chances = fleet.devices.availability
        if self._timetable:
            self._chances = np.where(self._timetable.is_scheduled, 0, self._chances)
            self._presence, self._presence_at = self._timetable.presence(0), 0.0
        self._is_random = (self._chances > 0) & (self._chances < 1)

    def at(self, moment: float) -> Mask:
        """Whether each node is awake."""
        drawn = self._drawn_in(self._period(moment))
        if not self._timetable:
            return drawn
        is_due = self._presence.until_seconds <= moment + 0.001
        due = np.flatnonzero(is_due) if moment >= self._presence_at else slice(None)
        for kept, new in zip(self._presence, self._timetable.presence(moment, due), strict=True):
            kept[due] = new
        self._presence_at = moment
        return drawn | self._presence.is_online

    def seconds_left(self, node: int, moment: float) -> float:
        """How long a node stays awake, or 0 if it is not. Only a schedule ends a call early."""
        if self._timetable and self._timetable.is_scheduled[node]:
            is_online, until_seconds = self._timetable.presence(moment, slice(node, node + 1))
            return float(until_seconds[0] - moment) if is_online[0] else 0.0
        return math.inf if self._drawn_in(self._period(moment))[node] else 0.0

    def next_look(self, moment: float) -> float:
        """When to look again for more nodes: in the next period, or when a schedule has any."""
        next_draw = self._next_draw(moment)
        if not self._timetable or self._is_random.any():
            return next_draw
        self.at(moment)
        change = min(self._presence.until_seconds.min(), self._fleet.next_link_change(moment))
        return max(next_draw, float(change)) if change < math.inf else next_draw

    def all_seen_by(self, moment: float) -> float:
        """The time by which the schedules have shown all that they will show after `moment`."""
        if not (timetable := self._timetable):
            return 0.0
        return max(moment, timetable.end_seconds or 0) + timetable.cycle_seconds

    def time_with(self, count: int, moment: float, is_reachable: Mask, hub: int | None) -> float:
        """The first time from `moment` on at which `count` nodes are online, or a link changes.

        Without schedules, it is the next period. `hub` is the aggregator, which is always online.
        """
        if not (timetable := self._timetable):
            return self._next_draw(moment)
        link_change, began = self._fleet.next_link_change(moment), moment
        patience = _MAX_DRAWS * self._fleet.availability_seconds * self._is_random.any()
        limit = self.all_seen_by(moment) + patience
        others = is_reachable & (np.arange(self._fleet.size) != hub)
        while moment <= limit:
            is_awake = self.at(moment)
            if (lack := count - (hub is not None) - int((is_awake & others).sum())) <= 0:
                return min(moment, link_change)
            # The count is not reached before as many nodes as are lacking have had their chance.
            chances = np.where(
                self._is_random, self._next_draw(moment), self._presence.until_seconds
            )
            chances = chances[others & ~is_awake]
            if lack > len(chances) or (then := np.partition(chances, lack - 1)[lack - 1]) <= moment:
                break
            moment = float(then)
        if link_change < math.inf:
            return link_change
        raise RunError(_never_online(count, began, timetable.end_seconds))

    def _period(self, moment: float) -> int:
        return int(moment / self._fleet.availability_seconds + 1e-9)

    def _next_draw(self, moment: float) -> float:
        return (self._period(moment) + 1) * self._fleet.availability_seconds

    def _draw(self, period: int) -> Mask:
        draws = np.random.default_rng([self._seed, period, _ONLINE]).random(self._fleet.size)
        return draws < self._chances


def _never_online(count: int, moment: float, end_seconds: float | None) -> str:
    since = f"after {format_seconds(moment)} of simulated time, " if moment else ""
    fix = "lower its minimum, or mend the fleet's availability"
    if end_seconds is not None:
        fix = (
            f"the traces end at {format_seconds(end_seconds)}, so lower its minimum, or give the "
            'trace a repeat, such as "7d"'
        )
    return (
        f"the strategy waits for {format_count(count, 'node')}, but {since}that many are never "
        f"online at once; {fix}"
    )
